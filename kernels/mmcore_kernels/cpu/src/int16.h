// Turns bfloat16 weights and inputs into 16-bit integers, for the product of linear_int16.h.
//
// A group of depths shares a unit, which is a power of two, so all but its smallest values are kept
// exactly. Units bound the norms of both sides, so that a group's sum fits in 32 bits.
#pragma once

#include "panel.h"
#include "team.h"

// Mirrors `Int16Panels.fields` in int16.py.
struct Int16Weights {
  i64 panels, depth, group;  // the last two are multiples of 32, and the last group may be short
  uint32_t* pairs;           // [panels][depth / 2][32], as in panel.h
  float* headers;            // [panels][groups]: 32 units, then 32 offsets as integers
  float* gains;              // [depth / 32]: those of the 16 even depths, then the odd ones

  i64 groups() const { return ceil_div(depth, group); }
  i64 pairs_in(i64 g) const { return std::min(group, depth - g * group) / 2; }
  uint32_t* slice(i64 panel, i64 g) const { return pairs + (panel * depth + g * group) / 2 * kPanel; }
  float* header(i64 panel, i64 g) const { return headers + (panel * groups() + g) * 2 * kPanel; }
};

// Rewrites panels of bfloat16 in place.
struct ToInt16 {
  Int16Weights weights;
};

#if defined(__AVX512BF16__) && !defined(MMCORE_AMX)
namespace int16 {

constexpr i64 kLargestGroup = 1024;
constexpr float kLargestValue = 16320;  // so that the sum of two fits
// Their product is below 2^31, with room for what rounding adds.
constexpr float kLargestWeightNorm = 32700, kLargestInputNorm = 65400;

INLINE vf even_of(vu pairs) { return (vf)(pairs << 16); }
INLINE vf odd_of(vu pairs) { return (vf)(pairs & 0xffff0000); }
INLINE vu add_halves(vu a, vu b) { return (vu)_mm512_add_epi16((__m512i)a, (__m512i)b); }

INLINE vu add_dots(vu sums, vu a, vu b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // every processor with bfloat16 has it
  return sums;
}

// Never so small that the squares of the values that count would underflow.
INLINE vf power_of_two_above(vf x) { return (vf)(((vu)max_of(splat(0x1p-60f), x) + 0x7fffff) & 0x7f800000); }

// The size of the values that each lane has seen.
struct Extent {
  vf largest = {}, squares = {};

  INLINE void add(vf even, vf odd) {
    largest = max_of(largest, larger_magnitude(even, odd));
    squares += mul_add(even, even, odd * odd);
  }

