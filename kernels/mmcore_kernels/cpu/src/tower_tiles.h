// What both forms of a tower's attention share: queries lie along the lanes of two vectors.
#pragma once

#include "functions.h"
#include "panel.h"
#include "team.h"

struct TowerAttention {
  i64 rows;
  const bf16 *queries, *keys, *values;
  i64 query_stride, key_stride, value_stride, heads, head_dim;  // head_dim is a multiple of 8
  const int32_t* ends;  // of the sequences
  i64 sequences, longest;
  double scale;
  bf16* out;
  i64 in_8_bits;
};

#if defined(__AVX512BF16__)
namespace tower {

constexpr i64 kQueries = 2 * kLanes;
constexpr i64 kTile = 8;  // keys, or channels of the values
constexpr i64 kSegment = 128;

// Rounds both to bfloat16, side by side in each lane.
INLINE __m512bh paired(vf first, vf second) {
  const vi order = lane_numbers() * 0x10001 + (kLanes << 16);
  return (__m512bh)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE void transpose(vu (&rows)[kLanes]) {
  const vi lanes = lane_numbers();
  UNROLL for (int step = 1; step < kLanes; step *= 2) {
    const vi upper = (lanes & step) != 0 ? lanes - step + kLanes : lanes;
    UNROLL for (int r = 0; r < kLanes; r++) {
      if (r & step) continue;
      const __m512i first = (__m512i)rows[r], second = (__m512i)rows[r + step];
      rows[r] = (vu)_mm512_permutex2var_epi32(first, (__m512i)upper, second);
      rows[r + step] = (vu)_mm512_permutex2var_epi32(first, (__m512i)(upper + step), second);
    }
  }
}

INLINE __mmask16 first_lanes(i64 count) { return (1 << std::clamp<i64>(count, 0, kLanes)) - 1; }

// Up to 16 rows of up to 16 pairs each, as one vector for each pair.
INLINE void load_transposed(vu (&to)[kLanes], const bf16* from, i64 stride, i64 rows, i64 pairs) {
  UNROLL for (int r = 0; r < kLanes; r++) {
    to[r] = (vu)_mm512_maskz_loadu_epi32(r < rows ? first_lanes(pairs) : 0, from + r * stride);
  }
  transpose(to);
}

// `result(channel, row)` gives that channel of 16 rows, from `row` on.
template <class Result>
INLINE void write_rows(bf16* to, i64 stride, i64 count, i64 channels, Result result) {
  for (i64 row = 0; row < count; row += kLanes) {
    for (i64 first = 0; first < channels; first += 2 * kLanes) {
      const i64 pairs = std::min<i64>(kLanes, (channels - first) / 2);
      vu columns[kLanes] = {};
      for (i64 c = 0; c < pairs; c++) columns[c] = (vu)paired(result(first + 2 * c, row), result(first + 2 * c + 1, row));
      transpose(columns);
      for (i64 r = 0; r < std::min<i64>(kLanes, count - row); r++) {
        _mm512_mask_storeu_epi32(to + (row + r) * stride + first, first_lanes(pairs), (__m512i)columns[r]);
      }
    }
  }
}

}  // namespace tower
#endif
