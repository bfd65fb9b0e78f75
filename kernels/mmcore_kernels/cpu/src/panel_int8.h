// The matrix product on 8-bit integers.
//
// A panel has 32 columns and is stored a group of depths at a time: 32 bfloat16 scales, then the
// values plus 128 as [group / 4][32][4] bytes, which is how dot-product instructions and AMX tiles
// read them. A group is summed exactly, so every instruction set has the same integer sums.
#pragma once

#include "panel.h"

constexpr i64 kScaleBytes = kPanel * sizeof(bf16);
constexpr int32_t kWeightOffset = 128;

INLINE i64 group_bytes(i64 group) { return kScaleBytes + group * kPanel; }

struct Int8Product {
  const int8_t* left;
  i64 left_stride, rows;
  const float* scales;  // like `totals`, at the first row's first group
  const int32_t* totals;
  i64 scale_stride;
  const char* right;
  i64 group, groups;
  float* out;  // [rows][32]
  bool accumulate;
  const char* upcoming;  // as many bytes as `right` has, to be fetched meanwhile; null if streaming
};

// Adds to each lane the products of its four unsigned bytes in `weights` with those of `x`.
template <bool kVnni>
INLINE vi add_dots(vi sums, vu weights, vi x) {
#if defined(__AVX512F__)
  if constexpr (kVnni) {  // as assembly, because the processor is asked at run time
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
#endif
#if defined(__AVX2__)
  typedef int16_t words __attribute__((vector_size(kLanes * 4)));
  auto pairs = [](vu a, words b) {
#if defined(__AVX512F__)
    return (vi)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
    return (vi)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
  };
  return sums + pairs(weights & 0x00ff00ff, (words)((vu)x << 8) >> 8) +
         pairs(weights >> 8 & 0x00ff00ff, (words)x >> 8);
#else
  UNROLL for (int bit = 0; bit < 32; bit += 8) {
    sums += (vi)(weights >> bit & 0xff) * (int8_t)(x[0] >> bit);
  }
  return sums;
#endif
}

INLINE void add_scaled(float* out, bool accumulate, vi sums, vf scale) {
  store(out, mul_add(__builtin_convertvector(sums, vf), scale, accumulate ? load(out) : vf{}));
}

template <bool kVnni, int kRows, int kVectors>
INLINE void multiply_int8_tile(const Int8Product& p, i64 row, i64 column, const char* fetch, i64 lines) {
  // Few rows would wait on their own sums, so they keep several.
  constexpr int kChains = kVnni && kRows <= 2 ? 4 / kRows : 1;
  const i64 stride = p.left_stride, group = p.group;
  const bool streaming = !p.upcoming && column == 0;
  const int8_t* left = p.left + row * stride;
  for (i64 g = 0; g < p.groups; g++) {
    const char* scales = p.right + g * group_bytes(group);
    const char* right = scales + kScaleBytes + column * 4;
    const i64 own = row * p.scale_stride + g;
    vi sums[kChains][kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; r++) {
      const vi start = p.totals[own + r * p.scale_stride] * -kWeightOffset - vi{};
      UNROLL for (int c = 0; c < kChains; c++) {
        UNROLL for (int v = 0; v < kVectors; v++) sums[c][r][v] = c ? vi{} : start;
      }
    }
    if (streaming) __builtin_prefetch(scales + kStreamAheadBytes, 0, 0);
    for (i64 run = 0; run < group; run += 64) {
      for (int k = 0; k < 64; k += 16, fetch += 16 * lines) {
        for (i64 byte = 0; byte < 16 * lines; byte += 64) __builtin_prefetch(fetch + byte, 0, 2);
        UNROLL for (int step = 0; step < 4; step++, left += 4, right += 4 * kPanel) {
          if (streaming) {
            __builtin_prefetch(right + kStreamAheadBytes, 0, 0);
            __builtin_prefetch(right + kStreamAheadBytes + 64, 0, 0);
          }
          vu b[kVectors];
          UNROLL for (int v = 0; v < kVectors; v++) b[v] = load_bits<vu>(right + 4 * v * kLanes);
          UNROLL for (int r = 0; r < kRows; r++) {
            const vi a = load_bits<int32_t>(left + r * stride) - vi{};
            vi* chain = sums[step % kChains][r];
            UNROLL for (int v = 0; v < kVectors; v++) chain[v] = add_dots<kVnni>(chain[v], b[v], a);
          }
        }
      }
    }
    const bool accumulate = p.accumulate || g > 0;
    float* out = p.out + row * kPanel + column;
    vf scale[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) scale[v] = load((const bf16*)scales + column + v * kLanes);
    UNROLL for (int r = 0; r < kRows; r++) {
      const float row_scale = p.scales[own + r * p.scale_stride];
      UNROLL for (int v = 0; v < kVectors; v++) {
        UNROLL for (int c = 1; c < kChains; c++) sums[0][r][v] += sums[c][r][v];
        add_scaled(out + r * kPanel + v * kLanes, accumulate, sums[0][r][v], scale[v] * row_scale);
      }
    }
  }
}

constexpr int kInt8TileRows = kLanes == 16 ? 8 : 4;

template <bool kVnni, int kRows>
void multiply_int8_rows(const Int8Product& p, i64 row, const char* fetch, i64 lines) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows) return multiply_int8_rows<kVnni, kRows - 1>(p, row, fetch, lines);
  }
  constexpr int kVectors = std::min<int>(kPanel / kLanes, kRows == 1 ? 4 : 2);
  for (i64 column = 0; column < kPanel; column += kVectors * kLanes) {
    multiply_int8_tile<kVnni, kRows, kVectors>(p, row, column, fetch, column ? 0 : lines);
  }
}

