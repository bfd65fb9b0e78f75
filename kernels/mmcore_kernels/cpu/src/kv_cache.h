// The paged KV cache. A page holds 32 tokens and stores each head's keys, then its values, as
// panels, so attention multiplies straight out of the cache. The head size is padded to 32.
#pragma once

#include "panel.h"
#include "team.h"

template <class T>
struct Pages {
  T* base;
  i64 heads, padded_dim;

  T* keys(i64 page, i64 head) const { return base + (page * heads + head) * 2 * padded_dim * kPanel; }
  T* values(i64 page, i64 head) const { return keys(page, head) + padded_dim * kPanel; }
};

struct WriteKv {
  i64 rows;
  Dtype dtype;
  const void *keys, *values;
  i64 key_stride, value_stride, heads, head_dim;
  const int32_t* slots;  // negative: write nothing
  void* cache;
};

template <class T>
void write_head(const WriteKv& op, i64 row, i64 head, T* padded) {
  const i64 slot = op.slots[row], dim = op.head_dim, padded_dim = round_up(dim, kPanel);
  if (slot < 0) return;
  const Pages<T> pages{(T*)op.cache, op.heads, padded_dim};
  const i64 token = slot % kPanel;
  auto read = [&](const void* base, i64 stride) {
    const T* from = (const T*)base + row * stride + head * dim;
    if (dim == padded_dim) return from;
    convert(from, padded, dim, padded_dim);
    return (const T*)padded;
  };

  const T* key = read(op.keys, op.key_stride);
  T* keys = pages.keys(slot / kPanel, head) + token * kPair<T>;
  for (i64 d = 0; d < padded_dim; d += kPair<T>) memcpy(keys + d * kPanel, key + d, kPair<T> * sizeof(T));

  const T* value = read(op.values, op.value_stride);
  T* values = pages.values(slot / kPanel, head) + token / kPair<T> * kPair<T> * kPanel;
  for (i64 d = 0; d < padded_dim; d += kPanel, values += kChunk) {
    if constexpr (kPair<T> == 2) {
      for (i64 i = 0; i < kPanel; i += kLanes) {
        vu pairs = load_bits<vu>(values + 2 * i), mine = widen(value + d + i);
        store_bits(values + 2 * i, token % 2 ? (pairs & 0xffff) | mine << 16 : (pairs & 0xffff0000) | mine);
      }
    } else {
      memcpy(values, value + d, kPanel * sizeof(T));
    }
  }
}

// Two tokens share the words of a bfloat16 value page, so a task never ends between an even slot
// and the next one. Rows that share a page are adjacent and in order.
inline void plan(const WriteKv& op, Team& team) {
  constexpr i64 kTaskRows = 64;
  auto boundary = [op](i64 block) {
    i64 row = std::min(block * kTaskRows, op.rows);
    return row > 0 && row < op.rows && op.slots[row] % 2 == 1 ? row + 1 : row;
  };
  const i64 head_groups = op.rows < 8 ? 1 : op.heads, group_heads = op.heads / head_groups;
  with_type(op.dtype, [&](auto t) {
    auto run = [=](i64 task, char* scratch) {
      const i64 block = task / head_groups, first_head = task % head_groups * group_heads;
      for (i64 row = boundary(block), stop = boundary(block + 1); row < stop; row++) {
        for (i64 h = 0; h < group_heads; h++) write_head(op, row, first_head + h, (decltype(t)*)scratch);
      }
    };
    team.phases.push_back({ceil_div(op.rows, kTaskRows) * head_groups, (op.head_dim + kPanel) * 4, run});
  });
}
