// Linear layers on 16-bit integers, with a third fewer multiplications than bfloat16 needs.
//
// Winograd's inner product gets two terms from one multiplication:
//   (x0 + w1)(x1 + w0) = x0 w0 + x1 w1 + x0 x1 + w0 w1.
// The last two terms depend on one side alone, so their sums are known beforehand as offsets. Zen
// has as many pipes that only add as pipes that multiply. Of every three pairs of depths, two go
// this way and one goes plainly, which fills them all. The sums are exact, modulo 2^32.
#pragma once

#include "int16.h"
#include "linear.h"

struct LinearInt16 {
  Linear linear;  // its `weight` is not used
  Int16Weights weights;
};

#if defined(__AVX512BF16__) && !defined(MMCORE_AMX)
namespace int16 {

constexpr int kMostTileRows = 10;
constexpr int kStepLines = 6;  // of weights, in three pairs of depths

// One group of one panel.
struct Slice {
  const uint32_t* weights;
  const float* header;
  i64 steps, rest;  // threes of pairs, and the pairs left over
  bool accumulate;
};

// For each step, it fetches kLines lines from `fetch` on, and moves that by `fetch_step` bytes.
template <int kRows, int kLines>
void multiply_tile(const Slice& s, const Row* rows, float* out, const char* fetch, i64 fetch_step) {
  const uint32_t *left = rows->pairs, *right = s.weights;
  auto weights = [&](int k, int v) { return load_bits<vu>(right + k * kPanel + v * kLanes); };
  auto input = [&](int r, int k) { return left[r * (sizeof(Row) / 4) + k] - vu{}; };
  vu sums[kRows][2];
  UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = rows[r].offset - vu{};
  for (i64 step = s.steps; step > 0; step--, left += 3, right += 3 * kPanel, fetch += fetch_step) {
    vu w[3][2];
    UNROLL for (int i = 0; i < 6; i++) w[i / 2][i % 2] = weights(i / 2, i % 2);
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int line = r * kLines / kRows; line < (r + 1) * kLines / kRows; line++) {
        __builtin_prefetch(fetch + 64 * line, 0, 2);
      }
      const int far = (r + kRows / 2) % kRows;  // whose sums are not being waited for
      const vu first = input(r, 0), second = input(r, 1);
      UNROLL for (int v = 0; v < 2; v++) {
        sums[r][v] = add_dots(sums[r][v], add_halves(first, w[1][v]), add_halves(second, w[0][v]));
      }
      const vu third = input(far, 2);
      UNROLL for (int v = 0; v < 2; v++) sums[far][v] = add_dots(sums[far][v], third, w[2][v]);
    }
  }
  for (i64 k = s.rest; k > 0; k--, left++, right += kPanel) {
    UNROLL for (int i = 0; i < 2 * kRows; i++) {
      sums[i / 2][i % 2] = add_dots(sums[i / 2][i % 2], input(i / 2, 0), weights(0, i % 2));
    }
  }
  const __mmask16 earlier = -s.accumulate;
  UNROLL for (int v = 0; v < 2; v++) {
    const vf units = load(s.header + v * kLanes);
    const vu offsets = load_bits<vu>(s.header + kPanel + v * kLanes);
    UNROLL for (int r = 0; r < kRows; r++) {
      float* to = out + r * kPanel + v * kLanes;
      const vf sum = __builtin_convertvector((vi)(sums[r][v] + offsets), vf) * units;
      store(to, mul_add(sum, splat(rows[r].unit), _mm512_maskz_loadu_ps(earlier, to)));
    }
  }
}

template <int kLines, int kRows = kMostTileRows>
INLINE auto tile_of(i64 rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return tile_of<kLines, kRows - 1>(rows);
  }
  return &multiply_tile<kRows, kLines>;
}

// `x` is [groups][x_rows], from the block's first row on.
inline void run_block(const Linear& op, const Int16Weights& w, const Row* x, i64 x_rows, i64 first_row, i64 rows,
                      i64 first_panel, i64 panels, float* sums) {
  const i64 groups = w.groups(), tiles = ceil_div(rows, rows % kTileRows ? kMostTileRows : kTileRows);
  const i64 tile_rows = ceil_div(rows, tiles), fetch_step = ceil_div(64 * kStepLines, tiles);
  const bool streaming = tiles == 1;
  // Streamed weights are read in order. Otherwise a group of the rows serves every panel in turn.
  for (i64 i = 0; i < groups * panels; i++) {
    const i64 g = streaming ? i % groups : i / panels, p = streaming ? i / groups : i % panels;
    const i64 panel = first_panel + p;
    const bool last = g + 1 == groups;
    const Slice slice{w.slice(panel, g), w.header(panel, g), w.pairs_in(g) / 3, w.pairs_in(g) % 3, g > 0};
    float* out = sums + p * linear::kSumsPerPanel;
    const linear::Finisher finisher{op, first_row, panel, out, last};
    const char* fetch = streaming        ? (const char*)slice.weights + kStreamAheadBytes
                        : p + 1 < panels ? (const char*)w.slice(panel + 1, g)
                        : last           ? (const char*)w.slice(panel + 1, 0)
                                         : (const char*)w.slice(first_panel, g + 1);
    for (i64 byte = 0; byte < 8 * kPanel; byte += 64) __builtin_prefetch((const char*)slice.header + byte);
    for (i64 row = 0; row < rows; row += tile_rows, fetch += slice.steps * fetch_step) {
      const i64 count = std::min(tile_rows, rows - row);
      const auto tile = streaming ? tile_of<kStepLines>(count) : fetch_step > 64 ? tile_of<3>(count) : tile_of<1>(count);
      finisher.before(row, count);
      tile(slice, x + g * x_rows + row, out + row * kPanel, fetch, fetch_step);
      finisher.after(row, count);
    }
  }
}

}  // namespace int16

inline void plan(const LinearInt16& whole, Team& team) {
  using int16::Row;
  const Linear& op = whole.linear;
  const Int16Weights& w = whole.weights;
  auto prepare = [=](i64 row, RowPlace to, float*) {
    for (i64 g = 0; g < w.groups(); g++) {
      const bf16* x = (const bf16*)op.x + row * op.x_stride + g * w.group;
      int16::prepare(w, g, x, op.depth - g * w.group, ((Row*)to.data)[g * to.rows + to.index]);
    }
  };
  auto block = [=](RowPlace x, i64 row, i64 rows, i64 panel, i64 panels, char* scratch) {
    int16::run_block(op, w, (const Row*)x.data + x.index, x.rows, row, rows, panel, panels, (float*)scratch);
  };
  constexpr i64 kSumsBytes = linear::kBlockPanels * linear::kSumsPerPanel * 4;
  plan_prepared_blocks(op, team, w.groups() * sizeof(Row), w.depth, prepare, kSumsBytes, block,
                       {w.pairs, w.panels * w.depth * kPanel * 2});
}
#else
inline void plan(const LinearInt16&, Team&) {}  // kernels.py asks only a build that has it
#endif