#if defined(MMCORE_AMX)
// Tiles are used as in amx.h.
template <class Observer>
void multiply_with_tiles(const Int8Product& p, const Observer& observer) {
  alignas(64) int32_t sums[32][kPanel];
  for (i64 row = 0; row < p.rows; row += 32) {
    const i64 rows = std::min<i64>(32, p.rows - row);
    const int8_t* left = p.left + row * p.left_stride;
    observer.before(row, rows);
    for (i64 g = 0; g < p.groups; g++) {
      const char* scales = p.right + g * group_bytes(p.group);
      const char* right = scales + kScaleBytes;
      asm volatile("" ::: "memory");
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (i64 k = 0; k < p.group; k += 64, left += 64, right += 64 * kPanel) {
        _tile_loadd(4, left, p.left_stride);
        _tile_loadd(6, right, 128);
        _tile_dpbsud(0, 4, 6);
        _tile_loadd(7, right + 64, 128);
        _tile_dpbsud(1, 4, 7);
        if (rows > 16) {
          _tile_loadd(5, left + 16 * p.left_stride, p.left_stride);
          _tile_dpbsud(2, 5, 6);
          _tile_dpbsud(3, 5, 7);
        }
      }
      _tile_stored(0, sums[0], sizeof sums[0]);
      _tile_stored(1, sums[0] + 16, sizeof sums[0]);
      if (rows > 16) {
        _tile_stored(2, sums[16], sizeof sums[0]);
        _tile_stored(3, sums[16] + 16, sizeof sums[0]);
      }
      asm volatile("" : : "r"(sums) : "memory");
      for (i64 r = 0; r < rows; r++) {
        const i64 own = (row + r) * p.scale_stride + g;
        for (i64 i = 0; i < kPanel; i += kLanes) {
          add_scaled(p.out + (row + r) * kPanel + i, p.accumulate || g > 0,
                     load_bits<vi>(sums[r] + i) - p.totals[own] * kWeightOffset,
                     load((const bf16*)scales + i) * p.scales[own]);
        }
      }
    }
    observer.after(row, rows);
  }
}
#endif

// `left` holds `rows` rounded up to kRowPadding.
template <class Observer>
void multiply(const Int8Product& p, const Observer& observer) {
#if defined(MMCORE_AMX)
  if (p.rows > kMostRowsWithoutTiles) return multiply_with_tiles(p, observer);
#endif
  auto tile = &multiply_int8_rows<false, kInt8TileRows>;
#if defined(__AVX512BF16__)
  tile = &multiply_int8_rows<true, kInt8TileRows>;
#elif defined(__AVX512F__)
  if (__builtin_cpu_supports("avx512vnni")) tile = &multiply_int8_rows<true, kInt8TileRows>;
#endif
  constexpr i64 kRunLines = kPanel + 1;  // for 64 depths, with their scales
  const i64 runs = p.groups * p.group / 64;
  i64 lines = p.upcoming ? ceil_div(kRunLines, ceil_div(p.rows, kInt8TileRows)) : 0;
  for (i64 row = 0, fetched = 0; row < p.rows; row += kInt8TileRows, fetched += lines) {
    const i64 rows = std::min<i64>(kInt8TileRows, p.rows - row);
    lines = std::min(lines, kRunLines - fetched);
    observer.before(row, rows);
    tile(p, row, p.upcoming + fetched * runs * 64, lines);
    observer.after(row, rows);
  }
}
