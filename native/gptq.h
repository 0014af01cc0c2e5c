// Rounds weights to Q4_0 so that their products with typical inputs change as little as possible.
//
// With H the inputs' Gram matrix and R'R = H, a row's error e costs |R e|^2. R is triangular, so
// taking the columns from last to first, each can be rounded towards the value that cancels the
// errors made so far (the idea of GPTQ, by Frantar et al.). All sums run in a fixed order, so the
// result does not depend on the threads.
#pragma once

#include <span>

#include "ops.h"

namespace forerun {

class GptqQuantizer {
 public:
  // Learns from the tensor's rows in the current step, normalised if there is a norm.
  // Scales of either sign fit best, but XNNPACK takes only positive ones.
  GptqQuantizer(Context& context, Tensor& input, const std::optional<Norm>& norm,
                bool positive_scales = false);

  // The inputs' width, padded to whole blocks.
  int columns() const { return columns_; }

  // From rows of columns() floats to rows of Q4_0 blocks.
  void round(std::span<const float> weights, std::span<uint8_t> out) const;

 private:
  void order_columns(const float* inputs, int rows);
  void add_to_gram(const float* inputs, int rows);
  void factor();
  void round_panel(const float* weights, int rows, float* errors, uint8_t* out) const;

  float* row(int index) { return matrix_.data() + index * stride_; }
  const float* row(int index) const { return matrix_.data() + index * stride_; }

  const Kernels& kernels_;
  Team& team_;
  const bool positive_scales_;
  const int columns_;
  const size_t stride_;
  // The column at each place. Blocks, and the columns within a block, are sorted by rising energy
  // (the sum of squared inputs). Rounding starts at the end, so the columns with the most energy
  // have the most columns left to cancel their errors.
  std::vector<int> order_;
  Buffer<float> matrix_;  // the upper triangle of H, indexed by place; factor() turns it into R
};

}  // namespace forerun
