// A recorded forward pass, replayed once per step.
#pragma once

#include <atomic>
#include <deque>

#include "ops.h"

namespace forerun {

// The team, the caches, the states and the weights belong to the caller and must outlive the plan.
class Plan {
 public:
  Plan(const Kernels& kernels, Team& team, std::vector<KvCache*> caches, States states = {});

  // Recording: the plan owns its tensors and operations, and runs the operations in order.
  Tensor& add_tensor(int width, RowSet rows);
  Rotary& add_rotary(std::vector<float> frequencies, float magnitude, int shift = 0,
                     std::vector<int> axes = {}, int parts = 1);
  void add(std::unique_ptr<Op> op);
  // `hidden_states` may be null, if no span will want them.
  // `sampled_states` has those of the rows with logits, and is null if nothing wants them.
  void finish(Tensor& logits, Tensor* hidden_states, Tensor* sampled_states = nullptr);
  // Spans may then name the adapters with numbers below this.
  void allow_adapters(int count) { adapters_ = count; }
  const Context& context() const { return context_; }

  // Runs the spans, samples, and has the operations commit the accepted guesses.
  // Returns nothing if it was interrupted: the spans' rows are then only partly written.
  std::optional<std::vector<Outcome>> run(const std::vector<Span>& spans);
  // From any thread: while set, run() gives up at the next operation. With recurrent states,
  // a step that only decodes is finished instead: it is short, and the states would be lost.
  void set_interrupted(bool interrupted) { interrupted_ = interrupted; }

  // For an encoder: runs the operations, and leaves the results in their tensors.
  // Returns false if it was interrupted.
  bool encode(const std::vector<Span>& spans);

  // For calibration: runs the operations recorded since the last call, on the same spans each time.
  // Tensors then hold what those operations made.
  Context& catch_up(const std::vector<Span>& spans);

  // For a draft head: makes room for these rows, calls `fill`, and runs the operations.
  template <class Fill>
  Context& run_rows(Rows rows, const Fill& fill) {
    context_.rows = std::move(rows);
    make_room();
    fill();
    for (const auto& op : ops_) op->run(context_);
    return context_;
  }

  // A row of the last step's logits or hidden states.
  std::span<const float> result(RowSet set, int row);
  // The hidden state behind a row of its logits.
  std::span<const float> sampled_state(int row);

 private:
  void lay_out(const std::vector<Span>& spans);
  void add_rows(const Span& span, int vocab_size);
  void make_room();
  void sample(const Span& span, Outcome& outcome, SamplerScratch& scratch,
              std::vector<const Row*>& accepted);
  void conclude(const std::vector<Span>& spans, std::vector<Outcome>& outcomes);

  Context context_;
  std::deque<Tensor> tensors_;  // a deque, since operations keep references
  std::vector<std::unique_ptr<Op>> ops_;
  std::vector<Op*> caching_ops_;
  std::vector<SamplerScratch> scratch_;  // by thread
  Tensor *logits_ = nullptr, *hidden_states_ = nullptr, *sampled_states_ = nullptr;
  bool has_results_ = false;
  size_t caught_up_ = 0;
  int adapters_ = 0;
  std::atomic<bool> interrupted_{false};
};

}  // namespace forerun
