// Prepares a linear layer's input for the product that its weights need.
//
// Weights that we quantised were mixed, so the input is mixed too and rounded to 8 bits. A checkpoint's
// integers get an input that is as precise as its dtype: it is split into planes of 8 bits, each
// holding what those before it missed, and their products are summed. Other codes get floats.
#pragma once

#include "packed.h"
#include "quantise.h"

INLINE i64 planes_for(const Packed& w, Dtype dtype) {
  return !w.integers() || w.gains ? 1 : dtype == kFloat32 ? 3 : 2;
}

// Whether floats are multiplied as pairs of bfloat16.
INLINE bool in_pairs(const Packed& w, Dtype dtype) {
  return std::is_same_v<Operand<bf16>, bf16> && dtype == kBfloat16 && w.encoding != kE4m3;
}

// Prepared rows, evenly spaced. A plane of integers has its values, then its scales, then its totals.
struct Operands {
  i64 planes = 1, plane_bytes = 0;  // the most that any weights need

  void make_room_for(const Packed& w, Dtype dtype) {
    if (w.encoding == kDense) return;
    const i64 bytes = w.integers() ? w.depth() + 8 * w.groups : w.depth() * (in_pairs(w, dtype) ? 2 : 4);
    plane_bytes = std::max(plane_bytes, round_up(bytes, 64) | 64);  // at a power of two, rows would collide
    planes = std::max(planes, planes_for(w, dtype));
  }

  i64 row_bytes() const { return planes * plane_bytes; }

  // A tile that starts at any row reads kRowPadding of them.
  i64 size(i64 rows) const { return (rows + kRowPadding - 1) * row_bytes(); }
};

namespace operands {

INLINE float largest_magnitude(const float* x, i64 count) {
  vi largest = {};
  for (i64 i = 0; i < count; i += kLanes) {  // as integers, so that a NaN wins
    const vi magnitude = (vi)load(x + i) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }
  const int32_t bits = max_lane(largest);
  return load_bits<float>(&bits);
}

// Floats of scratch memory that `prepare` needs.
INLINE i64 scratch_width(const Packed& w, i64 width) { return w.depth() + (w.columns ? width + kLanes : 0); }

template <class T>
void prepare(const Packed& w, Dtype dtype, const void* row, i64 width, char* out, i64 row_bytes, float* floats) {
  const T* x = (const T*)row;
  const i64 depth = w.depth(), planes = planes_for(w, dtype);
  const int32_t times = w.zero < 0 ? 1 : -w.zero;
  if (w.gains) {
    float* scales = (float*)(out + depth);
    const Quantise one{1, dtype, x, 0, width, w.gains, w.group, (int8_t*)out, 0, scales, (int32_t*)scales + w.groups};
    quantise::row<T>(one, 0, floats);
    for (i64 g = 0; g < w.groups; g++) one.totals[g] *= times;
    return;
  }
  if (w.columns) {
    float* in_order = floats + depth + 1;
    in_order[-1] = 0;
    convert(x, in_order, width);
    for (i64 k = 0; k < depth; k++) floats[k] = in_order[w.columns[k]];
  } else {
    convert(x, floats, width, depth);
  }
  if (!w.integers()) {
    return in_pairs(w, dtype) ? convert(floats, (bf16*)out, depth) : convert(floats, (float*)out, depth);
  }
  for (i64 g = 0; g < w.groups; g++, floats += w.group) {
    float scale = quantise::scale_for(largest_magnitude(floats, w.group));
    for (char* plane = out; plane < out + row_bytes; plane += row_bytes / planes) {
      ((float*)(plane + depth))[g] = scale;
      const int32_t total = quantise::round_group(floats, w.group, scale, (int8_t*)plane + g * w.group);
      ((int32_t*)(plane + depth))[w.groups + g] = total * times;
      scale = quantise::scale_for(scale * 0.5f);
    }
  }
}

}  // namespace operands
