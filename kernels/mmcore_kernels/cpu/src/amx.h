// The panel product on Intel's AMX tiles. Included by panel.h.
#pragma once

constexpr i64 kRowPadding = 16;
constexpr i64 kMostRowsWithoutTiles = 4;

struct alignas(64) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// oneDNN configures the same threads' tiles for itself, so each parallel region starts afresh.
struct ThreadState {
  ThreadState() {
    static constexpr TileConfig config;
    _tile_loadconfig(&config);
  }
  ~ThreadState() { _tile_release(); }
};

// Tiles 0 to 3 hold a 32 x 32 block of sums, 4 and 5 the left side, 6 and 7 the right.
template <class Observer>
void multiply_with_tiles(const Product<bf16>& p, const Observer& observer) {
  const i64 left_bytes = p.left_stride * sizeof(bf16), out_bytes = p.out_stride * sizeof(float);
  const i64 lines = p.upcoming ? ceil_div(kChunk * sizeof(bf16) / 64, ceil_div(p.rows, 32)) : 0;
  const char* fetch = (const char*)p.upcoming;
  for (i64 row = 0; row < p.rows; row += 32) {
    observer.before(row, std::min<i64>(32, p.rows - row));
    asm volatile("" ::: "memory");  // GCC's tile intrinsics do not declare the memory they touch
    const bool tall = p.rows - row > 16;
    const bf16* left = p.left + row * p.left_stride;
    float* upper = p.out + row * p.out_stride;
    float* lower = upper + 16 * p.out_stride;
    if (p.accumulate) {
      _tile_loadd(0, upper, out_bytes);
      _tile_loadd(1, upper + 16, out_bytes);
      if (tall) {
        _tile_loadd(2, lower, out_bytes);
        _tile_loadd(3, lower + 16, out_bytes);
      }
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (i64 c = 0; c < p.chunk_count; c++, left += kPanel) {
      for (i64 line = 0; line < lines; line++, fetch += 64) __builtin_prefetch(fetch, 0, 2);
      _tile_loadd(4, left, left_bytes);
      _tile_loadd(6, p.chunks[c], 128);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, p.chunks[c] + 32, 128);
      _tile_dpbf16ps(1, 4, 7);
      if (tall) {
        _tile_loadd(5, left + 16 * p.left_stride, left_bytes);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
    }
    _tile_stored(0, upper, out_bytes);
    _tile_stored(1, upper + 16, out_bytes);
    if (tall) {
      _tile_stored(2, lower, out_bytes);
      _tile_stored(3, lower + 16, out_bytes);
    }
    asm volatile("" ::: "memory");
    observer.after(row, std::min<i64>(32, p.rows - row));
  }
}
