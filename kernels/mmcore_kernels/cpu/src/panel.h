// The one matrix product that linear layers and attention share.
//
// The right-hand side is a panel: 32 columns, stored as chunks of 32 x 32 values. Within a chunk,
// bfloat16 keeps neighbouring depths side by side ([16][32][2]), as dot-product instructions and
// AMX tiles read them; other types are plain [32][32].
//
// Every output is summed in order of depth, so it does not depend on the other rows in the batch.
#pragma once

#include "simd.h"

constexpr i64 kPanel = 32;
constexpr i64 kChunk = kPanel * kPanel;

template <class T>
constexpr i64 kPair = std::is_same_v<T, bf16> ? 2 : 1;

template <class T>
INLINE i64 panel_index(i64 depth, i64 column) {
  return (depth / kPair<T> * kPanel + column) * kPair<T> + depth % kPair<T>;
}

// The type in which the left-hand side is read.
#if defined(__AVX512BF16__)
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, bf16>, bf16, float>;
#else
template <class T>
using Operand = float;
#endif

template <class T>
struct Product {
  const Operand<T>* left;
  i64 left_stride;
  i64 rows;
  const T* const* chunks;
  i64 chunk_count;
  float* out;
  i64 out_stride;
  bool accumulate;
  const void* upcoming;  // as many bytes as this panel has, to be fetched meanwhile
  bool streaming = false;  // the panel is part of a long run of weights, each read once
};

#if defined(MMCORE_AMX)
#include "amx.h"
#else
constexpr i64 kRowPadding = 1;
struct ThreadState {};
#endif

#if defined(__AVX512F__)
constexpr int kTileRows = 8;
#else
constexpr int kTileRows = 6;
#endif

// Streamed weights are fetched to the L2 cache. Fetches to the L1 cache would fill its few buffers,
// and hold up the arithmetic.
constexpr i64 kStreamAheadBytes = 8192;

INLINE void stream(const void* now) { __builtin_prefetch((const char*)now + kStreamAheadBytes, 0, 2); }

// Takes the line from other cores' caches, so that the store does not have to.
INLINE void fetch_to_write(const char* line) {
#if defined(__AVX2__)
  asm("prefetchw %0" : : "m"(*line));
#else
  __builtin_prefetch(line, 1, 3);
#endif
}

// kRows rows by kVectors vectors of outputs, held in registers over the whole depth.
template <class T, int kRows, int kVectors>
INLINE void multiply_tile(const Product<T>& p, i64 row, i64 column, const char* fetch, i64 lines) {
  vf sums[kRows][kVectors];
  float* out = p.out + row * p.out_stride + column;
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int v = 0; v < kVectors; v++) {
      sums[r][v] = p.accumulate ? load(out + r * p.out_stride + v * kLanes) : vf{};
    }
  }
  const i64 stride = p.left_stride;
  const i64 step = lines * 64 * kPair<T> / kPanel;  // a burst of fetches would stall the products
  const bool streaming = p.streaming && column == 0;
  const Operand<T>* left = p.left + row * stride;
  for (i64 c = 0; c < p.chunk_count; c++) {
    const T* right = p.chunks[c] + column * kPair<T>;
    _Pragma("GCC unroll 2")
    for (int k = 0; k < kPanel; k += kPair<T>, left += kPair<T>, right += kPanel * kPair<T>) {
      if (streaming) {
        UNROLL for (size_t byte = 0; byte < kPanel * kPair<T> * sizeof(T); byte += 64) {
          stream((const char*)right + byte);
        }
      } else if (step) {
        __builtin_prefetch(fetch, 0, 2);
        if (step > 64) __builtin_prefetch(fetch + 64, 0, 2);
        fetch += step;
      }
#if defined(__AVX512BF16__)
      if constexpr (kPair<T> == 2) {
        __m512bh b[kVectors];
        UNROLL for (int v = 0; v < kVectors; v++) b[v] = load_bits<__m512bh>(right + 2 * v * kLanes);
        UNROLL for (int r = 0; r < kRows; r++) {
          auto a = (__m512bh)_mm512_set1_epi32(load_bits<int32_t>(left + r * stride));
          UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = _mm512_dpbf16_ps(sums[r][v], b[v], a);
        }
      } else
#endif
      {
        UNROLL for (int half = 0; half < kPair<T>; half++) {
          vf b[kVectors];
          UNROLL for (int v = 0; v < kVectors; v++) {
            if constexpr (kPair<T> == 2) {
              vu pairs = load_bits<vu>(right + 2 * v * kLanes);
              b[v] = (vf)(half ? pairs & 0xffff0000 : pairs << 16);
            } else {
              b[v] = load(right + v * kLanes);
            }
          }
          UNROLL for (int r = 0; r < kRows; r++) {
            vf a = splat(left[r * stride + half]);
            UNROLL for (int v = 0; v < kVectors; v++) sums[r][v] = mul_add(a, b[v], sums[r][v]);
          }
        }
      }
    }
  }
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int v = 0; v < kVectors; v++) store(out + r * p.out_stride + v * kLanes, sums[r][v]);
  }
}

// Few rows leave registers free for more columns, so that the panel is read in fewer passes.
template <class T, int kRows>
void multiply_rows(const Product<T>& p, i64 row, const char* fetch, i64 lines) {
  if constexpr (kRows > 1) {
    if (p.rows - row < kRows) return multiply_rows<T, kRows - 1>(p, row, fetch, lines);
  }
  constexpr int kVectors = std::min<int>(kPanel / kLanes, kRows == 1 ? 8 : kRows == 2 ? 4 : 2);
  for (i64 column = 0; column < kPanel; column += kVectors * kLanes) {
    multiply_tile<T, kRows, kVectors>(p, row, column, fetch, column ? 0 : lines);
  }
}

// Hears of each tile of rows, before and after it is multiplied.
struct Unobserved {
  void before(i64, i64) const {}
  void after(i64, i64) const {}
};

// out[rows][32] = left[rows][32 * chunk_count] x panel. Both buffers hold `rows` rounded up to
// kRowPadding.
template <class T, class Observer = Unobserved>
void multiply(const Product<T>& p, const Observer& observer = {}) {
#if defined(MMCORE_AMX)
  if constexpr (kPair<T> == 2) {
    if (p.rows > kMostRowsWithoutTiles) return multiply_with_tiles(p, observer);
  }
#endif
  constexpr i64 kChunkLines = kChunk * sizeof(T) / 64;
  i64 lines = p.upcoming ? ceil_div(kChunkLines, ceil_div(p.rows, kTileRows)) : 0;
  const char* fetch = (const char*)p.upcoming;
  for (i64 row = 0, fetched = 0; row < p.rows; row += kTileRows, fetched += lines) {
    const i64 rows = std::min<i64>(kTileRows, p.rows - row);
    lines = std::min(lines, kChunkLines - fetched);
    observer.before(row, rows);
    multiply_rows<T, kTileRows>(p, row, fetch + fetched * p.chunk_count * 64, lines);
    observer.after(row, rows);
  }
}
