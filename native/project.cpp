// Projections: a step's rows times weight matrices.
#include "lora.h"

namespace forerun {
namespace {

constexpr size_t kInputBytes = 256 * 1024;  // of activations at a time, to stay in the L2 cache

// One or two panels of a matrix, for some rows.
struct Piece {
  int matrix, panel, panels;
  int first_row, rows;
  Activations x;
  bool adapted;  // some row of the step has an adapter here
};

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
    adaptation.add(linear);
    needs_blocks |= adaptation.reads_blocks();
  }

  // Calls body(piece) until every row has met every panel. `panels` has a count for each matrix.
  template <class Body>
  void for_each_piece(Context& context, std::span<const int> panels, const Body& body) {
    const int rows = context.row_count(input);
    if (rows == 0) return;
    const Activations all = prepare_input(context, input, norm, needs_blocks);
    const bool adapted = adaptation.reduce(context, input, all);
    const size_t stride = all.stride, blocks = stride / kBlock;

    const size_t row_bytes =
        needs_floats ? stride * sizeof(float) : blocks * sizeof(ActivationBlock);
    const int most_rows = std::clamp(int(kInputBytes / row_bytes) / 4 * 4, 24, kMaxTokens);
    const int group_rows = lesser(rows, round_up(ceil_div(rows, ceil_div(rows, most_rows)), 4));
    const int width = group_rows >= kPairFrom ? 2 : 1;
    int pieces = 0;
    for (int count : panels) pieces += ceil_div(count, width);
    const int task_pieces = ceil_div(panels_per_task(stride), width);
    const int tasks_per_group = ceil_div(pieces, task_pieces);

    context.team.run(ceil_div(rows, group_rows) * tasks_per_group, [&](int task, int) {
      const int row = task / tasks_per_group * group_rows;
      const int first = task % tasks_per_group * task_pieces;
      Piece piece{0,      first * width, 0, row, lesser(group_rows, rows - row), from_row(all, row),
                  adapted};
      for (int left = lesser(task_pieces, pieces - first); left > 0; --left) {
        while (piece.panel >= panels[piece.matrix]) {
          piece.panel -= round_up(panels[piece.matrix++], width);
        }
        piece.panels = lesser(width, panels[piece.matrix] - piece.panel);
        body(piece);
        piece.panel += width;
      }
    });
  }

  // `matrix` counts the linears in the order in which they were connected.
  Tile product(const Context& context, const Linear& linear, int matrix, const Piece& piece) const {
    if (piece.adapted) adaptation.fetch(context, matrix, piece.first_row, piece.panel);
    Tile tile(context.kernels, linear, piece.panel, piece.x, piece.rows, piece.panels);
    if (piece.adapted) adaptation.expand(context, matrix, piece.first_row, tile);
    return tile;
  }

  Tensor& input;
  std::optional<Norm> norm;
  Adaptation adaptation;
  bool needs_blocks = false, needs_floats = false;
};

void fetch_for_writing(Tensor& output, const Piece& piece) {
  for (int row = piece.first_row; row < piece.first_row + piece.rows; ++row) {
    for (int p = 0; p < piece.panels; ++p) {
      __builtin_prefetch(output.row(row) + (piece.panel + p) * kPanel, 1, 2);
    }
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
      panels.push_back(ceil_div(linears[i].matrix.rows, kPanel));
    }
  }

  void run(Context& context) override {
    for_each_piece(context, panels, [&](const Piece& piece) {
      fetch_for_writing(*outputs[piece.matrix], piece);
      Tile tile = product(context, linears[piece.matrix], piece.matrix, piece);
      for (int i = 0; finish.scale != 1 && i < tile.size(); ++i) tile.values[i] *= finish.scale;
      if (finish.cap != 0) context.kernels.soft_cap(tile.values, tile.size(), finish.cap);
      tile.write(*outputs[piece.matrix], piece.first_row, finish.add);
    });
  }

  std::vector<Linear> linears;
  std::vector<Tensor*> outputs;
  Finish finish;
  std::vector<int> panels;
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
    const int panels[] = {ceil_div(up.matrix.rows, kPanel)};
    for_each_piece(context, panels, [&](const Piece& piece) {
      fetch_for_writing(output, piece);
      Tile tile = product(context, gate ? *gate : up, 0, piece);
      if (gate) {
        const Tile factor = product(context, up, 1, piece);
        kernels.activate(activation, tile.values, factor.values, tile.size());
      } else {
        kernels.activate(activation, tile.values, nullptr, tile.size());
      }
      tile.write(output, piece.first_row, false);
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
