// The gated delta rule: one sequential recurrence for prefill, decoding and replay.
//
// A span's chain changes its state in place. Guesses run on a copy of one head at a time, and their
// inputs are logged, so that the accepted ones can be replayed.
#include <algorithm>
#include <cmath>

#include "ops.h"
#include "scalar_math.h"

namespace forerun {
namespace {

constexpr int kBatch = 32;              // rows for which a strip of the state stays in the L1 cache
constexpr double kLeastLogDecay = -40;  // below this it counts as zero: subnormals are slow

class RunDeltaRule : public Op {
 public:
  RunDeltaRule(const Context& context, DeltaRule rule, Tensor& qkv, Tensor& beta, Tensor& alpha,
               Tensor& output)
      : rule_(std::move(rule)), qkv_(qkv), beta_(beta), alpha_(alpha), output_(output) {
    const int64_t heads = rule_.value_heads;
    require(rule_.key_heads > 0 && heads > 0 && heads % rule_.key_heads == 0 && rule_.key_dim > 0 &&
                rule_.value_dim > 0 && output.width == heads * rule_.value_dim &&
                qkv.width == 2 * int64_t(rule_.key_heads) * rule_.key_dim + output.width &&
                beta.width == heads && alpha.width == heads && int(rule_.rates.size()) == heads &&
                int(rule_.time_step_bias.size()) == heads,
            "bad shape for the delta rule");
    for (const Tensor* tensor : {&qkv, &beta, &alpha, &output}) {
      require(tensor->rows == RowSet::all, "the delta rule needs all rows");
    }
    require(&output != &beta && &output != &alpha, "bad shape for the delta rule");
    context.states.require_part(rule_.state, heads * head_floats());
    for (float& rate : rule_.rates) rate = rule_.log_rates ? float(-exp_of(rate)) : rate;
    key_weights_.assign(rule_.key_dim, 1 / std::sqrt(float(rule_.key_dim)));
    query_weights_.assign(rule_.key_dim, 1 / float(rule_.key_dim));
  }

  void run(Context& context) override {
    log_guesses(context);
    const size_t each = head_floats() + round_up(batch_floats(), kPanel);
    float* room = grow(context.floats, context.team.size() * each);
    const int heads = rule_.value_heads;
    context.team.run(int(context.rows.spans.size()) * heads, [&](int task, int thread) {
      const SpanRows& rows = context.rows.spans[task / heads];
      const Span& span = *context.rows.all[rows.first].span;
      float *state = state_of(context, span, task % heads), *copy = room + thread * each;
      if (span.start == 0) std::fill_n(state, head_floats(), 0.0f);
      Walk walk(*this, context, task % heads, state, copy + head_floats());
      for (int index = rows.first; index < rows.guesses; ++index) add_row(walk, index);
      walk.finish();
      walk.state = copy;
      for (int index = rows.guesses; index < rows.end; ++index) {
        if (const int parent = context.rows.all[index].parent;
            index == rows.guesses || parent != index - 1) {
          walk.finish();
          std::copy_n(state, head_floats(), copy);
          const Row& row = context.rows.all[index];
          for (int step = 0; step < row.path_length - 1; ++step) {
            add_logged(walk, context.rows.paths[row.path_start + step]);
          }
        }
        add_row(walk, index);
      }
      walk.finish();
    });
  }

  bool has_cache() const override { return true; }

  void commit(const Context& context, std::span<const Row* const> accepted) override {
    for (size_t first = 0, end = 0; first < accepted.size(); first = end) {
      const Span& span = *accepted[first]->span;
      while (end < accepted.size() && accepted[end]->span == &span) ++end;
      for (int head = 0; head < rule_.value_heads; ++head) {
        Walk walk(*this, context, head, state_of(context, span, head), commit_room_.data());
        for (size_t i = first; i < end; ++i) add_logged(walk, accepted[i]->scratch_slot);
        walk.finish();
      }
    }
  }

 private:
  // Takes one head's state through rows, a batch at a time.
  struct Walk {
    Walk(const RunDeltaRule& op, const Context& context, int head, float* state, float* room)
        : op(op), kernels(context.kernels), head(head), state(state), room(room) {}

    // `out` may be null.
    void add(const float* qkv, const float* beta, const float* alpha, float* out) {
      const DeltaRule& rule = op.rule_;
      const int size = rule.key_dim, keys = rule.key_heads * size;
      const int key_head =
          rule.tiled ? head % rule.key_heads : head / (rule.value_heads / rule.key_heads);
      float *query = room + count * 2 * size, *key = query + size;
      // An RMSNorm with these weights gives unit length, and also scales the query.
      const float epsilon = 1e-6f / float(size);
      kernels.normalize(qkv + key_head * size, {op.query_weights_.data(), nullptr, epsilon, false},
                        size, query);
      kernels.normalize(qkv + keys + key_head * size,
                        {op.key_weights_.data(), nullptr, epsilon, false}, size, key);
      const double log_decay =
          rule.rates[head] * softplus_of(alpha[head] + rule.time_step_bias[head]);
      batch[count++] = {query,
                        key,
                        qkv + 2 * keys + head * rule.value_dim,
                        log_decay < kLeastLogDecay ? 0.0f : float(exp_of(log_decay)),
                        float(sigmoid_of(beta[head])),
                        out ? out + head * rule.value_dim : nullptr};
      if (count == kBatch) finish();
    }

    void finish() {
      if (count) kernels.delta_rule(state, op.rule_.key_dim, op.rule_.value_dim, batch, count);
      count = 0;
    }

    const RunDeltaRule& op;
    const Kernels& kernels;
    const int head;
    float *state, *room;
    DeltaRow batch[kBatch];
    int count = 0;
  };

  size_t head_floats() const { return size_t(rule_.key_dim) * round_up(rule_.value_dim, kPanel); }
  int batch_floats() const { return kBatch * 2 * rule_.key_dim; }
  size_t log_floats() const { return qkv_.width + 2 * rule_.value_heads; }

  float* state_of(const Context& context, const Span& span, int head) const {
    return context.states.of(span) + rule_.state + head * head_floats();
  }

  void log_guesses(const Context& context) {
    if (!context.rows.scratch_slots) return;
    grow(log_, context.rows.scratch_slots * log_floats());
    grow(commit_room_, batch_floats());
    for (const SpanRows& rows : context.rows.spans) {
      for (int index = rows.guesses; index < rows.end; ++index) {
        float* to = &log_[context.rows.all[index].scratch_slot * log_floats()];
        for (Tensor* from : {&qkv_, &beta_, &alpha_})
          to = std::copy_n(from->row(index), from->width, to);
      }
    }
  }

  void add_row(Walk& walk, int index) {
    walk.add(qkv_.row(index), beta_.row(index), alpha_.row(index), output_.row(index));
  }

  void add_logged(Walk& walk, int scratch_slot) const {
    const float* qkv = &log_[scratch_slot * log_floats()];
    walk.add(qkv, qkv + qkv_.width, qkv + qkv_.width + rule_.value_heads, nullptr);
  }

  DeltaRule rule_;
  std::vector<float> query_weights_, key_weights_;
  Tensor &qkv_, &beta_, &alpha_, &output_;
  Buffer<float> log_;  // [scratch slot][qkv, beta, alpha]
  Buffer<float> commit_room_;
};

}  // namespace

std::unique_ptr<Op> delta_rule_op(const Context& context, DeltaRule rule, Tensor& qkv, Tensor& beta,
                                  Tensor& alpha, Tensor& output) {
  return std::make_unique<RunDeltaRule>(context, std::move(rule), qkv, beta, alpha, output);
}

}  // namespace forerun
