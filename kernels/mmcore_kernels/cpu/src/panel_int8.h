// The matrix product on 8-bit integers, for weights of 8 or 4 bits.
//
// A lane's four bytes are four adjacent depths, which is how dot-product instructions and AMX tiles
// read them. With nibbles, the low ones come first and the high ones are the next four depths.
// A group is summed exactly, so every instruction set has the same integer sums.
#pragma once

#include "packed.h"

namespace int8 {

// Each of these gives the unsigned bytes of four depths. `step` counts in fours of depths.
struct Bytes {
  static constexpr int kBits = 8;
  explicit Bytes(const Packed&) {}
  INLINE vu operator()(const char* codes, int step) const { return load_bits<vu>(codes + step * 4 * kPanel); }
};

struct Nibbles {
  static constexpr int kBits = 4;
  explicit Nibbles(const Packed&) {}
  INLINE vu operator()(const char* codes, int step) const {
    return load_bits<vu>(codes + step / 2 * 4 * kPanel) >> step % 2 * 4 & 0x0f0f0f0f;
  }
};

struct Levels : Nibbles {
  vu levels;

  explicit Levels(const Packed& w) : Nibbles(w) {
    UNROLL for (size_t i = 0; i < sizeof levels; i += 16) memcpy((char*)&levels + i, w.table, 16);
  }

  INLINE vu operator()(const char* codes, int step) const {
    vu index = Nibbles::operator()(codes, step);
#if defined(__AVX512F__)
    return (vu)_mm512_shuffle_epi8((__m512i)levels, (__m512i)index);
#elif defined(__AVX2__)
    return (vu)_mm256_shuffle_epi8((__m256i)levels, (__m256i)index);
#else
    uint8_t* bytes = (uint8_t*)&index;
    UNROLL for (int i = 0; i < 16; i++) bytes[i] = ((const uint8_t*)&levels)[bytes[i]];
    return index;
#endif
  }
};

// Adds to each lane the products of its four unsigned bytes in `weights` with those of `x`.
// Two products of weights below 128 fit in 16 bits, which saves steps.
template <bool kVnni, bool kSmall>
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
  if constexpr (kSmall) {
#if defined(__AVX512F__)
    return sums + pairs((vu)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x), words{} + 1);
#else
    return sums + pairs((vu)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x), words{} + 1);
#endif
  }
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

template <class Codes, bool kVnni, int kRows, int kVectors>
INLINE void multiply_tile(const PackedProduct& p, i64 row, i64 column, Fetcher fetcher) {
  // Few rows would wait on their own sums, so they keep several.
  constexpr int kChains = kVnni && kRows <= 2 ? 4 / kRows : 1;
  constexpr i64 kStepBytes = 16 * kPanel * Codes::kBits / 8;
  const Packed w = p.weights;
  const Codes codes(w);
  const i64 stride = p.left_bytes;
  auto in_row = [stride](const void* first, i64 r) { return (const char*)first + r * stride; };
  const bool streaming = !p.upcoming && column == 0;
  const char *left = p.left + row * stride, *header = p.right;
  for (i64 g = 0; g < p.groups; g++) {
    const char* right = header + w.header_bytes + column * 4;
    const char *totals = in_row(p.totals + g, row), *row_scales = in_row(p.scales + g, row);
    vi sums[kChains][kRows][kVectors] = {};
    if (w.zero >= 0) {
      UNROLL for (int r = 0; r < kRows; r++) {
        const vi start = load_bits<int32_t>(in_row(totals, r)) - vi{};
        UNROLL for (int v = 0; v < kVectors; v++) sums[0][r][v] = start;
      }
    } else {
      UNROLL for (int v = 0; v < kVectors; v++) {
        const vi zeros = -load_zeros(w, header, column + v * kLanes);
        UNROLL for (int r = 0; r < kRows; r++) sums[0][r][v] = zeros * load_bits<int32_t>(in_row(totals, r));
      }
    }
    if (streaming) {
      for (i64 byte = 0; byte < w.header_bytes; byte += 64) stream(header + byte);
    }
    for (i64 k = 0; k < w.group; k += 16, left += 16, right += kStepBytes) {
      fetcher.advance();
      UNROLL for (int step = 0; step < 4; step++) {
        if (streaming) {
          UNROLL for (i64 byte = 0; byte < kStepBytes / 4; byte += 64) stream(right + step * kStepBytes / 4 + byte);
        }
        vu b[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) b[v] = codes(right + 4 * v * kLanes, step);
        UNROLL for (int r = 0; r < kRows; r++) {
          const vi a = load_bits<int32_t>(left + r * stride + 4 * step) - vi{};
          vi* chain = sums[step % kChains][r];
          UNROLL for (int v = 0; v < kVectors; v++) {
            chain[v] = add_dots<kVnni, Codes::kBits == 4>(chain[v], b[v], a);
          }
        }
      }
    }
    const bool accumulate = p.accumulate || g > 0;
    float* out = p.out + row * kPanel + column;
    vf scale[kVectors];
    UNROLL for (int v = 0; v < kVectors; v++) scale[v] = load_scales(w, header, column + v * kLanes);
    UNROLL for (int r = 0; r < kRows; r++) {
      const float row_scale = load_bits<float>(in_row(row_scales, r));
      UNROLL for (int v = 0; v < kVectors; v++) {
        UNROLL for (int c = 1; c < kChains; c++) sums[0][r][v] += sums[c][r][v];
        add_scaled(out + r * kPanel + v * kLanes, accumulate, sums[0][r][v], scale[v] * row_scale);
      }
    }
    header = right - column * 4;
  }
}

