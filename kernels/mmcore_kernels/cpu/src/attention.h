// Attention over the paged cache, for prefill, decode and vision towers alike.
//
// Keys are taken in segments at fixed positions. Each gives a partial softmax, and the partials are
// folded in order. Prefill folds as it goes; a small decode batch computes its partials in parallel
// first. The arithmetic is the same, so a result does not depend on chunking or on the batch.
#pragma once

#include "functions.h"
#include "kv_cache.h"

struct Attention {
  i64 rows;
  Dtype dtype;
  const void* queries;
  i64 query_stride, heads, kv_heads, head_dim;
  void* cache;
  const int32_t* page_table;
  i64 table_stride;
  const int32_t *sequences, *key_starts, *key_stops;  // one of each per row
  i64 window, longest_run;
  double scale;
  void* out;
};

namespace attention {

constexpr i64 kSegmentPages = 8;
constexpr i64 kSegment = kSegmentPages * kPanel;
constexpr i64 kScoreStride = kSegment + kPanel;
constexpr i64 kBlockRows = 32;

struct Keys {
  i64 start, stop;
  bool empty() const { return start >= stop; }
  i64 first_segment() const { return start / kSegment; }
  i64 segment_count() const { return empty() ? 0 : ceil_div(stop, kSegment) - first_segment(); }
  Keys within(i64 segment) const {
    return {std::max(start, segment * kSegment), std::min(stop, (segment + 1) * kSegment)};
  }
};

inline Keys keys_of(const Attention& op, i64 token) {
  const i64 start = op.key_starts[token], stop = op.key_stops[token];
  return {op.window ? std::max(start, stop - op.window) : start, stop};
}

// What any of the tokens sees.
inline Keys keys_of(const Attention& op, i64 first, i64 tokens) {
  Keys all = {0, 0};
  for (i64 t = first; t < first + tokens; t++) {
    const Keys keys = keys_of(op, t);
    if (keys.empty()) continue;
    all = all.empty() ? keys : Keys{std::min(all.start, keys.start), std::max(all.stop, keys.stop)};
  }
  return all;
}

// A partial is a row of floats: the weighted values, then the top score and the sum of weights.
inline i64 partial_size(const Attention& op) { return round_up(op.head_dim, kPanel) + 16; }

// One KV head's queries for a run of tokens from one sequence.
template <class T>
class Block {
 public:
  static i64 scratch_bytes(const Attention& op) {
    return (capacity(op) * (3 * partial_size(op) + 2 * kScoreStride) + partial_size(op) * kPanel) * 4;
  }

  Block(const Attention& op, i64 first, i64 tokens, i64 head, char* scratch)
      : op_(op), first_(first), tokens_(tokens), head_(head), group_(op.heads / op.kv_heads),
        dim_(round_up(op.head_dim, kPanel)), size_(partial_size(op)) {
    const i64 rows = capacity(op);
    total_ = (float*)scratch;
    partials = total_ + rows * size_;
    scores_ = partials + rows * size_;
    weights_ = (Operand<T>*)(scores_ + rows * kScoreStride);
    queries_ = (Operand<T>*)(scores_ + 2 * rows * kScoreStride);
    last_values_ = (T*)((float*)queries_ + rows * size_);
    all = keys_of(op, first, tokens);
    for (i64 r = 0; r < tokens * group_; r++) {
      total_[r * size_ + dim_] = -INFINITY;
      total_[r * size_ + dim_ + 1] = 0;
      memset(total_ + r * size_, 0, dim_ * sizeof(float));
    }
  }

  Keys all;
  float* partials;

  void run() {
    load_queries();
    for (i64 s = 0; s < all.segment_count(); s++) {
      attend(all.first_segment() + s);
      fold(partials);
    }
    write();
  }

  void load_queries() {
    for (i64 t = 0, r = 0; t < tokens_; t++) {
      const T* from = (const T*)op_.queries + (first_ + t) * op_.query_stride;
      for (i64 g = 0; g < group_; g++, r++) {
        convert(from + (head_ * group_ + g) * op_.head_dim, queries_ + r * dim_, op_.head_dim, dim_);
      }
    }
  }

