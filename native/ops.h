// The fused operations that a forward pass is recorded in.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kv_cache.h"
#include "pool.h"
#include "source.h"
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

// The recurrent states of all sequences. Their memory belongs to the caller.
struct States {
  float* data = nullptr;
  size_t floats = 0;  // of each
  int slots = 0;

  float* of(const Span& span) const { return data + span.state * floats; }
  void require_part(size_t offset, size_t size) const {
    require(offset <= floats && size <= floats - offset, "a part lies outside the state");
  }
};

// What a mixture of experts works in. A choice is row * (experts used) + rank.
struct ExpertScratch {
  struct Group {
    int expert, first, count;  // a run of `sorted`
  };
  std::vector<int> chosen;     // the expert of each choice
  std::vector<float> weights;  // of each choice
  std::vector<float> keys;
  std::vector<int> sorted;  // the choices, by expert
  std::vector<int> starts;
  std::vector<Group> groups;
  Buffer<float> inputs, hidden;
  Buffer<ActivationBlock> input_blocks, hidden_blocks;
  Buffer<float> results;  // of each choice
};

// What the adapters of one projection work in.
struct LoraScratch {
  struct Task {
    const Matrix* a;
    int panel, first_row, rows, offset;
  };
  std::vector<int> adapters;  // of each row
  std::vector<Task> tasks;
  Buffer<float> reduced;  // A x, for each row and each A of its adapter
};

// What operations share while a step runs.
struct Context {
  const Kernels& kernels;
  Team& team;
  const std::vector<KvCache*> caches;  // one for each group
  const States states;
  Rows rows;

  KvCache& cache(int group) const {
    require(0 <= group && group < int(caches.size()), "no such group");
    return *caches[group];
  }

  int row_count(const Tensor& tensor) const { return rows.count(tensor.rows); }
  // Where a row of a tensor is in `rows.all`.
  int index_of(const Tensor& tensor, int row) const {
    if (tensor.rows == RowSet::all) return row;
    return rows.outputs[tensor.rows == RowSet::outputs ? row : rows.of(tensor.rows)[row]];
  }

  // Calls body(row, thread), for light work on each of `count` rows.
  template <class Body>
  void for_each_row(int count, const Body& body) {
    constexpr int kRowsPerTask = 8;
    team.run(ceil_div(count, kRowsPerTask), [&](int task, int thread) {
      const int end = lesser(count, (task + 1) * kRowsPerTask);
      for (int row = task * kRowsPerTask; row < end; ++row) body(row, thread);
    });
  }

  // Scratch that any operation may overwrite.
  Buffer<float> floats;
  Buffer<ActivationBlock> blocks;
  Buffer<Half> halves;
  ExpertScratch experts;
  Buffer<QueryBlock> query_blocks = {};
  LoraScratch lora = {};
};

// Constructors check shapes; run() then trusts them. _models/ops.py has each one's arithmetic.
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

// What a LoRA adapter adds to a matrix: scale * b a. Only `a` may be quantised.
struct LowRank {
  Matrix a, b;
  float scale;
};
using Adapters = std::vector<std::optional<LowRank>>;  // by the number that a span gives

struct Linear {
  Matrix matrix;
  std::vector<float> bias;  // may be empty
  Adapters adapters = {};
};

// What happens to a product on its way to the output, in this order.
struct Finish {
  float scale = 1;
  float cap = 0;     // zero: none
  bool add = false;  // add to the output instead of overwriting it
};

// Each row's token looked up and scaled, plus its position's row if there is such a table.
// With `previous`, the token before it. An adapter's `a` has a row for each token.
std::unique_ptr<Op> embed_op(const Matrix& table, float scale, std::optional<Matrix> positions,
                             Tensor& output, bool previous = false, Adapters adapters = {});

// Replaces each row for which floats were supplied with those from column `start`, or adds them.
std::unique_ptr<Op> supply_op(int start, Tensor& tensor, bool add);

// Copies the rows of the output's RowSet, which is the input's set or the next smaller one.
std::unique_ptr<Op> select_rows_op(Tensor& input, Tensor& output);

// output = norm(input); or with `add`, output += norm(input). Each run of `size` columns is
// normalised alone, with weights for one run or for all. A size of zero is the whole row.
std::unique_ptr<Op> norm_op(Tensor& input, Norm norm, Tensor& output, bool add, int size = 0);

// The factor may be null. The output may be the input.
std::unique_ptr<Op> activate_op(Tensor& input, Activation activation, Tensor* factor,
                                Tensor& output);
std::unique_ptr<Op> scale_op(Tensor& tensor, float factor);
std::unique_ptr<Op> clamp_op(Tensor& tensor, float low, float high);
std::unique_ptr<Op> columns_op(Tensor& input, int start, Tensor& output);
std::unique_ptr<Op> join_op(std::vector<Tensor*> parts, Tensor& output);

// The widths of the tensors give the number of streams. The weights may be null.
std::unique_ptr<Op> spread_op(Tensor& input, Tensor* weights, float scale, Tensor& output,
                              bool add);
