// How a matrix of quantised weights lies in memory.
//
// A panel has 32 columns and is stored a group of depths at a time. A group starts with a header:
// 32 scales, and then 32 zeros of a byte each if they vary. Its codes follow as [..][32][4] bytes,
// so that a vector lane holds 4 bytes or 8 nibbles of one column.
#pragma once

#include <utility>

#include "panel.h"

enum Encoding : i64 {
  kDense,  // floats, as in panel.h
  // Multiplied as integers, by panel_int8.h.
  kUint8,
  kUint4,
  kLevels,  // a nibble picks one of 16 bytes, each below 128
  // Multiplied as floats, by panel_coded.h.
  kE4m3,       // plain [depth][32]
  kE4m3Pairs,  // for bfloat16's dot products
  kTable,      // a nibble picks one of 16 floats
};

constexpr i64 kE4m3Scales = 3;  // follows the values of Dtype

// Mirrors `QuantisedPanels.fields` in panels.py.
struct Packed {
  Encoding encoding;
  const char* weight;  // [panels][groups][group_bytes]
  i64 group, groups, header_bytes, scale_type;
  i64 zero;                // subtracted from every integer; negative if the headers hold zeros
  const void* table;       // for kLevels and kTable
  const float* gains;      // if the weights were mixed as in quantise.h; else null
  const int32_t* columns;  // the input for each depth, or -1 for none; null if they are in order
  const float* factors;    // multiply the results, in the order of the panels' columns; or null

  bool integers() const { return encoding <= kLevels; }
  i64 bits() const { return encoding == kUint4 || encoding == kLevels || encoding == kTable ? 4 : 8; }
  i64 depth() const { return group * groups; }
  i64 group_bytes() const { return header_bytes + group * bits() * kPanel / 8; }
};

// A float16 holds an e4m3 number exactly, subnormals too, if it is this many times smaller.
constexpr float kE4m3Gain = 256;

INLINE vf load_small_e4m3(const char* from) {
#if defined(__AVX512F__)
  const vh wide = (vh)_mm256_cvtepi8_epi16(load_bits<__m128i>(from));
#elif defined(__AVX2__)
  const vh wide = (vh)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
#else
  const vh wide = __builtin_convertvector(load_bits<vb>(from), vh);
#endif
  const vh half = wide << 7 & 0xbf80;
  return load((const f16*)&half);
}

INLINE vf load_scales(const Packed& w, const char* header, i64 column) {
  if (w.scale_type == kBfloat16) return load((const bf16*)header + column);
  if (w.scale_type == kFloat16) return load((const f16*)header + column);
  if (w.scale_type == kFloat32) return load((const float*)header + column);
  return load_small_e4m3(header + column) * kE4m3Gain;
}

INLINE vi load_zeros(const Packed& w, const char* header, i64 column) {
  const i64 scale_bytes = w.scale_type == kE4m3Scales ? 1 : size_of((Dtype)w.scale_type);
  const char* from = header + kPanel * scale_bytes + column;
#if defined(__AVX512F__)
  return (vi)_mm512_cvtepu8_epi32(load_bits<__m128i>(from));
#elif defined(__AVX2__)
  return (vi)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from));
#else
  return __builtin_convertvector(load_bits<vb>(from), vi) & 0xff;
#endif
}

// Sixteen floats, picked by the lowest four bits of each lane.
struct FloatTable {
  vf parts[16 / kLanes];

  explicit FloatTable(const void* values) { memcpy(parts, values, sizeof parts); }

  INLINE vf operator[](vu index) const {
#if defined(__AVX512F__)
    return _mm512_permutexvar_ps((__m512i)index, parts[0]);
#elif defined(__AVX2__)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(parts[0], (__m256i)index),
                            _mm256_permutevar8x32_ps(parts[1], (__m256i)index), (vf)(index << 28));
#else
    const float* values = (const float*)parts;
    return vf{values[index[0] & 15], values[index[1] & 15], values[index[2] & 15], values[index[3] & 15]};
#endif
  }
};

// Some groups of one panel, and the rows that they multiply.
struct PackedProduct {
  const Packed& weights;
  const char* left;  // at the first row's first depth
  i64 left_bytes, rows;
  const float* scales;  // of integer rows, at the first row's first group, and as far apart as they
  const int32_t* totals;  // the groups' sums; times minus the zero, if there is only one
  const char* right;
  i64 groups;
  float* out;  // [rows][32]
  bool accumulate;
  const char* upcoming;  // as many groups again, to be fetched meanwhile; null if streaming
};

// Spreads the fetching of the upcoming weights over the tiles of rows, and over their depth.
struct Fetcher {
  const char* next;
  i64 step;  // bytes for each 16 depths

  INLINE void advance() {
    for (i64 byte = 0; byte < step; byte += 64) __builtin_prefetch(next + byte, 0, 2);
    next += step;
  }
};

// Calls `tile(row, fetcher)` for each tile of rows.
template <class Observer, class Tile>
INLINE void for_each_tile(const PackedProduct& p, i64 tile_rows, const Observer& observer, Tile tile) {
  const i64 steps = p.groups * p.weights.group / 16;
  i64 left = p.upcoming ? ceil_div(p.groups * p.weights.group_bytes(), steps) : 0;
  const i64 share = round_up(ceil_div(left, ceil_div(p.rows, tile_rows)), 16);
  const char* next = p.upcoming;
  for (i64 row = 0; row < p.rows; row += tile_rows) {
    const i64 rows = std::min(tile_rows, p.rows - row), step = std::min(share, left);
    observer.before(row, rows);
    tile(row, Fetcher{next, step});
    observer.after(row, rows);
    next += step * steps;
    left -= step;
  }
}
