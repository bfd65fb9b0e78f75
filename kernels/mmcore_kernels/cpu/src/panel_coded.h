// The matrix product on weights whose codes stand for floats: FP8, and tables such as NF4's.
//
// Codes are decoded in registers, and a group's sum is scaled once. Every output is summed in order
// of depth, so it does not depend on the other rows in the batch.
//
// A lane holds its depths in the order 0, 2, 1, 3, so that each 16-bit half has one of every pair.
// With nibbles, those are the low ones, and the high ones are the next four depths.
#pragma once

#include "packed.h"

namespace coded {

// A decoder gives the weights of one depth as floats, or of two as pairs of bfloat16. `Left` is the
// type that they multiply. It is given the codes of 16 depths, and `step` counts within those.
struct E4m3 {
  using Left = float;
  static constexpr int kBits = 8;
  explicit E4m3(const Packed&) {}
  INLINE vf operator()(const char* codes, int step, i64 column) const {
    return load_small_e4m3(codes + step * kPanel + column);
  }
};

INLINE vu pair_of_nibbles(const char* codes, int pair, i64 column) {
  return load_bits<vu>(codes + (pair / 4 * kPanel + column) * 4) >> (pair % 2 * 8 + pair / 2 % 2 * 4);
}

struct Table {
  using Left = float;
  static constexpr int kBits = 4;
  FloatTable table;
  explicit Table(const Packed& w) : table(w.table) {}
  INLINE vf operator()(const char* codes, int step, i64 column) const {
    return table[pair_of_nibbles(codes, step / 2, column) >> step % 2 * 16];
  }
};

// What a decoder gave, kept in memory.
template <class T>
struct Decoded {
  using Left = T;
  static constexpr int kBits = 8 * sizeof(T);
  explicit Decoded(const Packed&) {}
  INLINE vf operator()(const char* codes, int step, i64 column) const {
    return load((const float*)codes + step * kPanel + column);
  }
};

INLINE vf add_products(vf sums, vf weights, const float* left) { return mul_add(splat(*left), weights, sums); }

#if defined(__AVX512BF16__)
INLINE vf add_products(vf sums, vf weights, const bf16* left) {
  return _mm512_dpbf16_ps(sums, (__m512bh)weights, (__m512bh)_mm512_set1_epi32(load_bits<int32_t>(left)));
}

struct TablePairs {
  using Left = bf16;
  static constexpr int kBits = 4;
  __m512i table;  // twice over, so that an index's fifth bit does not matter

  explicit TablePairs(const Packed& w) {
    table = _mm512_broadcast_i64x4((__m256i)_mm512_cvtneps_pbh(load((const float*)w.table)));
  }

  INLINE vf operator()(const char* codes, int step, i64 column) const {
    return (vf)_mm512_permutexvar_epi16((__m512i)pair_of_nibbles(codes, step, column), table);
  }
};

// Looks up both bytes of each bfloat16. Shifts alone would misread the subnormal codes.
struct E4m3Pairs {
  using Left = bf16;
  static constexpr int kBits = 8;
  typedef uint16_t words __attribute__((vector_size(64)));
  words low[2], high[2];

  struct Magnitudes {
    uint8_t low[128], high[128];

    Magnitudes() {
      for (int code = 0; code < 128; code++) {
        const char codes[kLanes] = {(char)code};
        const vu bits = (vu)(load_small_e4m3(codes) * kE4m3Gain);
        low[code] = bits[0] >> 16;
        high[code] = bits[0] >> 24;
      }
    }
  };

  explicit E4m3Pairs(const Packed&) {
    static const Magnitudes all;
    memcpy(low, all.low, sizeof low);
    memcpy(high, all.high, sizeof high);
  }

  // As assembly, because the processor is asked at run time.
  static INLINE words look_up(words index, const words (&table)[2]) {
    asm("vpermi2b %2, %1, %0" : "+v"(index) : "v"(table[0]), "v"(table[1]));
    return index;
  }

