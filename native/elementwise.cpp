// Operations without weight matrices that combine the columns of each row.
#include <algorithm>
#include <cmath>

#include "ops.h"

namespace forerun {
namespace {

// Calls body(context, row) for each row of the output.
template <class Body>
std::unique_ptr<Op> for_rows_of(Tensor& output, Body body) {
  struct EachRow : Op {
    EachRow(Tensor& output, Body body) : output(output), body(body) {}
    void run(Context& context) override {
      context.for_each_row(context.row_count(output), [&](int row, int) { body(context, row); });
    }
    Tensor& output;
    Body body;
  };
  return std::make_unique<EachRow>(output, body);
}

bool has_shape(const Tensor& tensor, int64_t width, RowSet rows) {
  return tensor.width == width && tensor.rows == rows;
}

}  // namespace

std::unique_ptr<Op> activate_op(Tensor& input, Activation activation, Tensor* factor,
                                Tensor& output) {
  const bool is_one = factor && input.width == 1;
  require(has_shape(input, is_one ? 1 : output.width, output.rows) &&
              (!factor || (has_shape(*factor, output.width, output.rows) && factor != &output)),
          "bad shape for an activation");
  return for_rows_of(output, [=, &input, &output](Context& context, int row) {
    float* out = output.row(row);
    if (is_one) {
      alignas(64) float lanes[kPanel] = {input.row(row)[0]};
      context.kernels.activate(activation, lanes, nullptr, kPanel);
      for (int i = 0; i < output.width; ++i) out[i] = lanes[0] * factor->row(row)[i];
      return;
    }
    if (&input != &output) std::copy_n(input.row(row), output.stride(), out);
    context.kernels.activate(activation, out, factor ? factor->row(row) : nullptr,
                             int(output.stride()));
    std::fill(out + output.width, out + output.stride(), 0.0f);
  });
}

std::unique_ptr<Op> scale_op(Tensor& tensor, float factor) {
  return for_rows_of(tensor, [=, &tensor](Context&, int row) {
    float* x = tensor.row(row);
    for (int i = 0; i < tensor.width; ++i) x[i] *= factor;
  });
}

std::unique_ptr<Op> clamp_op(Tensor& tensor, float low, float high) {
  return for_rows_of(tensor, [=, &tensor](Context&, int row) {
    float* x = tensor.row(row);
    for (int i = 0; i < tensor.width; ++i) x[i] = std::min(std::max(x[i], low), high);
  });
}

std::unique_ptr<Op> columns_op(Tensor& input, int start, Tensor& output) {
  const bool narrows = input.rows == RowSet::all && output.rows == RowSet::outputs;
  require((narrows || input.rows == output.rows) && &input != &output && 0 <= start &&
              start <= input.width - output.width,
          "bad shape for the columns");
  return for_rows_of(output, [=, &input, &output](Context& context, int row) {
    const float* from = input.row(narrows ? context.rows.outputs[row] : row);
    std::copy_n(from + start, output.width, output.row(row));
  });
}

std::unique_ptr<Op> join_op(std::vector<Tensor*> parts, Tensor& output) {
  int64_t width = 0;
  for (const Tensor* part : parts) {
    require(part && part != &output && part->rows == output.rows, "bad part to join");
    width += part->width;
  }
  require(width == output.width, "bad shape for the joined parts");
  return for_rows_of(output, [=, &output](Context&, int row) {
    float* out = output.row(row);
    for (Tensor* part : parts) out = std::copy_n(part->row(row), part->width, out);
  });
}

std::unique_ptr<Op> spread_op(Tensor& input, Tensor* weights, float scale, Tensor& output,
                              bool add) {
  const int width = input.width, count = output.width / width;
  require(has_shape(output, int64_t(count) * width, input.rows) && &input != &output &&
              (!weights || (has_shape(*weights, count, input.rows) && weights != &output)),
          "bad shape for the streams");
  return for_rows_of(output, [=, &input, &output](Context&, int row) {
    const float* __restrict x = input.row(row);
    for (int stream = 0; stream < count; ++stream) {
      const float weight = weights ? weights->row(row)[stream] * scale : scale;
      float* __restrict out = output.row(row) + stream * width;
      for (int i = 0; i < width; ++i) out[i] = (add ? out[i] : 0.0f) + x[i] * weight;
    }
  });
}

std::unique_ptr<Op> mean_of_streams_op(Tensor& input, Tensor& output) {
  const int width = output.width, count = input.width / width;
  require(has_shape(input, int64_t(count) * width, output.rows) && &input != &output,
          "bad shape for the streams");
  return for_rows_of(output, [=, &input, &output](Context&, int row) {
    const float* __restrict x = input.row(row);
    float* __restrict out = output.row(row);
    std::copy_n(x, width, out);
    for (int stream = 1; stream < count; ++stream) {
      for (int i = 0; i < width; ++i) out[i] += x[stream * width + i];
    }
    for (int i = 0; i < width; ++i) out[i] /= float(count);
  });
}

std::unique_ptr<Op> match_streams_op(Tensor& keys, Tensor& queries, Tensor& output) {
  const int count = output.width, width = keys.width / count;
  require(has_shape(keys, int64_t(count) * width, output.rows) &&
              has_shape(queries, keys.width, output.rows) && &keys != &output &&
              &queries != &output,
          "bad shape for the streams");
  return for_rows_of(output, [=, &keys, &queries, &output](Context&, int row) {
    const float *key = keys.row(row), *query = queries.row(row);
    for (int stream = 0; stream < count; ++stream) {
      double dot = 0;
      for (int i = stream * width; i < (stream + 1) * width; ++i) dot += key[i] * query[i];
      const double size = std::sqrt(std::max(std::abs(dot) / std::sqrt(double(width)), 1e-6));
      output.row(row)[stream] = float(dot == 0 ? 0 : std::copysign(size, dot));
    }
  });
}

}  // namespace forerun
