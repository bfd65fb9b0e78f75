// Makes a 4-bit copy of packed weights, for drafting. It has the format of quantise_int4.h.
//
// Here each lane is an output, so mixing and searching need no shuffle and no sum across lanes. That
// is quick enough to do at every start.
#pragma once

#include "int16.h"
#include "quantise_int4.h"

struct Coarsen {
  i64 panels, depth;
  Dtype dtype;
  Packed from;  // dense, or bytes with one zero and in order
  Packed to;    // kLevels, with bfloat16 scales
  const float* factors;  // one for each depth of `to`, applied before mixing
  const float* levels;
  i64 int16_group;  // if `from` is dense in the form of int16.h; else 0
  float* int16_headers;
};

namespace coarsen {

constexpr i64 kLargestGroup = 2 * kMixed;
// The scales that are tried, as shares of the root mean square. The levels' own is about 27.
constexpr float kShares[] = {1 / 29.0f, -1 / 29.0f, 1 / 26.0f, -1 / 26.0f};

INLINE void mix(vf* x) {
  for (int step = 1; step < kMixed; step *= 4) {
    for (int base = 0; base < kMixed; base += 4 * step) {
      for (vf* own = x + base; own < x + base + step; own++) {
        const vf a = own[0] + own[step], b = own[0] - own[step];
        const vf c = own[2 * step] + own[3 * step], d = own[2 * step] - own[3 * step];
        own[0] = a + c, own[step] = b + d, own[2 * step] = a - c, own[3 * step] = b - d;
      }
    }
  }
}

template <class T>
INLINE void read_dense(const Coarsen& op, i64 panel, i64 column, i64 first, vf* x) {
  const i64 depth = round_up(op.depth, kPanel);
  const T* from = (const T*)op.from.weight + panel * depth * kPanel;
  for (i64 k = first; k < first + kMixed; k += kPair<T>, x += kPair<T>) {
    if constexpr (kPair<T> == 2) {
      const vu pairs = k < depth ? load_bits<vu>(from + panel_index<T>(k, column)) : vu{};
      x[0] = (vf)(pairs << 16), x[1] = (vf)(pairs & 0xffff0000);
    } else {
      x[0] = k < depth ? load(from + panel_index<T>(k, column)) : vf{};
    }
  }
}

INLINE void read_int16(const Coarsen& op, i64 panel, i64 column, i64 first, vf* x) {
  const Int16Weights w{op.panels, round_up(op.depth, kPanel), op.int16_group, (uint32_t*)op.from.weight, op.int16_headers};
  std::fill(x, x + kMixed, vf{});
  for (i64 chunk = first; chunk < std::min(w.depth, first + kMixed); chunk += kPanel) {
    const vf units = load(w.header(panel, chunk / w.group) + column);
    for (i64 k = chunk; k < chunk + kPanel; k += 2, x += 2) {
      const vu pairs = load_bits<vu>(w.slice(panel, 0) + k / 2 * kPanel + column);
      x[0] = __builtin_convertvector((vi)(pairs << 16) >> 16, vf) * units;
      x[1] = __builtin_convertvector((vi)pairs >> 16, vf) * units;
    }
  }
}

INLINE void read_bytes(const Coarsen& op, i64 panel, i64 column, i64 first, vf* x) {
  const Packed& w = op.from;
  const vf factor = w.factors ? load(w.factors + panel * kPanel + column) : splat(1);
  for (i64 i = 0; i < kMixed; i += 4) {
    const i64 k = first + i;
    if (k >= w.depth()) {
      std::fill(x + i, x + kMixed, vf{});
      break;
    }
    const char* header = w.weight + (panel * w.groups + k / w.group) * w.group_bytes();
    const vu bytes = load_bits<vu>(header + w.header_bytes + k % w.group * kPanel + 4 * column);
    const vf scale = load_scales(w, header, column) * factor;
    UNROLL for (int b = 0; b < 4; b++) {
      x[i + b] = __builtin_convertvector((vi)(bytes >> 8 * b & 0xff) - (int)w.zero, vf) * scale;
    }
  }
  if (w.gains) mix(x);  // which is its own inverse, but for a factor
}

INLINE vf square_root(vf x) {
  UNROLL for (int i = 0; i < kLanes; i++) x[i] = std::sqrt(x[i]);
  return x;
}

// As `Search::best_scale`, for a group in each lane.
INLINE vf best_scales(const int4::Search& search, const vf* x) {
  vf squares = splat(0x1p-120f);
  for (i64 k = 0; k < search.group; k++) squares = mul_add(x[k], x[k], squares);
  const vf size = square_root(squares / (float)search.group);
  vf best = size * kShares[0], best_gain = {};
  for (float share : kShares) {
    const vf inverse = 1 / (size * share);
    vf products = {}, levels = {};
    for (i64 k = 0; k < search.group; k++) {
      const vf level = search.levels[search.nearest(x[k] * inverse)];
      products = mul_add(level, x[k], products);
      levels = mul_add(level, level, levels);
    }
    const vf scale = products / levels, gain = scale * products;
    best = gain > best_gain ? scale : best;
    best_gain = max_of(gain, best_gain);
  }
  return best;
}

template <class T>
void run_panel(const Coarsen& op, i64 panel) {
  const Packed& w = op.to;
  const int4::Search search(op.levels, w.group);
  vf x[kLargestGroup];
  for (i64 g = 0; g < w.groups; g++) {
    char* header = (char*)w.weight + (panel * w.groups + g) * w.group_bytes();
    for (i64 column = 0; column < kPanel; column += kLanes) {
      for (i64 run = 0; run < w.group; run += kMixed) {
        const i64 first = g * w.group + run;
        if (op.int16_group) read_int16(op, panel, column, first, x + run);
        else if (op.from.encoding == kDense) read_dense<T>(op, panel, column, first, x + run);
        else read_bytes(op, panel, column, first, x + run);
        for (i64 k = 0; k < kMixed; k++) x[run + k] *= op.factors[first + k];
        mix(x + run);
      }
      store((bf16*)header + column, best_scales(search, x));
      const vf inverse = 1 / load((const bf16*)header + column);
      for (i64 k = 0; k < w.group; k += 8) {
        vu codes = {};
        UNROLL for (int i = 0; i < 8; i++) codes |= search.nearest(x[k + i] * inverse) << (i % 4 * 8 + i / 4 * 4);
        store_bits(header + w.header_bytes + k / 2 * kPanel + 4 * column, codes);
      }
    }
  }
}

}  // namespace coarsen

inline void plan(const Coarsen& op, Team& team) {
  auto run = with_type(op.dtype, [](auto t) { return &coarsen::run_panel<decltype(t)>; });
  team.phases.push_back({op.panels, 0, [=](i64 panel, char*) { run(op, panel); }});
}