  // NaN if a value is not finite. The squares alone may overflow, and then `count` bounds the norm.
  INLINE vf unit(float largest_norm, i64 count) const {
    const vf norm = min_of(_mm512_sqrt_ps(squares), largest * std::sqrt((float)count));
    const vf least = max_of(largest * (1 / kLargestValue), norm * (1 / largest_norm));
    return (squares == squares) & (least < INFINITY) ? power_of_two_above(least) : splat(NAN);
  }
};

INLINE vu rounded_pairs(vf even, vf odd, vf inverse_unit) {
  const vf shifter = splat(0x1.8p23f);  // leaves a rounded integer in the low bits
  return ((vu)mul_add(even, inverse_unit, shifter) & 0xffff) | (vu)mul_add(odd, inverse_unit, shifter) << 16;
}

INLINE float* gain_of(const Int16Weights& w, i64 pair) { return w.gains + pair / kLanes * kPanel + pair % kLanes; }

// Each input is multiplied by the size of its weights, and they are divided by it. So an input that
// is large, but has small weights, does not cost its neighbours their precision.
inline void find_gains(const Int16Weights& w, i64 chunk) {
  vf squares[kLanes][2] = {};
  for (i64 panel = 0; panel < w.panels; panel++) {
    const uint32_t* from = w.slice(panel, 0) + chunk * kLanes * kPanel;
    for (i64 i = 0; i < kLanes * kPanel; i += kLanes) {
      const vu pairs = load_bits<vu>(from + i);
      vf* own = squares[i / kPanel];
      own[0] = mul_add(even_of(pairs), even_of(pairs), own[0]);
      own[1] = mul_add(odd_of(pairs), odd_of(pairs), own[1]);
    }
  }
  for (i64 half = 0; half < 2; half++) {
    vf sizes;
    for (i64 i = 0; i < kLanes; i++) sizes[i] = std::sqrt(sum_lanes(squares[i][half]));
    store(w.gains + chunk * kPanel + half * kLanes, sizes < INFINITY ? power_of_two_above(sizes) : splat(1));
  }
}

inline void convert_slice(const Int16Weights& w, i64 panel, i64 g, const float* inverse_gains) {
  const i64 count = w.pairs_in(g);
  for (i64 column = 0; column < kPanel; column += kLanes) {
    uint32_t* own = w.slice(panel, g) + column;
    auto even = [&](i64 k) { return even_of(load_bits<vu>(own + k * kPanel)) * inverse_gains[2 * k]; };
    auto odd = [&](i64 k) { return odd_of(load_bits<vu>(own + k * kPanel)) * inverse_gains[2 * k + 1]; };
    Extent extent;
    for (i64 k = 0; k < count; k++) extent.add(even(k), odd(k));
    const vf unit = extent.unit(kLargestWeightNorm, 2 * count), inverse = 1.0f / unit;
    for (i64 k = 0; k < count; k++) store_bits(own + k * kPanel, rounded_pairs(even(k), odd(k), inverse));
    vu excess = {};
    for (i64 k = 0; k + 3 <= count; k += 3) {
      excess = add_dots(excess, load_bits<vu>(own + k * kPanel), load_bits<vu>(own + (k + 1) * kPanel));
    }
    store(w.header(panel, g) + column, unit);
    store_bits(w.header(panel, g) + kPanel + column, -excess);
  }
}

// One group of a prepared row. Its size is fixed, so that one register addresses a tile of them.
struct alignas(64) Row {
  uint32_t pairs[kLargestGroup / 2];
  float unit;
  uint32_t offset;
};

// `x` starts at the group, and has `width` values from there on.
inline void prepare(const Int16Weights& w, i64 g, const bf16* x, i64 width, Row& row) {
  alignas(64) float floats[kLargestGroup];
  const float* gains = w.gains + g * w.group;
  const i64 count = 2 * w.pairs_in(g);
  Extent extent;
  for (i64 i = 0; i < count; i += kPanel) {
    const vu pairs = width - i >= kPanel ? load_bits<vu>(x + i)
                                         : (vu)_mm512_maskz_loadu_epi16((1u << (width - i)) - 1, x + i);
    const vf even = even_of(pairs) * load(gains + i), odd = odd_of(pairs) * load(gains + i + kLanes);
    extent.add(even, odd);
    store(floats + i, even);
    store(floats + i + kLanes, odd);
  }
  extent = {splat(max_lane(extent.largest)), splat(sum_lanes(extent.squares))};
  const vf unit = extent.unit(kLargestInputNorm, count), inverse = 1.0f / unit;
  // Each pair is multiplied by the one before it, in the lanes that hold the second of three.
  vu excess = {}, before = {};
  uint64_t seconds = 0x492492492492;  // 48 bits, which rotate
  const i64 in_threes = count / 6 * 3;
  for (i64 k = 0; k < count / 2; k += kLanes, seconds = seconds >> 16 | (seconds & 0xffff) << 32) {
    const vu pairs = rounded_pairs(load(floats + 2 * k), load(floats + 2 * k + kLanes), inverse);
    const __mmask16 lanes = seconds & ((1 << std::min<i64>(in_threes - k, kLanes)) - 1);
    excess = add_dots(excess, pairs, (vu)_mm512_maskz_alignr_epi32(lanes, (__m512i)pairs, (__m512i)before, 15));
    store_bits(row.pairs + k, before = pairs);
  }
  row.unit = unit[0];
  row.offset = -sum_lanes(excess);
}

}  // namespace int16

inline void plan(const ToInt16& op, Team& team) {
  const Int16Weights w = op.weights;
  team.phases.push_back({w.depth / kPanel, 0, [w](i64 chunk, char*) { int16::find_gains(w, chunk); }});
  auto convert = [w](i64 task, char* scratch) {
    const i64 g = task % w.groups();
    float* inverse_gains = (float*)scratch;
    for (i64 k = 0; k < w.pairs_in(g); k++) {
      const float* gain = int16::gain_of(w, g * w.group / 2 + k);
      inverse_gains[2 * k] = 1 / gain[0];
      inverse_gains[2 * k + 1] = 1 / gain[kLanes];
    }
    int16::convert_slice(w, task / w.groups(), g, inverse_gains);
  };
  team.phases.push_back({w.panels * w.groups(), w.group * 4, convert});
}
#else
inline void plan(const ToInt16&, Team&) {}  // kernels.py asks only a build that has it
#endif
