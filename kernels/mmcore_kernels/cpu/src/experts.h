// Mixtures of experts: choosing each row's experts, and running their gated MLPs.
//
// A row and one of its experts make a pair. Pairs are sorted by expert, so that each expert's
// weights are read once, by the products of linear.h. A row's results are summed in the order of
// its own choices, so the sum does not depend on the other rows.
#pragma once

#include "linear_packed.h"

struct Route {
  i64 rows;
  Dtype dtype;
  const void* logits;
  i64 stride, count, top_k, renormalise;
  const float* scales;  // one for each expert, or null
  int32_t* ids;         // like `shares`, [rows][top_k]
  float* shares;
};

inline void plan(const Route& op, Team& team) {
  for_each_row(team, op.rows, op.count, [op](i64 row, float* logits) {
    const i64 count = op.count, top_k = op.top_k;
    int32_t* ids = op.ids + row * top_k;
    float* shares = op.shares + row * top_k;
    load_row(op.dtype, op.logits, row * op.stride, logits, count);
    // The first `top_k` enter whatever they are, so even NaNs leave distinct experts.
    for (i64 expert = 0; expert < count; expert++) {
      const float logit = logits[expert];
      if (expert >= top_k && !(logit > shares[top_k - 1])) continue;
      i64 place = std::min(expert, top_k - 1);
      for (; place > 0 && logit > shares[place - 1]; place--) {
        shares[place] = shares[place - 1];
        ids[place] = ids[place - 1];
      }
      shares[place] = logit;
      ids[place] = expert;
    }
    const float top = shares[0];
    float total = 0;
    for (i64 k = 0; k < top_k; k++) total += shares[k] = std::exp(shares[k] - top);
    if (!op.renormalise) {
      vf sum = {};
      store(logits + count, splat(-INFINITY));
      for (i64 i = 0; i < count; i += kLanes) sum += power_of_two((load(logits + i) - top) * kLog2e);
      total = sum_lanes(sum);
    }
    for (i64 k = 0; k < top_k; k++) shares[k] = shares[k] / total * (op.scales ? op.scales[ids[k]] : 1);
  });
}

// One linear layer of every expert.
struct ExpertLayer {
  const Packed* experts;  // which may differ in format
  i64 panels, outputs;
};

struct Experts {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, width, count, top_k;
  const int32_t* ids;
  const float* shares;
  ExpertLayer gate_up, down;
  Activation activation;
  float* out;
  i64 out_stride, add_to_out;
};

namespace experts {

// Adjacent sorted pairs that have the same expert.
struct Block {
  int32_t expert, first, rows;
};

// What the phases of one call hand on, as offsets into the team's shared memory.
struct Workspace {
  i64 pairs;
  Operands operands;  // for either layer, if any expert is quantised
  i64 scratch_width = 0;

  Workspace(const Experts& op, Team& team) : pairs(op.rows * op.top_k), team_(&team) {
    i64 end = 0;
    auto take = [&end](i64 bytes) { return std::exchange(end, end + round_up(bytes, 64)); };
    for (i64 expert = 0; expert < op.count; expert++) {
      const Packed &first = op.gate_up.experts[expert], &second = op.down.experts[expert];
      operands.make_room_for(first, op.dtype);
      operands.make_room_for(second, op.dtype);
      scratch_width = std::max({scratch_width, operands::scratch_width(first, op.width),
                                operands::scratch_width(second, op.gate_up.outputs)});
    }
    indices_ = take(3 * pairs * sizeof(int32_t));
    blocks_ = take((std::min(pairs, op.count) + pairs / linear::kBlockRows) * sizeof(Block));
    hidden_ = take(pairs * op.gate_up.outputs * size_of(op.dtype));
    results_ = take(pairs * op.down.outputs * sizeof(float));
    prepared_ = take(operands.size(pairs));
    team.shared.reserve(end);
  }

  int32_t* places() const { return (int32_t*)at(indices_); }  // each pair's place, once sorted
  int32_t* rows() const { return places() + pairs; }          // each place's row
  int32_t* experts() const { return rows() + pairs; }         // each place's expert
  Block* blocks() const { return (Block*)at(blocks_); }
  void* hidden() const { return at(hidden_); }
  float* results() const { return (float*)at(results_); }
  char* prepared() const { return at(prepared_); }

