// Operations that treat each row by itself: norms, gates, rotary embedding and embedding look-up.
#pragma once

#include "functions.h"
#include "panel.h"
#include "team.h"

// `body(row, floats)` gets scratch for `width` floats and one vector more.
template <class Body>
void for_each_row(Team& team, i64 rows, i64 width, Body body) {
  const i64 batch = ceil_div(8192, width);  // smaller tasks cost more to hand out than to run
  auto run = [=](i64 task, char* scratch) {
    for (i64 row = task * batch; row < std::min(rows, (task + 1) * batch); row++) {
      body(row, (float*)scratch);
    }
  };
  team.phases.push_back({ceil_div(rows, batch), (width + kLanes) * 4, run});
}

struct Norm {
  i64 rows;
  Dtype x_dtype;
  const void* x;
  i64 x_stride, width;
  const float *weight, *bias;
  double epsilon;
  i64 centred;
  Dtype out_dtype;
  void* out;
  i64 out_stride;
  i64 add_to_out;  // which is then float32
  double then_scale;  // multiplies that sum
};

inline void plan(const Norm& op, Team& team) {
  for_each_row(team, op.rows, op.width, [=](i64 row, float* x) {
    const i64 width = op.width;
    load_row(op.x_dtype, op.x, row * op.x_stride, x, width);
    store(x + width, vf{});
    float mean = 0;
    if (op.centred) {
      vf sum = {};
      for (i64 i = 0; i < width; i += kLanes) sum += load(x + i);
      mean = sum_lanes(sum) / width;
      store(x + width, splat(mean));
    }
    vf squares = {};
    for (i64 i = 0; i < width; i += kLanes) {
      vf centred = load(x + i) - mean;
      squares = mul_add(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + (float)op.epsilon);
    for (i64 i = 0; i < width; i += kLanes) {
      vf y = (load(x + i) - mean) * scale * load(op.weight + i, width - i);
      store(x + i, op.bias ? y + load(op.bias + i, width - i) : y);
    }
    if (!op.add_to_out) return store_row(op.out_dtype, op.out, row * op.out_stride, x, width);
    float* out = (float*)op.out + row * op.out_stride;
    for (i64 i = 0; i < width; i += kLanes) {
      store(out + i, (load(out + i, width - i) + load(x + i)) * (float)op.then_scale, width - i);
    }
  });
}

struct Gate {
  i64 rows;
  Dtype dtype;
  const void* x;
  i64 x_stride, width;
  Dtype by_dtype;
  const void* by;
  i64 by_stride, by_width;  // `width`, or 1
  Activation activation;
  void* out;
};

inline void plan(const Gate& op, Team& team) {
  with_type(op.dtype, [&](auto t) {
    using T = decltype(t);
    for_each_row(team, op.rows, op.width, [op](i64 row, float* by) {
      const i64 width = op.width;
      const T* x = (const T*)op.x + row * op.x_stride;
      T* out = (T*)op.out + row * width;
      load_row(op.by_dtype, op.by, row * op.by_stride, by, op.by_width);
      store(by + op.by_width, vf{});
      const vf only = activate(op.activation, splat(by[0]));
      for (i64 i = 0; i < width; i += kLanes) {
        const vf factor = op.by_width == 1 ? only : activate(op.activation, load(by + i));
        store(out + i, load(x + i, width - i) * factor, width - i);
      }
    });
  });
}

struct Activate {
  i64 rows;
  Dtype y_dtype;
  const void* y;
  i64 y_stride, width, gated;  // if gated, y is twice as wide
  Activation activation;
  Dtype out_dtype;
  void* out;
};

inline void plan(const Activate& op, Team& team) {
  const i64 inputs = op.width * (op.gated ? 2 : 1);
  for_each_row(team, op.rows, inputs, [=](i64 row, float* y) {
    const i64 width = op.width;
    load_row(op.y_dtype, op.y, row * op.y_stride, y, inputs);
    store(y + inputs, vf{});
    for (i64 i = 0; i < width; i += kLanes) {
      const vf own = activate(op.activation, load(y + i));
      store(y + i, op.gated ? own * load(y + width + i) : own, width - i);
    }
    store_row(op.out_dtype, op.out, row * width, y, width);
  });
}

struct Rotate {
  i64 rows;
  Dtype dtype;
  void* x;
  i64 x_stride, heads, head_dim;
  const float *cos, *sin;  // [rows][pairs]
  i64 pairs;
};

inline void plan(const Rotate& op, Team& team) {
  with_type(op.dtype, [&](auto t) {
    for_each_row(team, op.rows, op.heads * op.head_dim, [op](i64 row, float*) {
      auto* x = (decltype(t)*)op.x + row * op.x_stride;
      const i64 pairs = op.pairs;
      for (i64 head = 0; head < op.heads; head++, x += op.head_dim) {
        for (i64 i = 0; i < pairs; i += kLanes) {
          const i64 count = pairs - i;
          vf cos = load(op.cos + row * pairs + i, count), sin = load(op.sin + row * pairs + i, count);
          vf first = load(x + i, count), second = load(x + pairs + i, count);
          store(x + i, first * cos - second * sin, count);
          store(x + pairs + i, second * cos + first * sin, count);
        }
      }
    });
  });
}

// Reads rows back out of packed weights, so that tied embeddings are stored once.
struct Embed {
  i64 rows;
  Dtype dtype;
  const int32_t* ids;
  const void* weight;
  i64 width;
  float* out;
};

inline void plan(const Embed& op, Team& team) {
  with_type(op.dtype, [&](auto t) {
    using T = decltype(t);
    for_each_row(team, op.rows, op.width, [op](i64 row, float* scratch) {
      const i64 id = op.ids[row];
      const T* panel = (const T*)op.weight + id / kPanel * ceil_div(op.width, kPanel) * kChunk;
      T* values = (T*)scratch;
      for (i64 i = 0; i < op.width; i++) values[i] = panel[panel_index<T>(i, id % kPanel)];
      convert(values, op.out + row * op.width, op.width);
    });
  });
}
