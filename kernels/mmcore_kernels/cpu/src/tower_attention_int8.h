// A tower's attention on 8-bit integers, for a model whose linear layers are too.
//
// As in SageAttention, queries and keys lose their means before they are rounded. The keys' mean
// moves all of a query's scores alike, and the queries' mean becomes a float bias for each key. Values
// lose theirs too, so a weight that rounds to zero counts as if its key had the mean value.
#pragma once

#include "tower_tiles.h"

#if defined(__AVX512BF16__)
namespace tower {

using IntTile = vi[kTile][2];

INLINE vi add_dots(vi sums, vi unsigned_bytes, vi signed_bytes) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

// `left` is [steps][kTile] fours of signed bytes, and `right` [steps][kQueries] of unsigned ones.
INLINE void add_products(IntTile& sums, const int32_t* left, const int32_t* right, i64 steps) {
  _Pragma("GCC unroll 2")
  for (; steps > 0; steps--, left += kTile, right += kQueries) {
    const vi low = load_bits<vi>(right), high = load_bits<vi>(right + kLanes);
    UNROLL for (int r = 0; r < kTile; r++) {
      const vi four = left[r] - vi{};
      sums[r][0] = add_dots(sums[r][0], low, four);
      sums[r][1] = add_dots(sums[r][1], high, four);
    }
  }
}

// Rounds them to bytes, side by side in each lane.
template <bool kSigned>
INLINE vi in_fours(const vf (&x)[4]) {
  const __m512i low = _mm512_packs_epi32(_mm512_cvtps_epi32(x[0]), _mm512_cvtps_epi32(x[1]));
  const __m512i high = _mm512_packs_epi32(_mm512_cvtps_epi32(x[2]), _mm512_cvtps_epi32(x[3]));
  const vi order = (lane_numbers() & 3) * 0x01010101 + 0x0c080400;
  return (vi)_mm512_shuffle_epi8(kSigned ? _mm512_packs_epi16(low, high) : _mm512_packus_epi16(low, high), (__m512i)order);
}

// 255 * 2^x for x <= 0, good to 0.3%.
INLINE vf byte_weight_of(vf x) {
  const vf fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(mul_add(mul_add(splat(86.683f), fraction, splat(168.317f)), fraction, splat(255)), x);
}

// One head of one sequence.
class Int8Head {
 public:
  static i64 scratch_bytes(const TowerAttention& op) {
    const i64 dim = round_up(op.head_dim, kQueries);
    return round_up(op.longest, kSegment) * (2 * dim + 12) + 4 * (3 * dim + 2 * kSegment) * kQueries;
  }

  Int8Head(const TowerAttention& op, i64 first, i64 length, i64 head, char* scratch)
      : op_(op), length_(length), dim_(op.head_dim), fours_(dim_ / 4),
        from_(op.queries + first * op.query_stride + head * dim_), to_(op.out + (first * op.heads + head) * dim_) {
    const i64 padded = round_up(length, kSegment), dim = round_up(dim_, kQueries);
    auto take = [&](auto*& pointer, i64 count) {
      pointer = (std::remove_reference_t<decltype(pointer)>)scratch;
      scratch += 4 * count;
    };
    for (float** own : {&query_means_, &query_gains_, &key_means_, &key_gains_, &value_means_, &value_units_}) {
      take(*own, dim);
    }
    take(totals_, dim * kQueries), take(columns_, dim * kLanes), take(queries_, fours_ * kQueries);
    take(scores_, kSegment * kQueries), take(weights_, kSegment / 4 * kQueries);
    take(key_units_, padded), take(key_biases_, padded), take(key_offsets_, padded);
    take(keys_, padded * fours_), take(values_, padded * fours_);
    const bf16* keys = op.keys + first * op.key_stride + head * dim_;
    const bf16* values = op.values + first * op.value_stride + head * dim_;
    measure(keys, values);
    for (i64 key = 0; key < length; key += kLanes) {
      pack_keys(keys + key * op.key_stride, key);
      pack_values(values + key * op.value_stride, key);
    }
  }

  void attend(i64 query, i64 count) {
    vf units[2], tops[2], sums[2] = {};
    for (i64 v = 0; v < 2; v++) {
      const i64 row = v * kLanes, stride = op_.query_stride;
      units[v] = load_columns(from_ + (query + row) * stride, stride, count - row, query_means_, query_gains_);
      for (i64 i = 0; i < fours_; i++) store_bits(queries_ + i * kQueries + row, rounded(i, units[v]) ^ (int)0x80808080);
      tops[v] = splat(-INFINITY);
    }
    memset(totals_, 0, dim_ * kQueries * sizeof(float));
    for (i64 key = 0; key < length_; key += kSegment) {
      const i64 keys = round_up(std::min(kSegment, length_ - key), kTile);
      vf own_tops[2], own_sums[2], kept[2], added[2];
      score(key, keys, units, own_tops);
      weigh(keys, own_tops, own_sums);
      for (int v = 0; v < 2; v++) {
        const vf top = max_of(tops[v], own_tops[v]);
        kept[v] = power_of_two(tops[v] - top);
        added[v] = power_of_two(own_tops[v] - top);
        sums[v] = mul_add(sums[v], kept[v], own_sums[v] * added[v]);
        tops[v] = top;
      }
      add_values(key, keys, kept, added);
    }
    const vf inverses[2] = {1.0f / sums[0], 1.0f / sums[1]};
    write_rows(to_ + query * op_.heads * dim_, op_.heads * dim_, count, dim_, [&](i64 channel, i64 row) {
      const vf total = load(totals_ + channel * kQueries + row) * inverses[row / kLanes];
      return mul_add(total, splat(value_units_[channel]), splat(value_means_[channel]));
    });
  }

