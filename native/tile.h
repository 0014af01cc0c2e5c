// What the operations that multiply by weights share.
#pragma once

#include <algorithm>
#include <cstring>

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

// The products of one panel, or of two, for some rows. A bias is padded to whole panels.
struct Tile {
  Tile(const Kernels& kernels, const Linear& linear, int panel, const Activations& x, int rows,
       int panels = 1)
      : panel(panel), rows(rows), panels(panels) {
    (panels == 2 ? kernels.multiply_pair : kernels.multiply)(linear.matrix, panel, x, rows, values);
    if (linear.bias.empty()) return;
    for (int p = 0; p < panels; ++p) {
      float bias[kPanel];  // a copy stays in registers
      std::copy_n(&linear.bias[(panel + p) * kPanel], kPanel, bias);
      for (int row = 0; row < rows; ++row) {
        float* out = values + (p * rows + row) * kPanel;
        for (int i = 0; i < kPanel; ++i) out[i] += bias[i];
      }
    }
  }

  int size() const { return panels * rows * kPanel; }

  // Into the panels' columns of one row of an output.
  void write_row(int row, float* output, bool add) const {
    for (int p = 0; p < panels; ++p) {
      float *out = output + (panel + p) * kPanel, in[kPanel];  // the copy lets it be vectorised
      std::memcpy(in, values + (p * rows + row) * kPanel, sizeof in);
      for (int i = 0; add && i < kPanel; ++i) in[i] += out[i];
      std::memcpy(out, in, sizeof in);
    }
  }

  void write(Tensor& output, int first_row, bool add) const {
    for (int row = 0; row < rows; ++row) write_row(row, output.row(first_row + row), add);
  }

  alignas(64) float values[2 * kMaxTokens * kPanel];  // [panel][row][16]
  int panel, rows, panels;
};

}  // namespace forerun