// `multiply_tile` for weights that we quantised. Nothing here is decided as it runs, which counts
// with short groups, and at 4 bits, where the instructions can take longer than the memory.
template <class Codes, bool kVnni, int kRows, bool kStreaming>
void multiply_mixed(const PackedProduct& p, i64 row, Fetcher fetcher) {
  constexpr int kVectors = kPanel / kLanes, kChains = kVnni && kRows <= 2 ? 2 : 1;
  constexpr int kSteps = 2;
  constexpr i64 kStepBytes = 4 * kPanel * Codes::kBits / 8, kHeaderBytes = kPanel * sizeof(bf16);
  const Codes codes(p.weights);
  const i64 stride = p.left_bytes, group = p.weights.group;
  const char *left = p.left + row * stride, *right = p.right;
  const int32_t* totals = p.totals + row * stride / 4;
  const float* scales = p.scales + row * stride / 4;
  float* out = p.out + row * kPanel;
  auto in_row = [stride](const void* first, int r) { return (const char*)first + r * stride; };
  if (!p.accumulate) memset(out, 0, kRows * kPanel * sizeof(float));
  for (const float* end = scales + p.groups; scales < end; scales++, totals++) {
    const bf16* header = (const bf16*)right;
    if constexpr (kStreaming) stream(right);
    right += kHeaderBytes;
    vi sums[kChains][kRows][kVectors] = {};
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kVectors; v++) sums[0][r][v] = load_bits<int32_t>(in_row(totals, r)) - vi{};
    }
    // In a longer loop the compiler would gather the fetches into a burst, which stalls.
    for (const char* stop = left + group; left < stop; left += 4 * kSteps, right += kSteps * kStepBytes) {
      if constexpr (!kStreaming) {
        __builtin_prefetch(fetcher.next, 0, 2);
        for (i64 byte = 64; byte < fetcher.step / 2; byte += 64) __builtin_prefetch(fetcher.next + byte, 0, 2);
        fetcher.next += fetcher.step / 2;
      }
      UNROLL for (int step = 0; step < kSteps; step++) {
        UNROLL for (i64 byte = 0; kStreaming && byte < kStepBytes; byte += 64) stream(right + step * kStepBytes + byte);
        vu b[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) b[v] = codes(right + 4 * v * kLanes, step);
        UNROLL for (int r = 0; r < kRows; r++) {
          const vi a = load_bits<int32_t>(left + r * stride + 4 * step) - vi{};
          vi* chain = sums[step % kChains][r];
          UNROLL for (int v = 0; v < kVectors; v++) chain[v] = add_dots<kVnni, Codes::kBits == 4>(chain[v], b[v], a);
        }
      }
    }
    UNROLL for (int v = 0; v < kVectors; v++) {
      const vf scale = load(header + v * kLanes);
      UNROLL for (int r = 0; r < kRows; r++) {
        if constexpr (kChains == 2) sums[0][r][v] += sums[1][r][v];
        add_scaled(out + r * kPanel + v * kLanes, true, sums[0][r][v], scale * load_bits<float>(in_row(scales, r)));
      }
    }
  }
}

constexpr i64 kLongestShortGroup = 128;
constexpr int kRowsInTile = kLanes == 16 ? 8 : 4;