 private:
  // Leaves each channel's mean, and the furthest that a row is from it.
  void measure(const bf16* from, i64 stride, float* means, float* reaches) const {
    for (i64 c = 0; c < dim_; c += 2 * kLanes) {
      const __mmask16 present = first_lanes((dim_ - c) / 2);
      vf sums[2] = {}, highest[2] = {splat(-INFINITY), splat(-INFINITY)}, lowest[2] = {-highest[0], -highest[0]};
      for (i64 row = 0; row < length_; row++) {
        __builtin_prefetch(from + (row + 16) * stride + c, 0, 2);
        const vu pairs = (vu)_mm512_maskz_loadu_epi32(present, from + row * stride + c);
        UNROLL for (int half = 0; half < 2; half++) {
          const vf x = (vf)(half ? pairs & 0xffff0000 : pairs << 16);
          sums[half] += x, highest[half] = max_of(highest[half], x), lowest[half] = min_of(lowest[half], x);
        }
      }
      for (i64 i = 0; i < 2 * kLanes; i++) {
        const float mean = means[c + i] = sums[i % 2][i / 2] / length_;
        reaches[c + i] = std::max({kLeast, highest[i % 2][i / 2] - mean, mean - lowest[i % 2][i / 2]});
      }
    }
  }

  // The gains make each channel as large in the queries as in the keys, and bring scores to base 2.
  void measure(const bf16* keys, const bf16* values) {
    measure(from_, op_.query_stride, query_means_, query_gains_);
    measure(keys, op_.key_stride, key_means_, key_gains_);
    measure(values, op_.value_stride, value_means_, value_units_);
    for (i64 c = 0; c < dim_; c++) {
      const float gain = std::sqrt(key_gains_[c] / query_gains_[c]);
      query_gains_[c] = gain;
      key_gains_[c] = (float)op_.scale * kLog2e / gain;
      value_units_[c] *= 1.0f / 127;
    }
  }

  // Fills `columns_` with a row in each lane, less the means and times the gains. Returns their units.
  vf load_columns(const bf16* from, i64 stride, i64 rows, const float* means, const float* gains) {
    vf largest = splat(kLeast);
    for (i64 first = 0; first < dim_; first += 2 * kLanes) {
      vu pairs[kLanes];
      load_transposed(pairs, from + first, stride, rows, (dim_ - first) / 2);
      for (i64 c = first; c < std::min(dim_, first + 2 * kLanes); c += 2) {
        const vu own = pairs[(c - first) / 2];
        const vf even = ((vf)(own << 16) - means[c]) * gains[c];
        const vf odd = ((vf)(own & 0xffff0000) - means[c + 1]) * gains[c + 1];
        store(columns_ + c * kLanes, even);
        store(columns_ + (c + 1) * kLanes, odd);
        largest = max_of(largest, larger_magnitude(even, odd));
      }
    }
    return largest * (1.0f / 127);
  }

  INLINE vi rounded(i64 four, vf units) const {
    const vf inverse = 1.0f / units;
    const float* own = columns_ + 4 * four * kLanes;
    return in_fours<true>({load(own) * inverse, load(own + kLanes) * inverse, load(own + 2 * kLanes) * inverse,
                           load(own + 3 * kLanes) * inverse});
  }

  // Keys become [tiles][fours][kTile].
  void pack_keys(const bf16* from, i64 key) {
    const vf units = load_columns(from, op_.key_stride, length_ - key, key_means_, key_gains_);
    vf biases[2] = {};
    vi totals = {};
    for (i64 i = 0; i < fours_; i++) {
      UNROLL for (i64 j = 0; j < 4; j++) {
        const i64 c = 4 * i + j;
        biases[j % 2] = mul_add(load(columns_ + c * kLanes), splat(query_means_[c] * query_gains_[c]), biases[j % 2]);
      }
      const vi own = rounded(i, units);
      totals = add_dots(totals, vi{} + (int)0x80808080, own);  // what the queries' shift to unsigned adds
      memcpy(keys_ + key * fours_ + i * kTile, &own, kTile * 4);
      memcpy(keys_ + (key + kTile) * fours_ + i * kTile, (const int32_t*)&own + kTile, kTile * 4);
    }
    store(key_units_ + key, units);
    store_bits(key_offsets_ + key, -totals);
    // Keys past the end get a score that weighs nothing.
    store(key_biases_ + key, _mm512_mask_add_ps(splat(-1e30f), first_lanes(length_ - key), biases[0], biases[1]));
  }