  INLINE vf operator()(const char* codes, int step, i64 column) const {
    const words bytes = load_bits<words>(codes + (step / 2 * kPanel + column) * 4);
    const words lower = look_up(bytes, low), upper = look_up(bytes, high) | (bytes & 0x8080);
    return (vf)(step % 2 ? (upper & 0xff00) | lower >> 8 : upper << 8 | (lower & 0x00ff));
  }
};
#endif

template <class Codes, int kRows, int kVectors>
INLINE void multiply_tile(const PackedProduct& p, i64 row, i64 column, Fetcher fetcher) {
  using Left = typename Codes::Left;
  constexpr int kSteps = 16 / kPair<Left>, kBytes = 16 * kPanel * Codes::kBits / 8;
  const Packed w = p.weights;
  const Codes codes(w);
  const i64 stride = p.left_bytes / sizeof(Left);
  const bool streaming = !p.upcoming && column == 0;
  const Left* left = (const Left*)p.left + row * stride;
  const char* right = p.right;
  for (i64 g = 0; g < p.groups; g++) {
    const char* header = right;
    right += w.header_bytes;
    vf sums[kRows][kVectors] = {};
    if (streaming) {
      for (i64 byte = 0; byte < w.header_bytes; byte += 64) stream(header + byte);
    }
    for (i64 k = 0; k < w.group; k += 16, left += 16, right += kBytes) {
      fetcher.advance();
      UNROLL for (int step = 0; step < kSteps; step++) {
        if (step * kBytes / kSteps % 64 == 0 && streaming) stream(right + step * kBytes / kSteps);
        vf b[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) b[v] = codes(right, step, column + v * kLanes);
        UNROLL for (int r = 0; r < kRows; r++) {
          UNROLL for (int v = 0; v < kVectors; v++) {
            sums[r][v] = add_products(sums[r][v], b[v], left + r * stride + step * kPair<Left>);
          }
        }
      }
    }
    const bool accumulate = p.accumulate || g > 0;
    UNROLL for (int v = 0; v < kVectors; v++) {
      const vf scales = load_scales(w, header, column + v * kLanes);
      UNROLL for (int r = 0; r < kRows; r++) {
        float* out = p.out + (row + r) * kPanel + column + v * kLanes;
        store(out, mul_add(sums[r][v], scales, accumulate ? load(out) : vf{}));
      }
    }
  }
}

template <class Codes, int kRows>
void multiply_rows(const PackedProduct& p, i64 row, Fetcher fetcher) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows) return multiply_rows<Codes, kRows - 1>(p, row, fetcher);
  }
  constexpr int kVectors = std::min<int>(kPanel / kLanes, kRows <= 2 ? 4 : 2);
  for (i64 column = 0; column < kPanel; column += kVectors * kLanes, fetcher.step = 0) {
    multiply_tile<Codes, kRows, kVectors>(p, row, column, fetcher);
  }
}

// The same product, with its weights decoded into `scratch`.
template <class Codes>
PackedProduct decoded(PackedProduct p, char* scratch) {
  const Packed w = p.weights;
  const Codes codes(w);
  const char* from = std::exchange(p.right, scratch);
  for (i64 g = 0; g < p.groups; g++) {
    for (i64 i = 0; i < w.header_bytes; i += 32) memcpy(scratch + i, from + i, 32);
    from += w.header_bytes;
    scratch += w.header_bytes;
    for (i64 k = 0; k < w.group; k += 16, from += 16 * kPanel * Codes::kBits / 8) {
      UNROLL for (int step = 0; step < 16 / kPair<typename Codes::Left>; step++) {
        UNROLL for (i64 column = 0; column < kPanel; column += kLanes, scratch += sizeof(vf)) {
          store_bits(scratch, codes(from, step, column));
        }
      }
    }
  }
  return p;
}

#if defined(MMCORE_AMX)
constexpr i64 kLargestGroup = 256;

// Decoded pairs lie as panel.h's chunks do, so each group goes through the dense product.
template <class Observer>
void multiply_with_tiles(const PackedProduct& p, const Observer& observer) {
  const Packed& w = p.weights;
  alignas(64) float sums[32][kPanel];
  for_each_tile(p, 32, observer, [&](i64 row, Fetcher fetcher) {
    const i64 rows = std::min<i64>(32, p.rows - row), count = w.group / kPanel;
    const bf16 *left = (const bf16*)(p.left + row * p.left_bytes), *chunks[kLargestGroup / kPanel];
    for (i64 g = 0; g < p.groups; g++, left += w.group) {
      const char* header = p.right + g * (w.header_bytes + count * kChunk * sizeof(bf16));
      for (i64 c = 0; c < count; c++) chunks[c] = (const bf16*)(header + w.header_bytes) + c * kChunk;
      for (i64 k = 0; k < w.group; k += 16) fetcher.advance();
      const Product<bf16> group{left, p.left_bytes / 2, rows, chunks, count, sums[0], kPanel, false, nullptr};
      ::multiply_with_tiles(group, Unobserved{});
      asm volatile("" : : "r"(sums) : "memory");
      for (i64 i = 0; i < kPanel; i += kLanes) {
        const vf scales = load_scales(w, header, i);
        for (i64 r = 0; r < rows; r++) {
          float* out = p.out + (row + r) * kPanel + i;
          store(out, mul_add(load(sums[r] + i), scales, p.accumulate || g > 0 ? load(out) : vf{}));
        }
      }
    }
  });
}
#endif

// With more rows, decoding once is cheaper than decoding in each tile.
constexpr int kMostRowsOnCodes = 4;

// `left` holds `rows` rounded up to kRowPadding.
template <class Codes, class Observer>
void multiply(const PackedProduct& p, const Observer& observer, char* scratch) {
  if (p.rows <= kMostRowsOnCodes) {
    return for_each_tile(p, kMostRowsOnCodes, observer, [&](i64 row, Fetcher fetcher) {
      multiply_rows<Codes, kMostRowsOnCodes>(p, row, fetcher);
    });
  }
  PackedProduct plain = decoded<Codes>(p, scratch);
  if (!plain.upcoming) plain.upcoming = p.right + p.groups * p.weights.group_bytes();
#if defined(MMCORE_AMX)
  if (kPair<typename Codes::Left> == 2 && p.weights.group % kPanel == 0) {
    return multiply_with_tiles(plain, observer);
  }
#endif
  for_each_tile(plain, kTileRows, observer, [&](i64 row, Fetcher fetcher) {
    multiply_rows<Decoded<typename Codes::Left>, kTileRows>(plain, row, fetcher);
  });
}

}  // namespace coded
