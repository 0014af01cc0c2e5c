// The fused operations that a forward pass is recorded in.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kv_cache.h"
#include "pool.h"
#include "step.h"

namespace forerun {

// Floats for each row of a step, padded with zeros to whole blocks.
struct Tensor {
  int width;
  RowSet rows;
  Buffer<float> data;

  size_t stride() const { return round_up(width, kBlock); }
  float* row(int index) { return data.data() + index * stride(); }
};

// What operations share while a step runs.
struct Context {
  const Kernels& kernels;
  Team& team;
  const std::vector<KvCache*> caches;  // one for each group
  Rows rows;

  int row_count(const Tensor& tensor) const { return rows.count(tensor.rows); }

  // Scratch that any operation may overwrite.
  Buffer<float> floats;
  Buffer<ActivationBlock> blocks;
  Buffer<Half> halves;
};

// Constructors check shapes; run() then trusts them.
struct Op {
  virtual ~Op() = default;
  virtual void run(Context& context) = 0;

  // An operation that keeps a cache is told, after sampling, which guesses were accepted: it has to
  // make them part of their sequences. The rows are in order. Operations commit in parallel.
  virtual bool has_cache() const { return false; }
  virtual void commit(const Context&, std::span<const Row* const>) {}
};

struct Norm {
  std::vector<float> weight;
  std::vector<float> bias;  // may be empty
  float epsilon;
  bool centred;

  void require_width(int width) const {
    require(int(weight.size()) == width && (bias.empty() || bias.size() == weight.size()),
            "bad norm shape");
  }
  NormView view() const {
    return {weight.data(), bias.empty() ? nullptr : bias.data(), epsilon, centred};
  }
};

struct Linear {
  Matrix matrix;
  std::vector<float> bias;  // may be empty
};

// What happens to a product on its way to the output, in this order.
struct Finish {
  float scale = 1;
  float cap = 0;     // zero: none
  bool add = false;  // add to the output instead of overwriting it
};

// Each row's token looked up and scaled, plus its position's row if there is such a table.
std::unique_ptr<Op> embed_op(const Matrix& table, float scale, std::optional<Matrix> positions,
                             Tensor& output);

// Copies the rows of the output's RowSet, which is the input's set or the next smaller one.
std::unique_ptr<Op> select_rows_op(Tensor& input, Tensor& output);

// output = norm(input); or with `add`, output += norm(input).
std::unique_ptr<Op> norm_op(Tensor& input, Norm norm, Tensor& output, bool add);

// Normalises the input and multiplies it by each matrix.
std::unique_ptr<Op> project_op(Tensor& input, std::optional<Norm> norm, std::vector<Linear> linears,
                               std::vector<Tensor*> outputs, Finish finish);

// activation(gate x) * (up x), or activation(up x) without a gate, of the normalised input.
std::unique_ptr<Op> ffn_up_op(Tensor& input, std::optional<Norm> norm, std::optional<Linear> gate,
                              Linear up, Activation activation, Tensor& output);

// Rotation angles for the rows of a step, shared by the layers that use them.
struct Rotary : Op {
  Rotary(std::vector<float> frequencies, float magnitude)
      : frequencies(std::move(frequencies)), magnitude(magnitude) {}
  void run(Context& context) override;

  // Dimension i is rotated with dimension i + frequencies.size(). Empty means no rope.
  const std::vector<float> frequencies;
  const float magnitude;
  Buffer<float> table;  // [row][cosines, sines]
};

struct Attention {
  int group, layer;  // the cache group, and the layer within that group
  float scale;
  float cap;                                 // zero: none
  std::optional<Norm> query_norm, key_norm;  // over each head, before rotating
};

// Rotates the queries and keys in place, stores keys and values, and attends.
std::unique_ptr<Op> attend_op(const Context& context, Attention attention, const Rotary& rotary,
                              Tensor& queries, Tensor& keys, Tensor& values, Tensor& output);

}  // namespace forerun
