// Linear layers on packed weights, with bias, activation, gate and residual fused in.
#pragma once

#include "rowwise.h"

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
constexpr i64 kMostOwnBytes = 1 << 20;  // of prepared rows, for each thread
constexpr i64 kScratchBytes = (kBlockPanels * kSumsPerPanel + kBlockRows * kCopyStride) * 4;

template <class Out, Activation kActivation>
void finish_panel(const Linear& op, const float* sums, i64 first_row, i64 rows, i64 panel) {
  const i64 outputs = op.gated ? kPanel / 2 : kPanel;
  const i64 count = std::min(outputs, op.width - panel * outputs), stride = op.out_stride;
  const bool gated = op.gated, add = op.add_to_out;
  Out* out = (Out*)op.out + first_row * stride + panel * outputs;
  vf bias[kPanel / kLanes] = {};
  if (op.bias) memcpy(bias, op.bias + panel * kPanel, sizeof bias);
  auto finish_rows = [&](auto width) __attribute__((always_inline)) {
    for (i64 r = 0; r < rows; r++, sums += kPanel, out += stride) {
      UNROLL for (i64 i = 0; i < kPanel; i += kLanes) {
        if (i >= width) break;
        vf y = activate(kActivation, load(sums + i) + bias[i / kLanes]);
        if (gated) y *= load(sums + i + kPanel / 2) + bias[(i + kPanel / 2) % kPanel / kLanes];
        if (add) y += load(out + i, width - i);
        store(out + i, y, width - i);
      }
    }
  };
  if (count == kPanel) finish_rows(std::integral_constant<i64, kPanel>());
  else if (count == kPanel / 2) finish_rows(std::integral_constant<i64, kPanel / 2>());
  else finish_rows(count);
}

template <class Out, class... Arguments>
void finish_panel(const Linear& op, Arguments... arguments) {
  switch (op.activation) {
    case kSilu: return finish_panel<Out, kSilu>(op, arguments...);
    case kGelu: return finish_panel<Out, kGelu>(op, arguments...);
    case kGeluTanh: return finish_panel<Out, kGeluTanh>(op, arguments...);
    case kQuickGelu: return finish_panel<Out, kQuickGelu>(op, arguments...);
    case kSigmoid: return finish_panel<Out, kSigmoid>(op, arguments...);
    default: return finish_panel<Out, kIdentity>(op, arguments...);
  }
}

// A few rows of a panel's outputs. Rows lie far apart, where the processor would not fetch ahead.
INLINE void fetch_outputs(const Linear& op, i64 first_row, i64 rows, i64 panel) {
  const i64 size = op.out_is_float ? 4 : size_of(op.dtype), bytes = (op.gated ? kPanel / 2 : kPanel) * size;
  const char* out = (const char*)op.out + first_row * op.out_stride * size + panel * bytes;
  for (i64 r = 0; r < rows; r++, out += op.out_stride * size) {
    for (i64 i = 0; i < bytes; i += 64) fetch_to_write(out + i);
  }
}

// Given to a product, so that each tile of rows is finished while its sums are in the L1 cache.
struct Finisher {
  const Linear& op;
  i64 first_row, panel;
  const float* sums;
  bool active;  // false until the last slice of the depth

  void before(i64 row, i64 rows) const {
    if (active) fetch_outputs(op, first_row + row, rows, panel);
  }

  void after(i64 row, i64 rows) const {
    if (!active) return;
    with_type(op.out_is_float ? kFloat32 : op.dtype, [&](auto t) {
      finish_panel<decltype(t)>(op, sums + row * kPanel, first_row + row, rows, panel);
    });
  }
};

// Equal blocks, in whole tiles.
INLINE i64 rows_in_block(i64 rows) { return round_up(ceil_div(rows, ceil_div(rows, kBlockRows)), 16); }

