// Projections: a step's rows times weight matrices.
#include "tile.h"

namespace forerun {
namespace {

constexpr size_t kInputBytes = 256 * 1024;  // of activations at a time, to stay in the L2 cache

// The common part of projections: prepare the input, then share out (tokens, panel) tiles.
struct Multiplying : Op {
  Multiplying(Tensor& input, std::optional<Norm> norm_in) : input(input), norm(std::move(norm_in)) {
    if (norm) norm->require_width(input.width);
  }

  void connect(Linear& linear, const Tensor& output) {
    const Matrix& matrix = linear.matrix;
    require(linear.bias.empty() || int(linear.bias.size()) == matrix.rows, "bad bias shape");
    linear.bias.resize(round_up(int(linear.bias.size()), kPanel));
    require(matrix.columns == input.width && matrix.rows == output.width &&
                output.rows == input.rows && &output != &input,
            "bad projection shape");
    (is_quantized(matrix.format) ? needs_blocks : needs_floats) = true;
  }

  // Calls body(panel, activations, first row, rows) for every panel and row.
  template <class Body>
  void for_each_tile(Context& context, int panels, const Body& body) {
    const int rows = context.row_count(input);
    if (rows == 0) return;
    const Activations all = prepare_input(context, input, norm, needs_blocks);
    const size_t stride = all.stride, blocks = stride / kBlock;

    const size_t row_bytes =
        needs_floats ? stride * sizeof(float) : blocks * sizeof(ActivationBlock);
    const int most_rows = std::clamp(int(kInputBytes / row_bytes) / 4 * 4, 24, kMaxTokens);
    const int group_rows = lesser(rows, round_up(ceil_div(rows, ceil_div(rows, most_rows)), 4));
    const int task_panels = panels_per_task(stride);
    const int tasks_per_group = ceil_div(panels, task_panels);

    context.team.run(ceil_div(rows, group_rows) * tasks_per_group, [&](int task, int) {
      const int row = task / tasks_per_group * group_rows;
      const int first = task % tasks_per_group * task_panels;
      const Activations x = from_row(all, row);
      for (int panel = first; panel < lesser(panels, first + task_panels); ++panel) {
        body(panel, x, row, lesser(group_rows, rows - row));
      }
    });
  }

  Tensor& input;
  std::optional<Norm> norm;
  bool needs_blocks = false, needs_floats = false;
};

void fetch_for_writing(Tensor& output, int panel, int first_row, int rows) {
  for (int row = first_row; row < first_row + rows; ++row) {
    __builtin_prefetch(output.row(row) + panel * kPanel, 1, 2);
  }
}

struct Project : Multiplying {
  Project(Tensor& input, std::optional<Norm> norm, std::vector<Linear> linears_in,
          std::vector<Tensor*> outputs_in, Finish finish)
      : Multiplying(input, std::move(norm)),
        linears(std::move(linears_in)),
        outputs(std::move(outputs_in)),
        finish(finish) {
    require(linears.size() == outputs.size(), "each matrix needs an output");
    for (size_t i = 0; i < linears.size(); ++i) {
      connect(linears[i], *outputs[i]);
      panels += ceil_div(linears[i].matrix.rows, kPanel);
    }
  }

  void run(Context& context) override {
    for_each_tile(context, panels, [&](int panel, const Activations& x, int row, int rows) {
      size_t which = 0;
      while (panel * kPanel >= linears[which].matrix.rows) {
        panel -= ceil_div(linears[which++].matrix.rows, kPanel);
      }
      fetch_for_writing(*outputs[which], panel, row, rows);
      Tile tile(context.kernels, linears[which], panel, x, rows);
      for (int i = 0; finish.scale != 1 && i < tile.size(); ++i) tile.values[i] *= finish.scale;
      if (finish.cap != 0) context.kernels.soft_cap(tile.values, tile.size(), finish.cap);
      tile.write(*outputs[which], row, finish.add);
    });
  }

  std::vector<Linear> linears;
  std::vector<Tensor*> outputs;
  Finish finish;
  int panels = 0;
};

struct FfnUp : Multiplying {
  FfnUp(Tensor& input, std::optional<Norm> norm, std::optional<Linear> gate_in, Linear up_in,
        Activation activation, Tensor& output)
      : Multiplying(input, std::move(norm)),
        gate(std::move(gate_in)),
        up(std::move(up_in)),
        activation(activation),
        output(output) {
    if (gate) connect(*gate, output);
    connect(up, output);
  }

  void run(Context& context) override {
    const Kernels& kernels = context.kernels;
    const int panels = ceil_div(up.matrix.rows, kPanel);
    for_each_tile(context, panels, [&](int panel, const Activations& x, int row, int rows) {
      fetch_for_writing(output, panel, row, rows);
      Tile tile(kernels, gate ? *gate : up, panel, x, rows);
      if (gate) {
        const Tile factor(kernels, up, panel, x, rows);
        kernels.activate(activation, tile.values, factor.values, tile.size());
      } else {
        kernels.activate(activation, tile.values, nullptr, tile.size());
      }
      tile.write(output, row, false);
    });
  }

  std::optional<Linear> gate;
  Linear up;
  Activation activation;
  Tensor& output;
};

}  // namespace

std::unique_ptr<Op> project_op(Tensor& input, std::optional<Norm> norm, std::vector<Linear> linears,
                               std::vector<Tensor*> outputs, Finish finish) {
  return std::make_unique<Project>(input, std::move(norm), std::move(linears), std::move(outputs),
                                   finish);
}

std::unique_ptr<Op> ffn_up_op(Tensor& input, std::optional<Norm> norm, std::optional<Linear> gate,
                              Linear up, Activation activation, Tensor& output) {
  return std::make_unique<FfnUp>(input, std::move(norm), std::move(gate), std::move(up), activation,
                                 output);
}

}  // namespace forerun