  // Fills `partials`.
  void attend(i64 segment) {
    const Keys keys = all.within(segment);
    const i64 first_page = keys.start / kPanel, count = ceil_div(keys.stop, kPanel) - first_page;
    const int32_t* table = op_.page_table + op_.sequences[first_] * op_.table_stride + first_page;
    const Pages<T> pages{(T*)op_.cache, op_.kv_heads, dim_};
    const i64 rows = tokens_ * group_, dim_chunks = dim_ / kPanel;
    const T *chunks[16], *values[kSegmentPages];

    for (i64 p = 0; p < count; p++) {
      values[p] = pages.values(table[p], head_);
      for (i64 c = 0; c < dim_chunks; c++) chunks[c] = pages.keys(table[p], head_) + c * kChunk;
      const void* upcoming = nullptr;
      if (tokens_ == 1 || op_.longest_run == 1) {  // decode reads from far memory
        upcoming = p + 1 < count ? pages.keys(table[p + 1], head_) : nullptr;
        for (i64 i = 0; i < dim_ * kPanel; i += 64 / sizeof(T)) __builtin_prefetch(values[p] + i, 0, 2);
      }
      multiply<T>({queries_, dim_, rows, chunks, dim_chunks, scores_ + p * kPanel, kScoreStride, false, upcoming});
    }
    // In two passes, so that no row's weights wait for its top score to be found.
    for (i64 t = 0, r = 0; t < tokens_; t++) {
      const Keys seen = keys_of(op_, first_ + t).within(segment);
      const Keys columns{seen.start - first_page * kPanel, seen.stop - first_page * kPanel};
      for (i64 g = 0; g < group_; g++, r++) find_top(r, columns, count * kPanel);
    }
    for (i64 r = 0; r < rows; r++) weigh(r, count * kPanel);
    if (keys.stop % kPanel) values[count - 1] = without_stale(values[count - 1], keys.stop % kPanel);
    for (i64 c = 0; c < dim_chunks; c++) {
      for (i64 p = 0; p < count; p++) chunks[p] = values[p] + c * kChunk;
      multiply<T>({weights_, kScoreStride, rows, chunks, count, partials + c * kPanel, size_, false, nullptr});
    }
  }

  void fold(const float* partial) {
    float* total = total_;
    const i64 dim = dim_, size = size_;
    for (i64 r = 0; r < tokens_ * group_; r++, total += size, partial += size) {
      if (partial[dim + 1] == 0) continue;
      const float top = std::max(total[dim], partial[dim]);
      const vf gap = splat(partial[dim] - total[dim]), lesser = power_of_two(min_of(gap, -gap));
      const vf kept = gap > 0 ? lesser : splat(1), added = gap > 0 ? splat(1) : lesser;
      for (i64 i = 0; i < dim; i += kLanes) {
        store(total + i, mul_add(load(total + i), kept, load(partial + i) * added));
      }
      total[dim] = top;
      total[dim + 1] = total[dim + 1] * kept[0] + partial[dim + 1] * added[0];
    }
  }

  // A query that saw no key gets zeros.
  void write() const {
    const float* total = total_;
    const i64 dim = op_.head_dim;
    for (i64 t = 0; t < tokens_; t++) {
      T* out = (T*)op_.out + ((first_ + t) * op_.heads + head_ * group_) * dim;
      for (i64 g = 0; g < group_; g++, total += size_, out += dim) {
        const float scale = total[dim_ + 1] == 0 ? 0 : 1 / total[dim_ + 1];
        for (i64 i = 0; i < dim; i += kLanes) store(out + i, load(total + i) * scale, dim - i);
      }
    }
  }

 private:
  static i64 capacity(const Attention& op) {
    return round_up(std::max(kBlockRows, op.heads / op.kv_heads), 16);
  }

  // Hides the scores that the row does not see, and leaves its top score, in base 2.
  INLINE void find_top(i64 row, Keys seen, i64 width) {
    float* scores = scores_ + row * kScoreStride;
    float& top = partials[row * size_ + dim_];
    if (seen.empty()) {
      for (i64 i = 0; i < width; i += kLanes) store(scores + i, splat(-INFINITY));
      top = 0;
      return;
    }
    auto hide = [&](i64 i) {
      const vi columns = lane_numbers() + (int)i;
      store(scores + i, (columns >= (int)seen.start) & (columns < (int)seen.stop) ? load(scores + i) : splat(-INFINITY));
    };
    for (i64 i = 0; i < seen.start; i += kLanes) hide(i);
    for (i64 i = seen.stop / kLanes * kLanes; i < width; i += kLanes) hide(i);
    vf even = splat(-INFINITY), odd = even;
    for (i64 i = 0; i < width; i += 2 * kLanes) {
      even = max_of(even, load(scores + i));
      odd = max_of(odd, load(scores + i + kLanes));
    }
    top = max_lane(max_of(even, odd)) * ((float)op_.scale * kLog2e);
  }

  // Turns a row of scores into weights relative to its top score, and leaves their sum.
  INLINE void weigh(i64 row, i64 width) {
    const float* scores = scores_ + row * kScoreStride;
    float* stats = partials + row * size_ + dim_;
    Operand<T>* weights = weights_ + row * kScoreStride;
    const vf scale = splat((float)op_.scale * kLog2e), shift = splat(-stats[0]);
    auto exponent = [&](i64 i) { return mul_add(load(scores + i), scale, shift); };
    vf sum = {};
    for (i64 i = 0; i < width; i += 2 * kLanes) {
#if defined(__AVX512BF16__)
      if constexpr (kPair<T> == 2) {
        const __m512bh both = _mm512_cvtne2ps_pbh(weight_of(exponent(i + kLanes)), weight_of(exponent(i)));
        sum = _mm512_dpbf16_ps(sum, both, (__m512bh)_mm512_set1_epi16(0x3f80));  // as rounded, times 1
        store_bits(weights + i, both);
        continue;
      }
#endif
      UNROLL for (i64 own = i; own < i + 2 * kLanes; own += kLanes) {
        const vf weight = power_of_two<kPair<T> == 2>(exponent(own));
        sum += weight;
        store(weights + own, weight);
      }
    }
    stats[1] = sum_lanes(sum);
  }