// With `sources`, row r of the output comes from row sources[r] of x.
template <class T>
void run_block(const Linear& op, const int32_t* sources, i64 first_row, i64 rows, i64 first_panel,
               i64 panels, char* scratch) {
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
    const T* x = (const T*)op.x + chunk * kPanel;
    const T* chunks[kBlockChunks];
    Product<T> product{copy, kCopyStride, rows, chunks, count, sums, kPanel, chunk > 0, nullptr};
    if (std::is_same_v<T, Operand<T>> && depth % kPanel == 0 && rows % kRowPadding == 0 && !sources) {
      product.left = (const Operand<T>*)x + first_row * op.x_stride;
      product.left_stride = op.x_stride;
    } else {
      for (i64 r = 0; r < rows; r++) {
        const i64 source = sources ? sources[first_row + r] : first_row + r;
        convert(x + source * op.x_stride, copy + r * kCopyStride, depth, count * kPanel);
      }
    }
    for (i64 p = 0; p < panels; p++, product.out += kSumsPerPanel) {
      for (i64 c = 0; c < count; c++) chunks[c] = slice(p, chunk + c);
      if (op.rows <= kTileRows) product.streaming = true;
      else if (p + 1 < panels) product.upcoming = slice(p + 1, chunk);
      else product.upcoming = last ? slice(panels, 0) : slice(0, chunk + count);
      multiply(product, Finisher{op, first_row, first_panel + p, product.out, last});
    }
  }
}

}  // namespace linear

// Covers the output with blocks: `block(first_row, rows, first_panel, panels, scratch)`.
template <class Block>
void plan_blocks(const Linear& op, Team& team, i64 scratch_bytes, Block block, Span weights) {
  using namespace linear;
  const i64 row_blocks = ceil_div(op.rows, kBlockRows);
  const i64 block_rows = rows_in_block(op.rows);
  const i64 spread = op.panels * row_blocks / (8 * team.threads);  // leave tasks to balance with
  const i64 panels = op.rows <= kTileRows ? 1 : std::clamp<i64>(spread, 1, kBlockPanels);
  const i64 column_blocks = ceil_div(op.panels, panels);
  auto run = [=](i64 task, char* scratch) {
    i64 row = task / column_blocks * block_rows, panel = task % column_blocks * panels;
    block(row, std::min(block_rows, op.rows - row), panel, std::min(panels, op.panels - panel), scratch);
  };
  team.phases.push_back({ceil_div(op.rows, block_rows) * column_blocks, scratch_bytes, run});
  if (row_blocks == 1) team.phases.back().reads = weights;
}

// A row among those that have been prepared for a product.
struct RowPlace {
  char* data;
  i64 rows, index;
};

// `plan_blocks` for a product whose input is prepared first, by `prepare(row, to, floats)` with
// scratch for `width` floats. `block` is also given the place of its first row.
template <class Prepare, class Block>
void plan_prepared_blocks(const Linear& op, Team& team, i64 row_bytes, i64 width, Prepare prepare,
                          i64 scratch_bytes, Block block, Span weights) {
  using namespace linear;
  auto size = [=](i64 rows) { return round_up((rows + kRowPadding - 1) * row_bytes, 64); };
  const i64 own_bytes = size(std::min(op.rows, kBlockRows));
  // A thread that has many panels prepares its rows sooner than it would get them from another's cache.
  if (op.panels * ceil_div(op.rows, kBlockRows) >= 8 * team.threads && own_bytes <= kMostOwnBytes) {
    struct alignas(64) Held { i64 first_row = -1; };
    auto held = std::make_shared<std::vector<Held>>(team.threads);
    auto run = [=](i64 row, i64 rows, i64 panel, i64 panels, char* scratch) {
      char* own = scratch + scratch_bytes;
      if (i64& first_row = (*held)[omp_get_thread_num()].first_row; first_row != row) {
        for (i64 r = 0; r < rows; r++) prepare(row + r, RowPlace{own, rows, r}, (float*)(own + own_bytes));
        first_row = row;
      }
      block(RowPlace{own, rows, 0}, row, rows, panel, panels, scratch);
    };
    return plan_blocks(op, team, scratch_bytes + own_bytes + (width + kLanes) * 4, run, weights);
  }
  team.shared.reserve(size(op.rows));
  // The shared memory is in its place only once the team runs.
  auto place = [&team, rows = op.rows](i64 row) { return RowPlace{team.shared.data(), rows, row}; };
  for_each_row(team, op.rows, width, [=](i64 row, float* floats) { prepare(row, place(row), floats); });
  plan_blocks(op, team, scratch_bytes, [=](i64 row, auto... rest) { block(place(row), row, rest...); }, weights);
}

inline void plan(const Linear& op, Team& team) {
  auto block = with_type(op.dtype, [](auto t) { return &linear::run_block<decltype(t)>; });
  const Span weights{op.weight, op.panels * ceil_div(op.depth, kPanel) * kChunk * size_of(op.dtype)};
  plan_blocks(op, team, linear::kScratchBytes, [=](auto... where) { block(op, nullptr, where...); }, weights);
}
