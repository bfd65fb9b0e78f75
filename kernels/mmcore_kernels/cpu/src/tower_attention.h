// Two-way attention over keys that are in no cache, for bfloat16 dot-product instructions.
//
// Queries lie along the lanes, so the softmax has no step across lanes, and a tile of scores becomes
// weights while it is still in registers. Weights are relative to a score that the query has met,
// not to its top score: bfloat16 has the range for that, and a segment that outgrows it is redone.
#pragma once

#include "tower_attention_int8.h"

#if defined(__AVX512BF16__)
namespace tower {

constexpr i64 kTaskQueries = 1024;
constexpr i64 kShortestInInt8 = 128;  // with fewer keys, rounding them costs more than it saves
constexpr float kLargestSum = 0x1p40f;

using Tile = vf[kTile][2];

// `left` is [steps][kTile] pairs and `right` [steps][kQueries] pairs.
INLINE void add_products(Tile& sums, const uint32_t* left, const uint32_t* right, i64 steps) {
  _Pragma("GCC unroll 4")
  for (i64 k = 0; k < steps; k++, left += kTile, right += kQueries) {
    const auto low = load_bits<__m512bh>(right), high = load_bits<__m512bh>(right + kLanes);
    UNROLL for (int r = 0; r < kTile; r++) {
      const auto pair = (__m512bh)_mm512_set1_epi32(left[r]);
      sums[r][0] = _mm512_dpbf16_ps(sums[r][0], low, pair);
      sums[r][1] = _mm512_dpbf16_ps(sums[r][1], high, pair);
    }
  }
}

// One head of one sequence.
class Head {
 public:
  static i64 scratch_bytes(const TowerAttention& op) {
    return 4 * (round_up(op.longest, kSegment) * op.head_dim + (2 * op.head_dim + kSegment) * kQueries);
  }

  Head(const TowerAttention& op, i64 first, i64 length, i64 head, char* scratch)
      : op_(op), first_(first), length_(length), column_(head * op.head_dim), pairs_(op.head_dim / 2),
        scale_(splat((float)op.scale * kLog2e)) {
    const i64 padded = round_up(length, kSegment);
    totals_ = (float*)scratch;
    queries_ = (uint32_t*)totals_ + op.head_dim * kQueries;
    weights_ = queries_ + pairs_ * kQueries;
    keys_ = weights_ + kSegment / 2 * kQueries;
    values_ = keys_ + padded * pairs_;
    for (i64 key = 0; key < length; key += kLanes) pack(key);
  }

  void attend(i64 query, i64 count) {
    load_queries(query, count);
    memset(totals_, 0, op_.head_dim * kQueries * sizeof(float));
    vf sums[2] = {}, added[2], shifts[2];
    top_scores(0, std::min(kTile, length_), shifts);
    for (i64 key = 0; key < length_; key += kSegment) {
      const i64 keys = std::min(kSegment, length_ - key);
      weigh(key, keys, shifts, added);
      if (max_lane(max_of(added[0], added[1])) > kLargestSum) {
        raise_shifts(key, keys, added, shifts, sums);
        weigh(key, keys, shifts, added);
      }
      for (int v = 0; v < 2; v++) sums[v] += added[v];
      add_values(key, keys);
    }
    const vf inverses[2] = {1.0f / sums[0], 1.0f / sums[1]};
    const i64 stride = op_.heads * op_.head_dim;
    write_rows(op_.out + (first_ + query) * stride + column_, stride, count, op_.head_dim, [&](i64 channel, i64 row) {
      return load(totals_ + channel * kQueries + row) * inverses[row / kLanes];
    });
  }

 private:
  // Keys become [tiles][pairs][kTile], and values [segments][channel tiles][key pairs][kTile].
  void pack(i64 key) {
    const i64 rows = length_ - key, dim = op_.head_dim;
    const bf16* keys = op_.keys + (first_ + key) * op_.key_stride + column_;
    const bf16* values = op_.values + (first_ + key) * op_.value_stride + column_;
    for (i64 pair = 0; pair < pairs_; pair += kLanes) {
      vu columns[kLanes];
      load_transposed(columns, keys + 2 * pair, op_.key_stride, rows, pairs_ - pair);
      for (i64 c = 0; c < std::min<i64>(kLanes, pairs_ - pair); c++) {
        uint32_t* to = keys_ + key * pairs_ + (pair + c) * kTile;
        memcpy(to, &columns[c], kTile * 4);
        memcpy(to + kTile * pairs_, (uint32_t*)&columns[c] + kTile, kTile * 4);
      }
    }
    uint32_t* to = values_ + key / kSegment * kSegment * pairs_ + key % kSegment / 2 * kTile;
    for (i64 r = 0; r < kLanes; r += 2, to += kTile) {
      auto channels = [&](i64 row, i64 i) {
        return _mm256_cvtepu16_epi32(_mm_maskz_loadu_epi16(-(row < rows), values + row * op_.value_stride + i));
      };
      for (i64 i = 0; i < dim; i += kTile) {
        store_bits(to + i * kSegment / 2, channels(r, i) | _mm256_slli_epi32(channels(r + 1, i), 16));
      }
    }
  }