  // A page's unwritten slots hold an earlier request's values, and zero times NaN is NaN.
  const T* without_stale(const T* values, i64 written) {
    const i64 whole = written / kPair<T> * kPair<T> * kPanel;
    for (i64 c = 0; c < dim_ * kPanel; c += kChunk) {
      convert(values + c, last_values_ + c, whole, kChunk);
      if (written % kPair<T> == 0) continue;
      for (i64 i = c + whole; i < c + whole + 2 * kPanel; i += 2 * kLanes) {
        store_bits(last_values_ + i, load_bits<vu>(values + i) & 0xffff);
      }
    }
    return last_values_;
  }

  const Attention& op_;
  const i64 first_, tokens_, head_, group_, dim_, size_;
  float *total_, *scores_;
  Operand<T>*weights_, *queries_;
  T* last_values_;
};

template <class T>
void plan_blocks(const Attention& op, Team& team) {
  const i64 tokens = std::clamp<i64>(kBlockRows / (op.heads / op.kv_heads), 1, op.longest_run);
  const i64 blocks = ceil_div(op.rows, tokens);
  auto run = [=](i64 task, char* scratch) {
    const i64 stop = std::min(op.rows, (task % blocks + 1) * tokens);
    for (i64 first = task % blocks * tokens, next; first < stop; first = next) {
      for (next = first + 1; next < stop && op.sequences[next] == op.sequences[first];) next++;
      Block<T>(op, first, next - first, task / blocks, scratch).run();
    }
  };
  team.phases.push_back({blocks * op.kv_heads, Block<T>::scratch_bytes(op), run});
}

// In a decode step a sequence has one row, or a few with its drafts, which then share one reading of
// its keys. Returns the rows of the block that starts at `row`, or 0 if none does.
template <class T>
i64 decode_block(const Attention& op, i64 row) {
  // AMX would take several rows to its tiles, which round otherwise than a lone row's vectors.
  if (kRowPadding > 1 && kPair<T> == 2) return 1;
  const i64 most = std::max<i64>(1, kBlockRows / (op.heads / op.kv_heads));
  i64 first = row, stop = row + 1;
  while (first > 0 && op.sequences[first - 1] == op.sequences[row]) first--;
  if ((row - first) % most) return 0;
  while (stop < std::min(op.rows, row + most) && op.sequences[stop] == op.sequences[row]) stop++;
  return stop - row;
}

template <class T>
void plan_split(const Attention& op, i64 segments, Team& team) {
  const i64 floats = op.heads / op.kv_heads * partial_size(op), units = op.rows * op.kv_heads;
  team.shared.reserve(units * segments * floats * sizeof(float));
  auto saved = [=, &team](i64 head, i64 segment, i64 row) {
    return (float*)team.shared.data() + ((head * segments + segment) * op.rows + row) * floats;
  };
  auto attend = [=](i64 task, char* scratch) {
    const i64 row = task % op.rows, segment = task / op.rows % segments, head = task / op.rows / segments;
    const i64 tokens = decode_block<T>(op, row);
    if (!tokens) return;
    Block<T> block(op, row, tokens, head, scratch);
    if (segment >= block.all.segment_count()) return;
    block.load_queries();
    block.attend(block.all.first_segment() + segment);
    memcpy(saved(head, segment, row), block.partials, tokens * floats * sizeof(float));
  };
  auto fold = [=](i64 unit, char* scratch) {
    const i64 row = unit % op.rows, head = unit / op.rows, tokens = decode_block<T>(op, row);
    if (!tokens) return;
    Block<T> block(op, row, tokens, head, scratch);
    for (i64 s = 0; s < block.all.segment_count(); s++) block.fold(saved(head, s, row));
    block.write();
  };
  team.phases.push_back({units * segments, Block<T>::scratch_bytes(op), attend});
  team.phases.push_back({units, Block<T>::scratch_bytes(op), fold});
}

template <class T>
void plan_decode(const Attention& op, Team& team) {
  i64 blocks = 0, segments = 0;
  for (i64 row = 0, tokens; row < op.rows; row += tokens, blocks++) {
    tokens = decode_block<T>(op, row);
    segments = std::max(segments, keys_of(op, row, tokens).segment_count());
  }
  if (segments > 1 && blocks * op.kv_heads < 4 * team.threads) return plan_split<T>(op, segments, team);
  auto run = [=](i64 task, char* scratch) {
    const i64 row = task % op.rows, tokens = decode_block<T>(op, row);
    if (tokens) Block<T>(op, row, tokens, task / op.rows, scratch).run();
  };
  team.phases.push_back({op.rows * op.kv_heads, Block<T>::scratch_bytes(op), run});
}

}  // namespace attention

inline void plan(const Attention& op, Team& team) {
  with_type(op.dtype, [&](auto t) {
    if (op.longest_run == 1) attention::plan_decode<decltype(t)>(op, team);
    else attention::plan_blocks<decltype(t)>(op, team);
  });
}
