// A causal convolution of each column along its sequence.
#include "history.h"

namespace forerun {
namespace {

constexpr int kColumnsPerTask = 512;

class Convolve : public Op {
 public:
  Convolve(const Context& context, Convolution convolution, Tensor& input, Tensor& output)
      : convolution_(std::move(convolution)),
        history_(context, convolution_.state, depth_of(convolution_), input.width),
        input_(input),
        output_(output) {
    const size_t width = input.width, taps = convolution_.taps;
    const std::vector<float>& given = convolution_.weight;
    require(input.rows == RowSet::all && output.rows == RowSet::all && &input != &output &&
                output.width == input.width && (given.empty() || given.size() == width * taps) &&
                (convolution_.bias.empty() || convolution_.bias.size() == width),
            "bad convolution shape");
    weights_.assign(width * taps, 1.0f / float(taps));
    for (size_t i = 0; i < given.size(); ++i) weights_[i % taps * width + i / taps] = given[i];
    convolution_.weight = {};
  }

  void run(Context& context) override {
    history_.make_room(context);
    const int pieces = ceil_div(input_.width, kColumnsPerTask);
    const auto input = [&](int index) { return input_.row(index); };
    context.team.run(int(context.rows.spans.size()) * pieces, [&](int task, int) {
      const SpanRows& rows = context.rows.spans[task / pieces];
      const int first = task % pieces * kColumnsPerTask;
      const int count = lesser(kColumnsPerTask, input_.width - first);
      for (int index = rows.first; index < rows.end; ++index) {
        alignas(64) float sums[kColumnsPerTask] = {};
        if (!convolution_.bias.empty()) std::copy_n(&convolution_.bias[first], count, sums);
        for (int tap = 0; tap < convolution_.taps; ++tap) {
          const int back = (convolution_.taps - 1 - tap) * convolution_.dilation;
          const float* x = history_.earlier(context, index, back, input);
          if (!x) continue;
          context.kernels.multiply_add(x + first, &weights_[size_t(tap) * input_.width + first],
                                       count, sums);
        }
        context.kernels.activate(convolution_.activation, sums, nullptr, round_up(count, kPanel));
        std::copy_n(sums, count, output_.row(index) + first);
      }
      history_.keep(context, rows, first, first + count, input);
    });
  }

  bool has_cache() const override { return true; }

  void commit(const Context& context, std::span<const Row* const> accepted) override {
    history_.commit(context, accepted);
  }

 private:
  static int depth_of(const Convolution& convolution) {
    require(0 < convolution.taps && convolution.taps <= 1024 && 0 < convolution.dilation &&
                convolution.dilation <= 1024,
            "bad number of taps");
    return (convolution.taps - 1) * convolution.dilation;
  }

  Convolution convolution_;
  History history_;
  Buffer<float> weights_;  // [tap][column]
  Tensor &input_, &output_;
};

}  // namespace

std::unique_ptr<Op> convolve_op(const Context& context, Convolution convolution, Tensor& input,
                                Tensor& output) {
  return std::make_unique<Convolve>(context, std::move(convolution), input, output);
}

}  // namespace forerun
