// Linear layers on quantised weights: the input is prepared, then multiplied.
#pragma once

#include "linear.h"
#include "operands.h"
#include "panel_coded.h"
#include "panel_int8.h"

struct LinearPacked {
  Linear linear;  // its `weight` is not used
  Packed weights;
};

namespace linear {

constexpr i64 kMostPlanes = 3;
constexpr i64 kSliceBytes = 32 << 10;  // of a panel once it is unpacked, which then stays in the L1 cache
constexpr i64 kPackedSums = kBlockPanels * kMostPlanes * kSumsPerPanel;
constexpr i64 kPackedScratchBytes = std::max(kScratchBytes, kPackedSums * 4 + 2 * kSliceBytes);

// Leaves the sum of each row's planes, times the panel's factors, in the first rows of `sums`.
inline void fold(const Packed& w, float* sums, i64 rows, i64 planes, i64 panel) {
  const float gain = w.encoding == kE4m3 ? kE4m3Gain : 1;
  for (i64 r = 0; r < rows; r++) {
    for (i64 i = 0; i < kPanel; i += kLanes) {
      vf sum = {};
      for (i64 plane = planes - 1; plane >= 0; plane--) sum += load(sums + (r * planes + plane) * kPanel + i);
      store(sums + r * kPanel + i, sum * gain * (w.factors ? load(w.factors + panel * kPanel + i) : splat(1)));
    }
  }
}

inline void multiply(const PackedProduct& p, Dtype dtype, const Finisher& finisher, char* scratch) {
  switch (p.weights.encoding) {
    case kUint8: return int8::multiply<int8::Bytes>(p, finisher, scratch);
    case kUint4: return int8::multiply<int8::Nibbles>(p, finisher, scratch);
    case kLevels: return int8::multiply<int8::Levels>(p, finisher, scratch);
    case kE4m3: return coded::multiply<coded::E4m3>(p, finisher, scratch);
#if defined(__AVX512BF16__)
    case kE4m3Pairs: return coded::multiply<coded::E4m3Pairs>(p, finisher, scratch);
#endif
    default:
#if defined(__AVX512BF16__)
      if (in_pairs(p.weights, dtype)) return coded::multiply<coded::TablePairs>(p, finisher, scratch);
#endif
      return coded::multiply<coded::Table>(p, finisher, scratch);
  }
}

// `x` holds the block's prepared rows, `row_bytes` apart.
inline void run_packed_block(const Linear& op, const Packed& w, const char* x, i64 row_bytes, i64 first_row,
                             i64 rows, i64 first_panel, i64 panels, char* scratch) {
  const i64 planes = planes_for(w, op.dtype), bytes = w.group_bytes();
  const i64 itemsize = w.integers() ? 1 : in_pairs(w, op.dtype) ? 2 : 4;
  const i64 slice = std::max<i64>(1, kSliceBytes / (kPanel * itemsize * w.group));
  const bool folded = planes > 1 || w.factors || w.encoding == kE4m3;
  auto weights = [&](i64 panel, i64 g) { return w.weight + ((first_panel + panel) * w.groups + g) * bytes; };
  for (i64 g = 0; g < w.groups; g += slice) {
    const i64 count = std::min(slice, w.groups - g);
    const bool last = g + count == w.groups;
    const float* scales = (const float*)(x + w.depth()) + g;
    for (i64 p = 0; p < panels; p++) {
      float* sums = (float*)scratch + p * planes * kSumsPerPanel;
      const char* upcoming = p + 1 < panels ? weights(p + 1, g) : last ? weights(panels, 0) : weights(0, g + count);
      Finisher finisher{op, first_row, first_panel + p, sums, last && !folded};
      multiply(PackedProduct{w, x + g * w.group * itemsize, row_bytes / planes, rows * planes, scales,
                             (const int32_t*)scales + w.groups, weights(p, g), count, sums, g > 0,
                             op.rows * planes <= kTileRows ? nullptr : upcoming},
               op.dtype, finisher, scratch + kPackedSums * 4);
      if (!last || !folded) continue;
      fold(w, sums, rows, planes, first_panel + p);
      finisher.active = true;
      finisher.after(0, rows);
    }
  }
}

}  // namespace linear

inline void plan(const LinearPacked& whole, Team& team) {
  const Linear& op = whole.linear;
  const Packed& w = whole.weights;
  Operands x;
  x.make_room_for(w, op.dtype);
  const i64 row_bytes = x.row_bytes();
  auto prepare_as = with_type(op.dtype, [](auto t) { return &operands::prepare<decltype(t)>; });
  auto prepare = [=](i64 row, RowPlace to, float* floats) {
    const char* source = (const char*)op.x + row * op.x_stride * size_of(op.dtype);
    prepare_as(w, op.dtype, source, op.depth, to.data + to.index * row_bytes, row_bytes, floats);
  };
  auto block = [=](RowPlace from, auto... where) {
    linear::run_packed_block(op, w, from.data + from.index * row_bytes, row_bytes, where...);
  };
  plan_prepared_blocks(op, team, row_bytes, operands::scratch_width(w, op.depth), prepare,
                       linear::kPackedScratchBytes, block, {w.weight, op.panels * w.groups * w.group_bytes()});
}