std::unique_ptr<Op> mean_of_streams_op(Tensor& input, Tensor& output);
std::unique_ptr<Op> match_streams_op(Tensor& keys, Tensor& queries, Tensor& output);

// Rows as a file holds them, in pieces of which all but the last are equally long; or packed.
class Table {
 public:
  Table(std::vector<std::span<const uint8_t>> pieces, Source source, int columns);
  explicit Table(const Matrix& matrix);
  void read(int64_t row, float* out) const;

  const int columns;
  int64_t rows = 0;

 private:
  std::vector<std::span<const uint8_t>> pieces_;
  Source source_ = Source::f32;
  size_t row_bytes_ = 0;
  std::optional<Matrix> packed_;
};

struct Ngrams {
  size_t state;  // the offset of its part
  std::vector<uint64_t> multipliers, sizes, offsets;
  int boundary;
};

std::unique_ptr<Op> look_up_op(Table table, float scale, Tensor& output);
std::unique_ptr<Op> look_up_ngrams_op(const Context& context, Table table, Ngrams ngrams,
                                      Tensor& output);

// Normalises the input and multiplies it by each matrix.
std::unique_ptr<Op> project_op(Tensor& input, std::optional<Norm> norm, std::vector<Linear> linears,
                               std::vector<Tensor*> outputs, Finish finish);

// activation(gate x) * (up x), or activation(up x) without a gate, of the normalised input.
std::unique_ptr<Op> ffn_up_op(Tensor& input, std::optional<Norm> norm, std::optional<Linear> gate,
                              Linear up, Activation activation, Tensor& output);

// In each matrix, every expert's rows are padded to whole panels. In the biases they are not.
struct Experts {
  Linear gate, up, down;
  Activation activation;
  float alpha, limit;  // of a clamped SwiGLU; a limit of zero: none
};

struct Routing {
  int used;
  bool sigmoid, normalized;
  float scale;
  std::vector<float> choice_bias, expert_scales;  // may be empty
};

// `scores` has a column for each expert. The output may be the input.
std::unique_ptr<Op> experts_op(Tensor& input, std::optional<Norm> norm, Tensor& scores,
                               const Experts& experts, Routing routing, Tensor& output, bool add);

struct Convolution {
  size_t state;  // the offset of its part
  int taps, dilation;
  std::vector<float> weight;  // [column][tap]; empty for the taps' mean
  std::vector<float> bias;    // may be empty
  Activation activation;
};

std::unique_ptr<Op> convolve_op(const Context& context, Convolution convolution, Tensor& input,
                                Tensor& output);

struct DeltaRule {
  size_t state;  // the offset of its part
  int key_heads, value_heads, key_dim, value_dim;
  bool tiled;
  std::vector<float> rates;
  bool log_rates;
  std::vector<float> time_step_bias;
};

std::unique_ptr<Op> delta_rule_op(const Context& context, DeltaRule rule, Tensor& qkv, Tensor& beta,
                                  Tensor& alpha, Tensor& output);

// Rotation angles for the rows of a step, shared by the layers that use them.
struct Rotary : Op {
  Rotary(std::vector<float> frequencies, float magnitude, int shift, std::vector<int> axes,
         int parts);
  void run(Context& context) override;

  bool fits(int head_dim) const { return int(frequencies.size()) * 2 <= head_dim; }
  // Rotates one head of the row with this index, in place.
  void turn(float* head, int row) const;

  // _models/rope.py explains these. No frequencies mean no rope.
  const std::vector<float> frequencies;
  const float magnitude;
  const int shift;  // added to each position
  const std::vector<int> axes;
  const int parts;
  Buffer<float> table;  // [row][cosines, sines]
};

struct Attention {
  int group, layer;  // the cache group, and the layer within that group
  float scale;
  float cap;                                 // zero: none
  std::optional<Norm> query_norm, key_norm;  // over each head, before rotating
  std::optional<Norm> value_norm = {};
  std::vector<float> sinks = {};  // may be empty
  float temperature_scale = 0;
  int temperature_length = 1;
  // From select_blocks_op, with its block size; or null.
  Tensor* selection = nullptr;
  int block_size = 0;
  int ahead = -1;  // the most slots after its own that a row sees; negative: all below its bound
};

// Changes its inputs in place, stores keys and values, and attends. If those two are null, it reads
// what an earlier operation stored.
std::unique_ptr<Op> attend_op(const Context& context, Attention attention, const Rotary& rotary,
                              Tensor& queries, Tensor* keys, Tensor* values, Tensor& output);

struct Indexer {
  int group, layer;
  Norm query_norm, key_norm;
  int block_size;
};

// Changes its inputs in place. The output is as wide as the number of blocks to choose.
std::unique_ptr<Op> select_blocks_op(const Context& context, Indexer indexer,
                                     const Rotary& query_rotary, const Rotary& key_rotary,
                                     Tensor& queries, Tensor& keys, Tensor& output);

}  // namespace forerun
