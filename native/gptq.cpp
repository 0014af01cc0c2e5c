#include "gptq.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "half.h"

namespace forerun {
namespace {

constexpr int kChunk = 256;  // rows added to the Gram matrix at a time
// Damping, since a few thousand tokens give only a rough Gram matrix. Each diagonal entry is raised
// by a share of itself and of the diagonal's median. A few huge activations would dominate a mean.
constexpr float kOwnDamping = 0.1f, kMedianDamping = 0.05f;
// The scales tried for a block map its largest weight to these integers, before clamping.
constexpr float kReaches[] = {-8.0f,  -6.8f, -7.0f,  -7.2f, -7.4f, -7.55f, -7.7f, -7.85f,
                              -8.15f, -8.3f, -8.45f, -8.6f, -8.8f, -9.0f,  -9.3f, -9.7f,
                              6.4f,   6.7f,  6.9f,   7.1f,  7.3f,  7.5f,   7.8f,  8.2f};
constexpr size_t kQ4Bytes = 2 + kBlock / 2;

using Lanes = float[kPanel];

// out[t] = the sum over k < depth of panel[k] * x[t][k]
void multiply(const Kernels& kernels, const float* panel, int depth, const float* x, size_t stride,
              int count, Lanes* out) {
  const Matrix matrix{reinterpret_cast<const uint8_t*>(panel), Format::f32, kPanel, depth};
  kernels.multiply(matrix, 0, {x, stride, nullptr}, count, out[0]);
}

// Tries every scale for each row of a block, and rounds with the best.
void round_best(const Kernels& kernels, const RoundingBlock& block, bool positive_scales,
                Lanes& scales, Lanes* integers) {
  Lanes extreme = {}, lowest = {}, trial, costs;
  for (const Lanes& target : block.targets) {
    for (int l = 0; l < kPanel; ++l) {
      if (std::abs(target[l]) > std::abs(extreme[l])) extreme[l] = target[l];
    }
  }
  for (const float& reach : kReaches) {
    for (int l = 0; l < kPanel; ++l) {
      const float scale = extreme[l] / reach;
      trial[l] = half_to_float(float_to_half(positive_scales ? std::abs(scale) : scale));
    }
    kernels.round_block(block, trial, integers, costs);
    for (int l = 0; l < kPanel; ++l) {
      if (&reach != kReaches && !(costs[l] < lowest[l])) continue;
      lowest[l] = costs[l];
      scales[l] = trial[l];
    }
  }
  kernels.round_block(block, scales, integers, costs);
}

}  // namespace

GptqQuantizer::GptqQuantizer(Context& context, Tensor& input, const std::optional<Norm>& norm,
                             bool positive_scales)
    : kernels_(context.kernels),
      team_(context.team),
      positive_scales_(positive_scales),
      columns_(int(input.stride())),
      stride_(columns_ + kPanel),
      matrix_(columns_ * stride_) {
  const StandardFloats floats;
  const int rows = context.row_count(input);
  require(rows > 0 && input.data.size() >= rows * input.stride(), "the tensor has no rows yet");
  Buffer<float> normed;
  if (norm) {
    norm->require_width(input.width);
    normed.resize(rows * input.stride());
    team_.run(rows, [&](int r, int) {
      kernels_.normalize(input.row(r), norm->view(), input.width, &normed[r * input.stride()]);
    });
  }
  const float* inputs = norm ? normed.data() : input.row(0);
  order_columns(inputs, rows);
  add_to_gram(inputs, rows);
  factor();
}

void GptqQuantizer::order_columns(const float* inputs, int rows) {
  std::vector<double> energy(columns_), block_energy(columns_ / kBlock);
  for (int r = 0; r < rows; ++r, inputs += columns_) {
    for (int c = 0; c < columns_; ++c) energy[c] += double(inputs[c]) * inputs[c];
  }
  for (int c = 0; c < columns_; ++c) {
    require(std::isfinite(energy[c]), "the inputs are not finite");
    block_energy[c / kBlock] += energy[c];
  }
  order_.resize(columns_);
  std::iota(order_.begin(), order_.end(), 0);
  std::ranges::sort(order_, {}, [&](int c) {
    return std::tuple(block_energy[c / kBlock], c / kBlock, energy[c], c);
  });
}

void GptqQuantizer::add_to_gram(const float* inputs, int rows) {
  // Each chunk is held twice: as panels [place / 16][row][16], and as vectors [place][row].
  constexpr size_t kLength = kChunk + kPanel;
  Buffer<float> panels(size_t(columns_) * kChunk), vectors(columns_ * kLength);
  for (int first = 0; first < rows; first += kChunk) {
    const int depth = lesser(kChunk, rows - first);
    team_.run(columns_ / kPanel, [&](int panel, int) {
      for (int r = 0; r < depth; ++r) {
        for (int l = 0, place = panel * kPanel; l < kPanel; ++l, ++place) {
          const float x = inputs[size_t(first + r) * columns_ + order_[place]];
          panels[(size_t(panel) * kChunk + r) * kPanel + l] = vectors[place * kLength + r] = x;
        }
      }
    });
    constexpr int kGroup = 48;
    team_.run(ceil_div(columns_, kGroup), [&](int group, int) {
      const int top = group * kGroup, count = lesser(kGroup, columns_ - top);
      Lanes sums[kGroup];
      for (int left = top / kBlock * kBlock; left < columns_; left += kPanel) {
        multiply(kernels_, &panels[size_t(left) * kChunk], depth, &vectors[top * kLength], kLength,
                 count, sums);
        for (int j = 0; j < count; ++j) {
          for (int l = 0; l < kPanel; ++l) row(top + j)[left + l] += sums[j][l];
        }
      }
    });
  }
}

// Cholesky's method, sixteen rows of R at a time.
void GptqQuantizer::factor() {
  std::vector<float> diagonal(columns_);
  for (int j = 0; j < columns_; ++j) diagonal[j] = row(j)[j];
  const float largest = std::ranges::max(diagonal);
  std::ranges::nth_element(diagonal, diagonal.begin() + columns_ / 2);
  const float damping =
      std::max({kMedianDamping * diagonal[columns_ / 2], 1e-9f * largest, 1e-12f});
  for (int j = 0; j < columns_; ++j) row(j)[j] += kOwnDamping * row(j)[j] + damping;

  // The rows of R done so far, also as panels: panel p is [16 (p + 1) rows][its 16 places].
  const auto panel_start = [](size_t p) { return p * (p + 1) / 2 * kPanel * kPanel; };
  Buffer<float> panels(panel_start(columns_ / kPanel)), above(kPanel * stride_);
  for (int top = 0; top < columns_; top += kPanel) {
    const float* own = &panels[panel_start(top / kPanel)];
    for (int k = 0; k < top; ++k) {
      for (int j = 0; j < kPanel; ++j) above[j * stride_ + k] = own[k * kPanel + j];
    }
    const auto solve = [&](int left) {
      float* panel = &panels[panel_start(left / kPanel)];
      Lanes known[kPanel];
      multiply(kernels_, panel, top, above.data(), stride_, kPanel, known);
      for (int j = 0; j < kPanel; ++j) {
        float* out = row(top + j) + left;
        for (int l = 0; l < kPanel; ++l) out[l] -= known[j][l];
        for (int k = top; k < top + j; ++k) {
          const float factor = row(k)[top + j];
          for (int l = 0; l < kPanel; ++l) out[l] -= panel[k * kPanel + l] * factor;
        }
        const float pivot =
            left == top ? std::sqrt(std::max(out[j], damping)) : row(top + j)[top + j];
        for (int l = 0; l < kPanel; ++l) out[l] /= pivot;
        if (left == top) out[j] = pivot;
        std::copy_n(out, kPanel, panel + (top + j) * kPanel);
      }
    };
    solve(top);
    team_.run((columns_ - top) / kPanel - 1, [&](int p, int) { solve(top + (p + 1) * kPanel); });
  }
}

void GptqQuantizer::round(std::span<const float> weights, std::span<uint8_t> out) const {
  const int rows = int(weights.size() / columns_);
  const size_t row_bytes = columns_ / kBlock * kQ4Bytes, panel_floats = size_t(columns_) * kPanel;
  require(weights.size() % columns_ == 0 && out.size() == rows * row_bytes, "wrong size for rows");
  Buffer<float> errors(team_.size() * panel_floats);
  std::ranges::fill(out, 0);
  team_.run(ceil_div(rows, kPanel), [&](int panel, int thread) {
    round_panel(&weights[panel * panel_floats], lesser(kPanel, rows - panel * kPanel),
                &errors[thread * panel_floats], &out[panel * kPanel * row_bytes]);
  });
}

void GptqQuantizer::round_panel(const float* weights, int rows, float* errors, uint8_t* out) const {
  RoundingBlock block;
  for (int end = columns_; end > 0; end -= kBlock) {
    const int start = end - kBlock;
    multiply(kernels_, errors + size_t(end) * kPanel, columns_ - end, row(start) + end, stride_,
             kBlock, block.targets);
    for (int j = 0; j < kBlock; ++j) {
      const float* r = row(start + j) + start;
      block.importance[j] = r[j] * r[j];
      for (int i = j + 1; i < kBlock; ++i) block.feedback[i][j] = r[i] / r[j];
      for (int l = 0; l < kPanel; ++l) {
        block.weights[j][l] = l < rows ? weights[size_t(l) * columns_ + order_[start + j]] : 0;
        block.targets[j][l] = block.weights[j][l] + block.targets[j][l] / r[j];
      }
    }
    Lanes scales = {}, integers[kBlock];
    round_best(kernels_, block, positive_scales_, scales, integers);
    for (int l = 0; l < kPanel; ++l) {
      for (int j = 0; j < kBlock; ++j) {
        errors[size_t(start + j) * kPanel + l] = block.weights[j][l] - integers[j][l] * scales[l];
      }
      if (l >= rows) continue;
      uint8_t* to = out + (size_t(l) * columns_ + order_[start]) / kBlock * kQ4Bytes;
      const Half scale = float_to_half(scales[l]);
      std::memcpy(to, &scale, sizeof scale);
      for (int j = 0; j < kBlock; ++j) {
        const int column = order_[start + j] % kBlock;
        to[2 + column % 16] |=
            uint8_t((integers[j][l] > -8 ? int(integers[j][l]) + 8 : 0) << (column / 16 * 4));
      }
    }
  }
}

}  // namespace forerun