  void load_queries(i64 query, i64 count) {
    for (i64 row = 0; row < kQueries; row += kLanes) {
      const bf16* from = op_.queries + (first_ + query + row) * op_.query_stride + column_;
      for (i64 pair = 0; pair < pairs_; pair += kLanes) {
        vu columns[kLanes];
        load_transposed(columns, from + 2 * pair, op_.query_stride, count - row, pairs_ - pair);
        for (i64 c = 0; c < std::min<i64>(kLanes, pairs_ - pair); c++) {
          store_bits(queries_ + (pair + c) * kQueries + row, columns[c]);
        }
      }
    }
  }

  // Scores less `shifts`. Those of keys past the end are minus infinity.
  INLINE void score(Tile& scores, i64 key, const vf* shifts) const {
    UNROLL for (auto& row : scores) UNROLL for (int v = 0; v < 2; v++) row[v] = -shifts[v];
    add_products(scores, keys_ + key * pairs_, queries_, pairs_);
    if (__builtin_expect(key + kTile <= length_, 1)) return;
    UNROLL for (int r = 1; r < kTile; r++) {
      if (key + r >= length_) scores[r][0] = scores[r][1] = splat(-INFINITY);
    }
  }

  void top_scores(i64 first, i64 count, vf* tops) const {
    const vf zeros[2] = {};
    tops[0] = tops[1] = splat(-INFINITY);
    for (i64 key = first; key < first + count; key += kTile) {
      Tile scores;
      score(scores, key, zeros);
      UNROLL for (auto& row : scores) UNROLL for (int v = 0; v < 2; v++) tops[v] = max_of(tops[v], row[v]);
    }
  }

  void weigh(i64 first, i64 count, const vf* shifts, vf* sums) {
    const vf scale = scale_;
    const auto ones = (__m512bh)_mm512_set1_epi16(0x3f80);
    vf own[2] = {};
    uint32_t* weights = weights_;
    for (i64 key = first; key < first + count; key += kTile) {
      Tile scores;
      score(scores, key, shifts);
      UNROLL for (int r = 0; r < kTile; r += 2) {
        UNROLL for (int v = 0; v < 2; v++, weights += kLanes) {
          const auto two = paired(weight_of(scores[r][v] * scale), weight_of(scores[r + 1][v] * scale));
          own[v] = _mm512_dpbf16_ps(own[v], two, ones);  // as rounded, so that a lone key weighs 1
          store_bits(weights, two);
        }
      }
    }
    sums[0] = own[0];
    sums[1] = own[1];
  }

  // Only the queries that need it, so that none depends on its neighbours.
  void raise_shifts(i64 first, i64 count, const vf* added, vf* shifts, vf* sums) {
    vf tops[2];
    top_scores(first, count, tops);
    for (int v = 0; v < 2; v++) {
      const vf raised = added[v] > kLargestSum ? tops[v] : shifts[v];
      const vf kept = power_of_two((shifts[v] - raised) * scale_);
      shifts[v] = raised;
      sums[v] *= kept;
      for (i64 i = v * kLanes; i < op_.head_dim * kQueries; i += kQueries) {
        store(totals_ + i, load(totals_ + i) * kept);
      }
    }
  }

  void add_values(i64 first, i64 count) {
    for (i64 channel = 0; channel < 2 * pairs_; channel += kTile) {
      Tile sums;
      float* totals = totals_ + channel * kQueries;
      UNROLL for (int i = 0; i < 2 * kTile; i++) sums[i / 2][i % 2] = load(totals + i * kLanes);
      add_products(sums, values_ + first * pairs_ + channel * kSegment / 2, weights_, round_up(count, kTile) / 2);
      UNROLL for (int i = 0; i < 2 * kTile; i++) store(totals + i * kLanes, sums[i / 2][i % 2]);
    }
  }

  const TowerAttention& op_;
  const i64 first_, length_, column_, pairs_;
  const vf scale_;
  float* totals_;  // [head_dim][kQueries]
  uint32_t *queries_, *weights_, *keys_, *values_;
};

}  // namespace tower

// Each task packs its head's keys for itself, so tasks are as large as the threads allow.
inline void plan(const TowerAttention& op, Team& team) {
  using namespace tower;
  const i64 wanted = ceil_div(6 * team.threads, op.sequences * op.heads);
  const i64 size = round_up(ceil_div(op.longest, std::max(wanted, op.longest / kTaskQueries)), kQueries);
  const i64 parts = ceil_div(op.longest, size);
  auto run = [=](i64 task, char* scratch) {
    const i64 sequence = task / parts / op.heads, first = sequence ? op.ends[sequence - 1] : 0;
    const i64 length = op.ends[sequence] - first, start = task % parts * size;
    if (start >= length) return;
    auto attend = [&](auto&& head) {
      for (i64 query = start; query < std::min(length, start + size); query += kQueries) {
        head.attend(query, std::min(kQueries, length - query));
      }
    };
    const i64 head = task / parts % op.heads;
    if (op.in_8_bits && length >= kShortestInInt8) attend(Int8Head(op, first, length, head, scratch));
    else attend(Head(op, first, length, head, scratch));
  };
  const i64 scratch_bytes = std::max(Head::scratch_bytes(op), Int8Head::scratch_bytes(op));
  team.phases.push_back({op.sequences * op.heads * parts, scratch_bytes, run});
}
#else
inline void plan(const TowerAttention&, Team&) {}  // kernels.py asks only a build that has it
#endif