template <class Codes, bool kVnni, int kRows = kRowsInTile>
void multiply_rows(const PackedProduct& p, i64 row, Fetcher fetcher) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows) return multiply_rows<Codes, kVnni, kRows - 1>(p, row, fetcher);
  }
  if constexpr (!std::is_same_v<Codes, Nibbles> && (kVnni || (kLanes == 8 && kRows <= 2))) {
    if (p.weights.gains && !p.upcoming) return multiply_mixed<Codes, kVnni, kRows, true>(p, row, fetcher);
    if (p.weights.gains && kVnni && p.weights.group <= kLongestShortGroup) {
      return multiply_mixed<Codes, kVnni, kRows, !kVnni>(p, row, fetcher);
    }
  }
  constexpr int kVectors = std::min<int>(kPanel / kLanes, kRows == 1 ? 4 : 2);
  for (i64 column = 0; column < kPanel; column += kVectors * kLanes, fetcher.step = 0) {
    multiply_tile<Codes, kVnni, kRows, kVectors>(p, row, column, fetcher);
  }
}

INLINE bool has_vnni() {
#if defined(__AVX512BF16__)
  return true;
#elif defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

template <class Codes, class Observer>
void multiply_with_vectors(const PackedProduct& p, const Observer& observer) {
  auto tile = has_vnni() ? &multiply_rows<Codes, kLanes == 16> : &multiply_rows<Codes, false>;
  for_each_tile(p, kRowsInTile, observer, [&](i64 row, Fetcher fetcher) { tile(p, row, fetcher); });
}

#if defined(MMCORE_AMX)
// Tiles are used as in amx.h. The codes are bytes.
template <class Observer>
void multiply_with_tiles(const PackedProduct& p, const Observer& observer) {
  const Packed& w = p.weights;
  alignas(64) int32_t sums[32][kPanel];
  for_each_tile(p, 32, observer, [&](i64 row, Fetcher fetcher) {
    const i64 rows = std::min<i64>(32, p.rows - row);
    const char *left = p.left + row * p.left_bytes, *right = p.right;
    for (i64 g = 0; g < p.groups; g++) {
      const char* header = right;
      right += w.header_bytes;
      asm volatile("" ::: "memory");
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (i64 k = 0; k < w.group; k += 64, left += 64, right += 64 * kPanel) {
        UNROLL for (int step = 0; step < 4; step++) fetcher.advance();
        _tile_loadd(4, left, p.left_bytes);
        _tile_loadd(6, right, 128);
        _tile_dpbsud(0, 4, 6);
        _tile_loadd(7, right + 64, 128);
        _tile_dpbsud(1, 4, 7);
        if (rows > 16) {
          _tile_loadd(5, left + 16 * p.left_bytes, p.left_bytes);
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
      for (i64 i = 0; i < kPanel; i += kLanes) {
        const vf scales = load_scales(w, header, i);
        const vi zeros = w.zero < 0 ? load_zeros(w, header, i) : vi{};
        for (i64 r = 0; r < rows; r++) {
          const i64 own = (row + r) * p.left_bytes / 4 + g;
          const vi offset = w.zero < 0 ? zeros * p.totals[own] : -p.totals[own] - vi{};
          add_scaled(p.out + (row + r) * kPanel + i, p.accumulate || g > 0,
                     load_bits<vi>(sums[r] + i) - offset, scales * p.scales[own]);
        }
      }
    }
  });
}
#endif

// The same product, with its weights written to `scratch` as bytes.
template <class Codes>
PackedProduct unpacked(PackedProduct p, char* scratch) {
  const Packed w = p.weights;
  const Codes codes(w);
  const char* from = std::exchange(p.right, scratch);
  for (i64 g = 0; g < p.groups; g++) {
    for (i64 i = 0; i < w.header_bytes; i += 32) memcpy(scratch + i, from + i, 32);
    from += w.header_bytes;
    scratch += w.header_bytes;
    for (i64 k = 0; k < w.group; k += 8, from += 4 * kPanel, scratch += 8 * kPanel) {
      UNROLL for (i64 byte = 0; byte < 4 * kPanel; byte += sizeof(vu)) {
        store_bits(scratch + byte, codes(from + byte, 0));
        store_bits(scratch + 4 * kPanel + byte, codes(from + byte, 1));
      }
    }
  }
  return p;
}

// With more rows, unpacking once is cheaper than unpacking in each tile.
constexpr i64 kMostRowsOnNibbles = 32;

// `left` holds `rows` rounded up to kRowPadding.
template <class Codes, class Observer>
void multiply(const PackedProduct& p, const Observer& observer, char* scratch) {
  auto as_bytes = [&] {
    if constexpr (Codes::kBits == 8) return p;
    else return unpacked<Codes>(p, scratch);
  };
#if defined(MMCORE_AMX)
  if (p.rows > kMostRowsWithoutTiles && p.weights.group % 64 == 0) {
    return multiply_with_tiles(as_bytes(), observer);
  }
#endif
  if (has_vnni() && p.rows > kMostRowsOnNibbles) return multiply_with_vectors<Bytes>(as_bytes(), observer);
  multiply_with_vectors<Codes>(p, observer);
}

}  // namespace int8
