// Turns rows into 8-bit integers, for weights and activations alike.
//
// Each run of 64 values is first mixed by a Hadamard transform, which spreads an outlier over its
// run. Both sides of a product are mixed, so it only grows by a factor of 64.
#pragma once

#include "rowwise.h"

constexpr i64 kMixed = 64;

struct Quantise {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, width;
  const float* gains;  // one for each column, applied before mixing; padded like `values`
  i64 group;           // columns that share a scale: a multiple of kMixed
  int8_t* values;      // [rows][stride], in whole groups
  i64 stride;
  float* scales;    // [rows][groups]; each is exact in bfloat16
  int32_t* totals;  // [rows][groups]: the sums of `values`
};

namespace quantise {

constexpr i64 kAheadBytes = 2048;  // the input of a large product comes from far memory

INLINE vf lanes_apart(vf x, vi partners) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)partners, x);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(x, (__m256i)partners);
#else
  return vf{x[partners[0]], x[partners[1]], x[partners[2]], x[partners[3]]};
#endif
}

INLINE void mix(vf (&x)[kMixed / kLanes]) {
  constexpr int kVectors = kMixed / kLanes;
  const vi lanes = lane_numbers();
  UNROLL for (int step = 1; step < kLanes; step *= 2) {
    const vf signs = (lanes & step) != 0 ? splat(-1) : splat(1);
    UNROLL for (vf& own : x) own = mul_add(own, signs, lanes_apart(own, lanes ^ step));
  }
  UNROLL for (int step = 1; step < kVectors; step *= 2) {
    UNROLL for (int v = 0; v < kVectors; v++) {
      if (v & step) continue;
      const vf first = x[v], second = x[v + step];
      x[v] = first + second;
      x[v + step] = first - second;
    }
  }
}

// Returns the largest magnitude. They are compared as integers, so that a NaN wins.
template <class T>
INLINE float mix_group(const T* x, const float* gains, i64 present, i64 group, float* mixed) {
  vi largest = {};
  for (i64 first = 0; first < group; first += kMixed) {
    vf run[kMixed / kLanes];
    UNROLL for (i64 v = 0; v < kMixed / kLanes; v++) {
      const i64 i = first + v * kLanes;
      if (first + kMixed <= present) run[v] = load(x + i) * load(gains + i);
      else run[v] = i < present ? load(x + i, present - i) * load(gains + i) : vf{};
    }
    __builtin_prefetch((const char*)(x + first) + kAheadBytes);
    __builtin_prefetch((const char*)(x + first) + kAheadBytes + 64);
    mix(run);
    UNROLL for (i64 v = 0; v < kMixed / kLanes; v++) {
      store(mixed + first + v * kLanes, run[v]);
      const vi magnitude = (vi)run[v] & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
  }
  const int32_t bits = max_lane(largest);
  return load_bits<float>(&bits);
}

// Never so small that its inverse overflows.
INLINE float round_up_to_bf16(float x) {
  x = std::max(x, 0x1p-100f);
  const uint32_t bits = (load_bits<uint32_t>(&x) + 0xffff) & 0xffff0000;
  return load_bits<float>(&bits);
}

// Writes x / scale, rounded, and returns the sum. With `kKeepsRest`, what the rounding missed stays in x.
template <bool kKeepsRest = true>
INLINE int32_t round_group(float* x, i64 group, float scale, int8_t* values) {
  const vf shifter = splat(0x1.8p23f);  // leaves a rounded integer in the low bits
  const vf inverse = splat(1 / scale);
  vu total = {};
  for (i64 i = 0; i < group; i += kLanes) {
    const vf shifted = load(x + i) * inverse + shifter;
    const vi rounded = (vi)shifted - (vi)shifter;
    store_bits(values + i, __builtin_convertvector(rounded, vb));
    if constexpr (kKeepsRest) store(x + i, mul_add(shifter - shifted, splat(scale), load(x + i)));
    total += (vu)rounded;
  }
  return sum_lanes(total);
}

// With so few bits, its product with a rounded value is exact.
INLINE float scale_for(float largest) {
  return std::isfinite(largest) ? round_up_to_bf16(largest * (1.0f / 127)) : NAN;
}

template <class T>
void row(const Quantise& op, i64 index, float* mixed) {
  const i64 group = op.group, groups = ceil_div(op.width, group);
  float* scales = op.scales + index * groups;
  // In two passes, so that no group's rounding waits for its scale.
  for (i64 g = 0; g < groups; g++) {
    const T* x = (const T*)op.x + index * op.x_stride + g * group;
    scales[g] = scale_for(mix_group(x, op.gains + g * group, op.width - g * group, group, mixed + g * group));
  }
  for (i64 g = 0; g < groups; g++) {
    int8_t* values = op.values + index * op.stride + g * group;
    op.totals[index * groups + g] = round_group<false>(mixed + g * group, group, scales[g], values);
  }
}

}  // namespace quantise

inline void plan(const Quantise& op, Team& team) {
  auto row = with_type(op.dtype, [](auto t) { return &quantise::row<decltype(t)>; });
  for_each_row(team, op.rows, round_up(op.width, op.group), [=](i64 index, float* mixed) { row(op, index, mixed); });
}
