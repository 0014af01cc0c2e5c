// What the operations that multiply by weights share.
#pragma once

#include <algorithm>

#include "ops.h"

namespace forerun {

constexpr size_t kTaskWork = 48 * 1024;  // weights in a task for one token: a few microseconds

// How many panels with rows of this length make a task.
inline int panels_per_task(size_t stride) { return greater(1, int(kTaskWork / (stride * kPanel))); }

// Normalises the input's rows and, with `quantize`, rounds them to blocks, in the context's
// scratch.
inline Activations prepare_input(Context& context, Tensor& input, const std::optional<Norm>& norm,
                                 bool quantize) {
  const int rows = context.row_count(input);
  const size_t stride = input.stride(), blocks = stride / kBlock;
  float* normed = norm ? grow(context.floats, rows * stride) : input.row(0);
  ActivationBlock* quantized = quantize ? grow(context.blocks, rows * blocks) : nullptr;
  context.for_each_row(rows, [&](int row, int) {
    float* x = normed + row * stride;
    if (norm) {
      context.kernels.normalize(input.row(row), norm->view(), input.width, x);
      std::fill(x + input.width, x + stride, 0.0f);
    }
    if (quantized) context.kernels.quantize(x, int(blocks), quantized + row * blocks);
  });
  return {normed, stride, quantized};
}

inline Activations from_row(const Activations& x, int row) {
  return {x.floats ? x.floats + row * x.stride : nullptr, x.stride,
          x.blocks ? x.blocks + row * (x.stride / kBlock) : nullptr};
}

// One panel's products for some rows. A bias is padded to whole panels.
struct Tile {
  Tile(const Kernels& kernels, const Linear& linear, int panel, const Activations& x, int rows)
      : panel(panel), rows(rows) {
    kernels.multiply(linear.matrix, panel, x, rows, values);
    if (linear.bias.empty()) return;
    for (int i = 0; i < size(); ++i) values[i] += linear.bias[panel * kPanel + i % kPanel];
  }

  int size() const { return rows * kPanel; }

  // Into the panel's columns of one row of an output.
  void write_row(int row, float* output, bool add) const {
    float* __restrict out = output + panel * kPanel;
    const float* in = values + row * kPanel;
    if (add) {
      for (int i = 0; i < kPanel; ++i) out[i] += in[i];
    } else {
      for (int i = 0; i < kPanel; ++i) out[i] = in[i];
    }
  }

  void write(Tensor& output, int first_row, bool add) const {
    for (int row = 0; row < rows; ++row) write_row(row, output.row(first_row + row), add);
  }

  alignas(64) float values[kMaxTokens * kPanel];
  int panel, rows;
};

}  // namespace forerun
