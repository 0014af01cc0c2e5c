// Operations that treat each row alone.
#include <algorithm>

#include "lora.h"
#include "pack.h"

namespace forerun {
namespace {

struct Embed : Op {
  Embed(const Matrix& table, float scale, std::optional<Matrix> positions, Tensor& output,
        bool previous, Adapters adapters_in)
      : table(table),
        adapters(std::move(adapters_in)),
        scale(scale),
        positions(positions),
        output(output),
        token(previous ? &Row::previous_token : &Row::token) {
    require(output.width == table.columns && output.rows == RowSet::all &&
                (!positions || positions->columns == table.columns),
            "bad embedding shape");
    check_embedding_adapters(adapters, table);
    room_floats = output.stride();
    for (const auto& factors : adapters) {
      if (factors) room_floats = std::max(room_floats, size_t(factors->a.columns));
    }
  }

  void run(Context& context) override {
    const std::vector<Row>& rows = context.rows.all;
    for (const Row& row : rows) {
      require(row.*token < table.rows, "token out of range");
      require(!positions || row.position < positions->rows, "position out of range");
    }
    float* room = grow(context.floats, context.team.size() * room_floats);
    context.team.run(int(rows.size()), [&](int row, int thread) {
      float *x = output.row(row), *place = room + thread * room_floats;
      unpack_row(table, rows[row].*token, x);
      if (const size_t number = rows[row].span->adapter;
          number < adapters.size() && adapters[number]) {
        adapt_embedding(context.kernels, *adapters[number], rows[row].*token, place, x);
      }
      for (int i = 0; i < output.width; ++i) x[i] *= scale;
      std::fill(x + output.width, x + output.stride(), 0.0f);
      if (!positions) return;
      unpack_row(*positions, rows[row].position, place);
      for (int i = 0; i < output.width; ++i) x[i] += place[i];
    });
  }

  Matrix table;
  Adapters adapters;
  size_t room_floats;  // for each thread
  float scale;
  std::optional<Matrix> positions;
  Tensor& output;
  int Row::* token;
};

struct Supply : Op {
  Supply(int start, Tensor& tensor, bool add) : start(start), tensor(tensor), add(add) {
    require(start >= 0 && (tensor.rows == RowSet::all || tensor.rows == RowSet::outputs),
            "bad shape for the supplied rows");
  }

  void run(Context& context) override {
    bool any = false;
    for (const Row& row : context.rows.all) {
      require(row.supplied.empty() || size_t(start) + tensor.width <= row.supplied.size(),
              "the supplied rows are too narrow");
      any |= !row.supplied.empty();
    }
    context.for_each_row(any ? context.row_count(tensor) : 0, [&](int row, int) {
      const std::span supplied = context.rows.all[context.index_of(tensor, row)].supplied;
      if (supplied.empty()) return;
      const float* __restrict from = supplied.data() + start;
      float* __restrict x = tensor.row(row);
      for (int i = 0; i < tensor.width; ++i) x[i] = add ? x[i] + from[i] : from[i];
    });
  }

  int start;
  Tensor& tensor;
  bool add;
};

struct SelectRows : Op {
  SelectRows(Tensor& input, Tensor& output) : input(input), output(output) {
    const RowSet wider = output.rows == RowSet::outputs ? RowSet::all : RowSet::outputs;
    const bool narrows = output.rows != RowSet::all && input.rows == wider;
    require(
        input.width == output.width && &input != &output && (narrows || input.rows == output.rows),
        "bad shape for the selected rows");
  }

  void run(Context& context) override {
    for (int row = 0; row < context.row_count(output); ++row) {
      const int source = input.rows == output.rows ? row : context.rows.of(output.rows)[row];
      std::copy_n(input.row(source), input.stride(), output.row(row));
    }
  }

  Tensor &input, &output;
};

struct Normalize : Op {
  Normalize(Tensor& input, Norm norm_in, Tensor& output, bool add, int size_in)
      : input(input),
        norm(std::move(norm_in)),
        output(output),
        add(add),
        size(size_in ? size_in : input.width) {
    is_shared = int(norm.weight.size()) == size;
    norm.require_width(is_shared ? size : input.width);
    require(size > 0 && input.width % size == 0 && input.width == output.width &&
                input.rows == output.rows,
            "bad shape for a norm");
  }

  void run(Context& context) override {
    float* room = grow(context.floats, context.team.size() * input.stride());
    context.for_each_row(context.row_count(input), [&](int row, int thread) {
      float *out = output.row(row), *normed = add ? room + thread * input.stride() : out;
      for (int first = 0; first < input.width; first += size) {
        NormView view = norm.view();
        if (!is_shared) view.weight += first;
        if (!is_shared && view.bias) view.bias += first;
        context.kernels.normalize(input.row(row) + first, view, size, normed + first);
      }
      for (int i = 0; add && i < input.width; ++i) out[i] += normed[i];
    });
  }

  Tensor& input;
  Norm norm;
  Tensor& output;
  bool add;
  int size;
  bool is_shared;  // each run of columns has the same weights
};

}  // namespace

std::unique_ptr<Op> embed_op(const Matrix& table, float scale, std::optional<Matrix> positions,
                             Tensor& output, bool previous, Adapters adapters) {
  return std::make_unique<Embed>(table, scale, positions, output, previous, std::move(adapters));
}

std::unique_ptr<Op> supply_op(int start, Tensor& tensor, bool add) {
  return std::make_unique<Supply>(start, tensor, add);
}

std::unique_ptr<Op> select_rows_op(Tensor& input, Tensor& output) {
  return std::make_unique<SelectRows>(input, output);
}

std::unique_ptr<Op> norm_op(Tensor& input, Norm norm, Tensor& output, bool add, int size) {
  return std::make_unique<Normalize>(input, std::move(norm), output, add, size);
}

}  // namespace forerun