  // Values become [segments][channel tiles][fours of keys][kTile].
  void pack_values(const bf16* from, i64 key) {
    int32_t* to = values_ + key / kSegment * kSegment * fours_ + key % kSegment / 4 * kTile;
    for (i64 c = 0; c < dim_; c += kLanes) {
      const vf means = load(value_means_ + c), inverse = 1.0f / load(value_units_ + c);
      const __mmask16 present = first_lanes(dim_ - c);
      for (i64 first = 0; first < kLanes; first += 4) {
        vf rows[4];
        UNROLL for (i64 r = 0; r < 4; r++) {
          const bf16* row = from + (first + r) * op_.value_stride + c;
          const __m256i bits = _mm256_maskz_loadu_epi16(key + first + r < length_ ? present : 0, row);
          rows[r] = (load((const bf16*)&bits) - means) * inverse;
        }
        const vi own = in_fours<true>(rows);
        int32_t* place = to + c * kSegment / 4 + first / 4 * kTile;
        memcpy(place, &own, kTile * 4);
        if (c + kTile < dim_) memcpy(place + kTile * kSegment / 4, (const int32_t*)&own + kTile, kTile * 4);
      }
    }
  }

  void score(i64 first, i64 count, const vf* units, vf* tops) {
    vf top[2] = {splat(-INFINITY), splat(-INFINITY)};
    const vf own_units[2] = {units[0], units[1]};
    const int32_t *keys = keys_ + first * fours_, *offsets = key_offsets_ + first, *queries = queries_;
    const float *key_units = key_units_ + first, *biases = key_biases_ + first;
    float* scores = scores_;
    const i64 fours = fours_;
    for (i64 key = 0; key < count; key += kTile, keys += kTile * fours, scores += kTile * kQueries) {
      IntTile dots;
      UNROLL for (int r = 0; r < kTile; r++) dots[r][0] = dots[r][1] = offsets[key + r] - vi{};
      add_products(dots, keys, queries, fours);
      UNROLL for (int r = 0; r < kTile; r++) {
        UNROLL for (int v = 0; v < 2; v++) {
          const vf dot = __builtin_convertvector(dots[r][v], vf) * key_units[key + r];
          const vf own = mul_add(dot, own_units[v], splat(biases[key + r]));
          store(scores + r * kQueries + v * kLanes, own);
          top[v] = max_of(top[v], own);
        }
      }
    }
    tops[0] = top[0], tops[1] = top[1];
  }

  // A segment's weights are relative to its own top score, so that they use the byte's whole range.
  void weigh(i64 count, const vf* tops, vf* sums) {
    const vf top[2] = {tops[0], tops[1]};
    vf sum[2] = {};
    const float* scores = scores_;
    int32_t* weights = weights_;
    for (i64 key = 0; key < count; key += 4, scores += 4 * kQueries, weights += kQueries) {
      UNROLL for (int v = 0; v < 2; v++) {
        vf own[4];
        UNROLL for (int r = 0; r < 4; r++) own[r] = byte_weight_of(load(scores + r * kQueries + v * kLanes) - top[v]);
        sum[v] += (own[0] + own[1]) + (own[2] + own[3]);
        store_bits(weights + v * kLanes, in_fours<false>(own));
      }
    }
    sums[0] = sum[0], sums[1] = sum[1];
  }

  void add_values(i64 first, i64 count, const vf* kept, const vf* added) {
    const vf own_kept[2] = {kept[0], kept[1]}, own_added[2] = {added[0], added[1]};
    const int32_t *values = values_ + first * fours_, *weights = weights_;
    for (float *totals = totals_, *end = totals + dim_ * kQueries; totals < end; totals += kTile * kQueries) {
      IntTile dots = {};
      add_products(dots, values, weights, count / 4);
      values += kTile * kSegment / 4;
      UNROLL for (int i = 0; i < 2 * kTile; i++) {
        const vf own = __builtin_convertvector(dots[i / 2][i % 2], vf) * own_added[i % 2];
        store(totals + i * kLanes, mul_add(load(totals + i * kLanes), own_kept[i % 2], own));
      }
    }
  }

  static constexpr float kLeast = 0x1p-40f;  // stands in for a size of zero

  const TowerAttention& op_;
  const i64 length_, dim_, fours_;
  const bf16* const from_;  // the first query
  bf16* const to_;
  float *query_means_, *query_gains_, *key_means_, *key_gains_, *value_means_, *value_units_;  // by channel
  float *key_units_, *key_biases_;  // by key, as are the offsets
  int32_t* key_offsets_;
  float *totals_, *scores_;  // [head_dim][kQueries] and [kSegment][kQueries]
  float* columns_;           // [head_dim][kLanes]
  int32_t *queries_, *weights_, *keys_, *values_;
};

}  // namespace tower
#endif
