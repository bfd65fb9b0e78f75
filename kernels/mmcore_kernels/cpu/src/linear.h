// Linear layers on packed weights, with bias, activation, gate and residual fused in.
#pragma once

#include "functions.h"
#include "panel.h"
#include "team.h"

struct Linear {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, depth;
  const void* weight;  // [panels][chunks][kChunk]; a gated panel is 16 gate, then 16 up columns
  const float* bias;   // in the order of the panels' columns, or null
  i64 panels, gated;
  Activation activation;
  void* out;
  i64 out_stride, width;
  i64 out_is_float, add_to_out;
};

namespace linear {

// A block of x (rows by depth) and a slice of a panel stay in the L2 cache together.
constexpr i64 kBlockRows = 128;
constexpr i64 kBlockChunks = 32;
constexpr i64 kBlockPanels = 4;
constexpr i64 kCopyStride = (kBlockChunks + 1) * kPanel;  // not a power of two: rows would collide
constexpr i64 kSumsPerPanel = kBlockRows * kPanel;
constexpr i64 kScratchBytes = (kBlockPanels * kSumsPerPanel + kBlockRows * kCopyStride) * 4;

template <class Out>
void finish_panel(const Linear& op, const float* sums, i64 first_row, i64 rows, i64 panel) {
  const i64 outputs = op.gated ? kPanel / 2 : kPanel;
  const i64 count = std::min(outputs, op.width - panel * outputs);
  const float* bias = op.bias ? op.bias + panel * kPanel : nullptr;
  const i64 stride = op.out_stride;
  const bool gated = op.gated, add = op.add_to_out;
  const Activation activation = op.activation;
  Out* out = (Out*)op.out + first_row * stride + panel * outputs;
  for (i64 r = 0; r < rows; r++, sums += kPanel, out += stride) {
    auto biased = [&](i64 i) { return bias ? load(sums + i) + load(bias + i) : load(sums + i); };
    for (i64 i = 0; i < count; i += kLanes) {
      vf y = activate(activation, biased(i));
      if (gated) y *= biased(i + kPanel / 2);
      if (add) y += load(out + i, count - i);
      store(out + i, y, count - i);
    }
  }
}

template <class T>
void run_block(const Linear& op, i64 first_row, i64 rows, i64 first_panel, i64 panels, char* scratch) {
  float* sums = (float*)scratch;
  auto* copy = (Operand<T>*)(sums + kBlockPanels * kSumsPerPanel);
  const i64 all_chunks = ceil_div(op.depth, kPanel);
  auto slice = [&](i64 panel, i64 chunk) {
    return (const T*)op.weight + ((first_panel + panel) * all_chunks + chunk) * kChunk;
  };
  for (i64 chunk = 0; chunk < all_chunks; chunk += kBlockChunks) {
    const i64 count = std::min(kBlockChunks, all_chunks - chunk);
    const i64 depth = std::min(count * kPanel, op.depth - chunk * kPanel);
    const bool last = chunk + count == all_chunks;
    const T* x = (const T*)op.x + first_row * op.x_stride + chunk * kPanel;
    const T* chunks[kBlockChunks];
    Product<T> product{copy, kCopyStride, rows, chunks, count, sums, kPanel, chunk > 0, nullptr};
    if (std::is_same_v<T, Operand<T>> && depth % kPanel == 0 && rows % kRowPadding == 0) {
      product.left = (const Operand<T>*)x;
      product.left_stride = op.x_stride;
    } else {
      for (i64 r = 0; r < rows; r++) {
        convert(x + r * op.x_stride, copy + r * kCopyStride, depth, count * kPanel);
      }
    }
    for (i64 p = 0; p < panels; p++, product.out += kSumsPerPanel) {
      for (i64 c = 0; c < count; c++) chunks[c] = slice(p, chunk + c);
      if (op.rows <= kTileRows) product.streaming = true;
      else if (p + 1 < panels) product.upcoming = slice(p + 1, chunk);
      else product.upcoming = last ? slice(panels, 0) : slice(0, chunk + count);
      multiply(product);
      if (!last) continue;
      if (op.out_is_float) finish_panel<float>(op, product.out, first_row, rows, first_panel + p);
      else finish_panel<T>(op, product.out, first_row, rows, first_panel + p);
    }
  }
}

}  // namespace linear

// Covers the output with blocks: `block(first_row, rows, first_panel, panels, scratch)`.
template <class Block>
void plan_blocks(const Linear& op, Team& team, Block block) {
  using namespace linear;
  const i64 row_blocks = ceil_div(op.rows, kBlockRows);
  const i64 block_rows = round_up(ceil_div(op.rows, row_blocks), 16);
  const i64 spread = op.panels * row_blocks / (8 * team.threads);  // leave tasks to balance with
  const i64 panels = op.rows <= kTileRows ? 1 : std::clamp<i64>(spread, 1, kBlockPanels);
  const i64 column_blocks = ceil_div(op.panels, panels);
  auto run = [=](i64 task, char* scratch) {
    i64 row = task / column_blocks * block_rows, panel = task % column_blocks * panels;
    block(row, std::min(block_rows, op.rows - row), panel, std::min(panels, op.panels - panel), scratch);
  };
  team.phases.push_back({ceil_div(op.rows, block_rows) * column_blocks, kScratchBytes, run});
}

inline void plan(const Linear& op, Team& team) {
  auto block = with_type(op.dtype, [](auto t) { return &linear::run_block<decltype(t)>; });
  plan_blocks(op, team, [=](auto... where) { block(op, where...); });
}
