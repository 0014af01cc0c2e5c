// Operations that treat each row alone.
#include <algorithm>

#include "ops.h"
#include "pack.h"

namespace forerun {
namespace {

struct Embed : Op {
  Embed(const Matrix& table, float scale, std::optional<Matrix> positions, Tensor& output)
      : table(table), scale(scale), positions(positions), output(output) {
    require(output.width == table.columns && !output.outputs_only &&
                (!positions || positions->columns == table.columns),
            "bad embedding shape");
  }

  void run(Context& context) override {
    const std::vector<Row>& rows = context.rows.all;
    for (const Row& row : rows) {
      require(row.token < table.rows, "token out of range");
      require(!positions || row.position < positions->rows, "position out of range");
    }
    float* room = grow(context.floats, context.pool.size() * output.stride());
    context.pool.run(int(rows.size()), [&](int row, int thread) {
      float *x = output.row(row), *place = room + thread * output.stride();
      unpack_row(table, rows[row].token, x);
      for (int i = 0; i < output.width; ++i) x[i] *= scale;
      std::fill(x + output.width, x + output.stride(), 0.0f);
      if (!positions) return;
      unpack_row(*positions, rows[row].position, place);
      for (int i = 0; i < output.width; ++i) x[i] += place[i];
    });
  }

  Matrix table;
  float scale;
  std::optional<Matrix> positions;
  Tensor& output;
};

struct Outputs : Op {
  Outputs(Tensor& input, Tensor& output) : input(input), output(output) {
    require(input.width == output.width && !input.outputs_only && output.outputs_only,
            "bad shape for the output rows");
  }

  void run(Context& context) override {
    for (int row = 0; row < context.row_count(output); ++row) {
      std::copy_n(input.row(context.rows.outputs[row]), input.stride(), output.row(row));
    }
  }

  Tensor &input, &output;
};

struct AddNorm : Op {
  AddNorm(Tensor& input, Norm norm_in, Tensor& output)
      : input(input), norm(std::move(norm_in)), output(output) {
    norm.require_width(input.width);
    require(input.width == output.width && input.outputs_only == output.outputs_only,
            "bad shape for a sum");
  }

  void run(Context& context) override {
    float* room = grow(context.floats, context.pool.size() * input.stride());
    context.pool.run(context.row_count(input), [&](int row, int thread) {
      float *normed = room + thread * input.stride(), *sum = output.row(row);
      context.kernels.normalize(input.row(row), norm.view(), input.width, normed);
      for (int i = 0; i < input.width; ++i) sum[i] += normed[i];
    });
  }

  Tensor& input;
  Norm norm;
  Tensor& output;
};

}  // namespace

std::unique_ptr<Op> embed_op(const Matrix& table, float scale, std::optional<Matrix> positions,
                             Tensor& output) {
  return std::make_unique<Embed>(table, scale, positions, output);
}

std::unique_ptr<Op> outputs_op(Tensor& input, Tensor& output) {
  return std::make_unique<Outputs>(input, output);
}

std::unique_ptr<Op> add_norm_op(Tensor& input, Norm norm, Tensor& output) {
  return std::make_unique<AddNorm>(input, std::move(norm), output);
}

}  // namespace forerun