 private:
  char* at(i64 offset) const { return team_->shared.data() + offset; }
  Team* team_;
  i64 indices_, blocks_, hidden_, results_, prepared_;
};

// A counting sort. Returns the number of blocks.
inline i64 sort_pairs(const Experts& op, const Workspace& work, int32_t* next_place) {
  std::fill(next_place, next_place + op.count, 0);
  for (i64 pair = 0; pair < work.pairs; pair++) next_place[op.ids[pair]]++;
  Block* block = work.blocks();
  for (int32_t expert = 0, first = 0; expert < op.count; expert++) {
    const int32_t rows = std::exchange(next_place[expert], first), end = first + rows;
    if (!rows) continue;
    const int32_t size = linear::rows_in_block(rows);
    for (; first < end; first += size) *block++ = {expert, first, std::min(size, end - first)};
    first = end;
  }
  for (i64 pair = 0; pair < work.pairs; pair++) {
    const int32_t place = work.places()[pair] = next_place[op.ids[pair]]++;
    work.rows()[place] = pair / op.top_k;
    work.experts()[place] = op.ids[pair];
  }
  return block - work.blocks();
}

// The gate and up projections of x if `first`, or else the down projection of their result.
template <class T>
void plan_layer(const Experts& op, bool first, const Workspace& work,
                std::shared_ptr<const i64> block_count, Team& team) {
  const ExpertLayer layer = first ? op.gate_up : op.down;
  const i64 depth = first ? op.width : op.gate_up.outputs;
  auto product = [=](i64 expert, i64 rows) {
    return Linear{rows, op.dtype, first ? op.x : work.hidden(), first ? op.x_stride : depth, depth,
                  layer.experts[expert].weight, nullptr, layer.panels, first, first ? op.activation : kIdentity,
                  first ? work.hidden() : work.results(), layer.outputs, layer.outputs, !first, false};
  };
  const i64 row_bytes = work.operands.row_bytes();
  if (row_bytes) {  // each expert has gains or an order of its own, so a row is prepared for each
    for_each_row(team, work.pairs, work.scratch_width, [=](i64 place, float* floats) {
      const Packed& weights = layer.experts[work.experts()[place]];
      if (weights.encoding == kDense) return;
      const Linear own = product(work.experts()[place], 1);
      const T* x = (const T*)own.x + (first ? work.rows()[place] : place) * own.x_stride;
      operands::prepare<T>(weights, op.dtype, x, depth, work.prepared() + place * row_bytes, row_bytes, floats);
    });
  }
  // Small tasks, if otherwise there would be too few to balance with.
  const i64 spread = layer.panels * std::min(work.pairs, op.count) / (8 * team.threads);
  const i64 panels = std::clamp<i64>(spread, 1, linear::kBlockPanels), columns = ceil_div(layer.panels, panels);
  auto run = [=](i64 task, char* scratch) {
    const Block block = work.blocks()[task / columns];
    const Linear own = product(block.expert, block.rows);
    const i64 start = task % columns * panels, stop = std::min(start + panels, layer.panels);
    const i64 step = block.rows <= kTileRows ? 1 : stop - start;  // few rows stream panel by panel
    for (i64 panel = start; panel < stop; panel += step) {
      if (const Packed& weights = layer.experts[block.expert]; weights.encoding != kDense) {
        const char* x = work.prepared() + block.first * row_bytes;
        linear::run_packed_block(own, weights, x, row_bytes, block.first, block.rows, panel, step, scratch);
      } else {
        linear::run_block<T>(own, first ? work.rows() : nullptr, block.first, block.rows, panel, step, scratch);
      }
    }
  };
  team.phases.push_back({columns, linear::kPackedScratchBytes, run, block_count});
}

inline void sum_results(const Experts& op, const Workspace& work, i64 row) {
  const i64 width = op.down.outputs, top_k = op.top_k;
  const int32_t* places = work.places() + row * top_k;
  const float *shares = op.shares + row * top_k, *results = work.results();
  float* out = op.out + row * op.out_stride;
  for (i64 i = 0; i < width; i += kLanes) {
    vf sum = {};
    for (i64 k = 0; k < top_k; k++) {
      sum = mul_add(splat(shares[k]), load(results + places[k] * width + i, width - i), sum);
    }
    store(out + i, op.add_to_out ? sum + load(out + i, width - i) : sum, width - i);
  }
}

}  // namespace experts

inline void plan(const Experts& op, Team& team) {
  using namespace experts;
  const Workspace work(op, team);
  const auto block_count = std::make_shared<i64>();
  auto sort = [=](i64, char* scratch) { *block_count = sort_pairs(op, work, (int32_t*)scratch); };
  team.phases.push_back({1, op.count * (i64)sizeof(int32_t), sort});
  with_type(op.dtype, [&](auto t) {
    for (bool first : {true, false}) plan_layer<decltype(t)>(op, first, work, block_count, team);
  });
  for_each_row(team, op.rows, op.down.outputs, [=](i64 row, float*) { sum_results(op, work, row); });
}
