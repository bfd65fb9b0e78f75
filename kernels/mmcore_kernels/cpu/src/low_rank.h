// LoRA's two thin products, with an adapter for each row.
//
// A task takes the rows of one adapter in a block, so that they share one reading of its weights.
// A row's sums are taken in a fixed order, so they do not depend on the other rows.
#pragma once

#include "team.h"

struct LowRank {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, inputs, outputs, slot_count, most_ranks;
  const void *down, *up;  // [slots][most_ranks][inputs], and the same with outputs
  const float* scales;
  const int32_t *ranks, *slots;
  float* total;
  i64 total_stride;
};

namespace low_rank {

constexpr i64 kBlockRows = 32, kBlockColumns = 1024;
constexpr int kRowsInTile = kLanes == 16 ? 4 : 2, kRanksInTile = 4, kVectors = 4;

// The inner values of some rows, from rank `first` on.
template <class T, int kRows>
void project_down(const LowRank& op, i64 slot, const i64* rows, i64 first, float* inner) {
  const T *x[kRows], *down[kRanksInTile];
  const i64 count = std::min<i64>(kRanksInTile, op.ranks[slot] - first), inputs = op.inputs;
  UNROLL for (int r = 0; r < kRows; r++) x[r] = (const T*)op.x + rows[r] * op.x_stride;
  UNROLL for (i64 j = 0; j < kRanksInTile; j++) {
    down[j] = (const T*)op.down + (slot * op.most_ranks + first + std::min(j, count - 1)) * inputs;
  }
  vf sums[kRows][kRanksInTile] = {};
  auto add = [&](i64 k, i64 width) __attribute__((always_inline)) {
    vf own[kRows];
    UNROLL for (int r = 0; r < kRows; r++) own[r] = load(x[r] + k, width);
    UNROLL for (int j = 0; j < kRanksInTile; j++) {
      __builtin_prefetch(down[j] + k + 512);
      const vf weights = load(down[j] + k, width);
      UNROLL for (int r = 0; r < kRows; r++) sums[r][j] = mul_add(own[r], weights, sums[r][j]);
    }
  };
  for (i64 k = 0; k + kLanes <= inputs; k += kLanes) add(k, kLanes);
  if (inputs % kLanes) add(inputs - inputs % kLanes, inputs % kLanes);
  UNROLL for (int r = 0; r < kRows; r++) {
    UNROLL for (int j = 0; j < kRanksInTile; j++) {
      if (j < count) inner[rows[r] * op.most_ranks + first + j] = sum_lanes(sums[r][j]) * op.scales[slot];
    }
  }
}

// Adds the outputs of some rows, from column `first` on.
template <class T, int kRows>
void project_up(const LowRank& op, i64 slot, const i64* rows, i64 first, const float* inner) {
  const i64 outputs = op.outputs, end = std::min(outputs, first + kBlockColumns), rank = op.ranks[slot];
  auto add = [&](i64 column, auto size, i64 width) __attribute__((always_inline)) {
    constexpr int vectors = decltype(size)::value;
    const T* up = (const T*)op.up + slot * op.most_ranks * outputs + column;
    vf sums[kRows][vectors] = {};
    for (i64 j = 0; j < rank; j++, up += outputs) {
      UNROLL for (int v = 0; v < vectors; v++) {
        __builtin_prefetch(up + v * kLanes + 128);
        const vf weights = load(up + v * kLanes, width);
        UNROLL for (int r = 0; r < kRows; r++) {
          sums[r][v] = mul_add(splat(inner[rows[r] * op.most_ranks + j]), weights, sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < vectors; v++) {
        float* out = op.total + rows[r] * op.total_stride + column + v * kLanes;
        store(out, load(out, width) + sums[r][v], width);
      }
    }
  };
  i64 column = first;
  for (; column + kVectors * kLanes <= end; column += kVectors * kLanes) {
    add(column, std::integral_constant<int, kVectors>(), kLanes);
  }
  for (; column < end; column += kLanes) add(column, std::integral_constant<int, 1>(), end - column);
}

template <int kRows = kRowsInTile, class Tile>
void for_each_tile(const i64* rows, i64 count, Tile tile) {
  for (; count >= kRows; count -= kRows, rows += kRows) tile(std::integral_constant<int, kRows>(), rows);
  if constexpr (kRows > 1) for_each_tile<kRows / 2>(rows, count, tile);
}

// Runs `tile(size, rows, slot, part)` over `parts` of every adapter's rows.
template <class Tile>
void plan_phase(const LowRank& op, Team& team, i64 parts, Tile tile) {
  auto run = [=](i64 task, char*) {
    const i64 part = task % parts, slot = task / parts % op.slot_count;
    const i64 first = task / parts / op.slot_count * kBlockRows;
    if (op.ranks[slot] <= 0) return;
    i64 rows[kBlockRows], count = 0;
    for (i64 row = first; row < std::min(op.rows, first + kBlockRows); row++) {
      if (op.slots[row] == slot) rows[count++] = row;
    }
    for_each_tile(rows, count, [&](auto size, const i64* own) { tile(size, own, slot, part); });
  };
  team.phases.push_back({ceil_div(op.rows, kBlockRows) * op.slot_count * parts, 0, run});
}

}  // namespace low_rank

inline void plan(const LowRank& op, Team& team) {
  using namespace low_rank;
  team.shared.reserve(op.rows * op.most_ranks * sizeof(float));
  with_type(op.dtype, [&](auto t) {
    using T = decltype(t);
    plan_phase(op, team, ceil_div(op.most_ranks, kRanksInTile), [op, &team](auto size, const i64* rows, i64 slot, i64 part) {
      const i64 first = part * kRanksInTile;
      if (first < op.ranks[slot]) project_down<T, decltype(size)::value>(op, slot, rows, first, (float*)team.shared.data());
    });
    plan_phase(op, team, ceil_div(op.outputs, kBlockColumns), [op, &team](auto size, const i64* rows, i64 slot, i64 part) {
      project_up<T, decltype(size)::value>(op, slot, rows, part * kBlockColumns, (const float*)team.shared.data());
    });
  });
}
