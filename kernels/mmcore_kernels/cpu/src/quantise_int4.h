// Turns weights into 4-bit codes. Rows are mixed as in quantise.h, which makes each run of 64 nearly
// normal, so one set of 16 levels suits them all.
#pragma once

#include "packed.h"
#include "quantise.h"

struct QuantiseInt4 {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, width;
  const float* gains;   // as in Quantise
  i64 group;
  const float* levels;  // 16, rising
  i64 searches;         // for the best scale
  uint8_t* codes;       // [rows][groups][group]
  float* scales;        // [rows][groups]; each is exact in bfloat16, and may be negative
};

namespace int4 {

// The scales that are tried first, as shares of the one that puts the largest value on the last level.
constexpr float kShares[] = {0.82f, 0.87f, 0.92f, 0.97f, 1.02f, 1.07f, 1.13f};

struct Search {
  FloatTable levels, borders;  // a border lies half-way from a level to the next
  float reach;
  i64 group;

  Search(const float* values, i64 group) : levels(values), borders(values), reach(-values[0]), group(group) {
    float* between = (float*)borders.parts;
    for (int i = 0; i < 15; i++) between[i] = (values[i] + values[i + 1]) / 2;
  }

  INLINE vu nearest(vf x) const {
    vu index = {};
    UNROLL for (int step = 8; step; step /= 2) index = x > borders[index + (step - 1)] ? index + step : index;
    return index;
  }

  // The codes nearest at `scale` fit best at some other scale. `gain` is the square that they explain.
  struct Fit {
    float scale, gain;
  };

  INLINE Fit fit(const float* x, float scale) const {
    const float inverse = 1 / scale;
    vf products = {}, squares = {};
    for (i64 i = 0; i < group; i += kLanes) {
      const vf level = levels[nearest(load(x + i) * inverse)];
      products = mul_add(level, load(x + i), products);
      squares = mul_add(level, level, squares);
    }
    const float product = sum_lanes(products), best = product / sum_lanes(squares);
    return {best, best * product};
  }

  // The levels are lopsided, so a negative scale offers a second set.
  float best_scale(const float* x, float largest) const {
    Fit best{largest / reach, 0};
    for (float share : kShares) {
      for (float sign : {1.0f, -1.0f}) {
        const Fit own = fit(x, sign * share * largest / reach);
        if (own.gain > best.gain) best = own;
      }
    }
    const Fit again = fit(x, best.scale);
    return again.gain > best.gain ? again.scale : best.scale;
  }
};

INLINE float nearest_bf16(float x) {
  bf16 rounded[kLanes];
  store(rounded, splat(x));
  return load(rounded)[0];
}

template <class T>
void row(const QuantiseInt4& op, i64 index, float* mixed) {
  const Search search(op.levels, op.group);
  const i64 groups = ceil_div(op.width, op.group);
  for (i64 g = 0, own = index * groups; g < groups; g++, own++) {
    const T* x = (const T*)op.x + index * op.x_stride + g * op.group;
    const float largest = quantise::mix_group(x, op.gains + g * op.group, op.width - g * op.group, op.group, mixed);
    const bool ordinary = std::isfinite(largest) && largest > 0x1p-60f;
    float scale = largest * 0;  // keeps a NaN
    if (ordinary) scale = nearest_bf16(op.searches ? search.best_scale(mixed, largest) : largest / search.reach);
    for (i64 i = 0; i < op.group; i += kLanes) {
      const vu codes = search.nearest(load(mixed + i) * (1 / scale));
      store_bits(op.codes + own * op.group + i, __builtin_convertvector(codes, vb));
    }
    op.scales[own] = scale;
  }
}

}  // namespace int4

inline void plan(const QuantiseInt4& op, Team& team) {
  auto row = with_type(op.dtype, [](auto t) { return &int4::row<decltype(t)>; });
  for_each_row(team, op.rows, round_up(op.width, op.group), [=](i64 index, float* mixed) { row(op, index, mixed); });
}
