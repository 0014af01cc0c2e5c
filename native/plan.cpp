#include "plan.h"

#include <algorithm>
#include <chrono>
#include <climits>

namespace forerun {

Plan::Plan(const Kernels& kernels, Team& team, std::vector<KvCache*> caches, States states)
    : context_{kernels, team, std::move(caches), states, {}, {}, {}, {}, {}},
      scratch_(team.size()) {
  for (const KvCache* cache : context_.caches) require(cache, "no such cache");
}

Tensor& Plan::add_tensor(int width, RowSet rows) {
  require(0 < width && width < 1 << 28, "bad tensor width");
  return tensors_.emplace_back(Tensor{width, rows, {}});
}

Rotary& Plan::add_rotary(std::vector<float> frequencies, float magnitude, int shift,
                         std::vector<int> axes, int parts) {
  add(std::make_unique<Rotary>(std::move(frequencies), magnitude, shift, std::move(axes), parts));
  return static_cast<Rotary&>(*ops_.back());
}

void Plan::add(std::unique_ptr<Op> op) {
  ops_.push_back(std::move(op));
  if (ops_.back()->has_cache()) caching_ops_.push_back(ops_.back().get());
}

void Plan::finish(Tensor& logits, Tensor* hidden_states, Tensor* sampled_states) {
  require(logits.rows == RowSet::logits &&
              (!hidden_states || hidden_states->rows == RowSet::hidden_states) &&
              (!sampled_states || sampled_states->rows == RowSet::logits),
          "a result has the wrong rows");
  logits_ = &logits;
  hidden_states_ = hidden_states;
  sampled_states_ = sampled_states;
  for (SamplerScratch& scratch : scratch_) scratch.fit(logits_->width);
}

std::span<const float> Plan::result(RowSet set, int row) {
  Tensor* tensor = set == RowSet::logits ? logits_ : hidden_states_;
  require(
      has_results_ && tensor && tensor->rows == set && 0 <= row && row < context_.rows.count(set),
      "no such row of results");
  return {tensor->row(row), size_t(tensor->width)};
}

std::span<const float> Plan::sampled_state(int row) {
  require(has_results_ && sampled_states_ && 0 <= row && row < context_.row_count(*logits_),
          "no such row of results");
  return {sampled_states_->row(row), size_t(sampled_states_->width)};
}

void Plan::add_rows(const Span& span, int vocab_size) {
  require(-1 <= span.adapter && span.adapter < adapters_, "no such adapter");
  context_.rows.add(span, vocab_size, context_.caches);
}

void Plan::make_room() {
  for (KvCache* cache : context_.caches) cache->reserve_scratch(context_.rows.scratch_slots);
  for (Tensor& tensor : tensors_) grow(tensor.data, context_.row_count(tensor) * tensor.stride());
}

void Plan::lay_out(const std::vector<Span>& spans) {
  require(!context_.states.floats, "a plan with recurrent states can only be run");
  has_results_ = false;
  context_.rows = {};
  for (const Span& span : spans) add_rows(span, INT_MAX);
  make_room();
}

bool Plan::encode(const std::vector<Span>& spans) {
  lay_out(spans);
  const Team::Turn turn(context_.team);
  for (const auto& op : ops_) {
    if (interrupted_) return false;
    op->run(context_);
  }
  return true;
}

Context& Plan::catch_up(const std::vector<Span>& spans) {
  lay_out(spans);
  const Team::Turn turn(context_.team);
  while (caught_up_ < ops_.size()) ops_[caught_up_++]->run(context_);
  return context_;
}

std::optional<std::vector<Outcome>> Plan::run(const std::vector<Span>& spans) {
  require(logits_, "the plan is not complete");
  has_results_ = false;
  Rows& rows = context_.rows = {};
  std::vector<Outcome> outcomes(spans.size());
  const bool has_states = context_.states.floats > 0;
  bool may_give_up = !has_states;
  for (size_t i = 0; i < spans.size(); ++i) {
    for (size_t j = 0; spans[i].sampler && j < i; ++j) {
      require(spans[i].sampler != spans[j].sampler, "two spans share a sampler");
    }
    if (has_states) {
      require(0 <= spans[i].state && spans[i].state < context_.states.slots, "state out of range");
      for (size_t j = 0; j < i; ++j)
        require(spans[i].state != spans[j].state, "two spans share a state");
      may_give_up |= spans[i].tokens.size() > 1;
    }
    const bool wants_states = spans[i].want == Want::hidden_states;
    outcomes[i].first_output = rows.count(wants_states ? RowSet::hidden_states : RowSet::logits);
    add_rows(spans[i], logits_->width);
  }
  make_room();
  const Team::Turn turn(context_.team);
  for (const auto& op : ops_) {
    if (interrupted_ && may_give_up) return std::nullopt;
    op->run(context_);
  }
  has_results_ = true;
  conclude(spans, outcomes);
  return outcomes;
}

void Plan::conclude(const std::vector<Span>& spans, std::vector<Outcome>& outcomes) {
  // One task for each span that samples, and one for each scored row or lookahead window row.
  struct Task {
    int span, row;
  };
  std::vector<Task> tasks;
  for (int i = 0; i < int(spans.size()); ++i) {
    if (spans[i].sampler) tasks.push_back({i, -1});
    outcomes[i].lookahead_tokens.resize(spans[i].lookahead_rows);
    outcomes[i].logprobs.resize(spans[i].targets.size());
    for (int row = 0; row < spans[i].lookahead_rows + int(spans[i].targets.size()); ++row) {
      tasks.push_back({i, row});
    }
  }
  const int vocab_size = logits_->width;
  std::vector<std::vector<const Row*>> paths(spans.size());
  context_.team.run(int(tasks.size()), [&](int index, int thread) {
    const auto [i, row] = tasks[index];
    const Span& span = spans[i];
    Outcome& outcome = outcomes[i];
    if (row < 0) {
      sample(span, outcome, scratch_[thread], paths[i]);
    } else if (span.lookahead_rows) {
      const int output =
          outcome.first_output + 1 + int(span.guesses.size()) - span.lookahead_rows + row;
      outcome.lookahead_tokens[row] = std::max(
          0, greedy_token(context_.kernels, logits_->row(output), vocab_size, scratch_[thread]));
    } else {
      outcome.logprobs[row] =
          logprob_of(context_.kernels, logits_->row(outcome.first_output + row), vocab_size,
                     span.targets[row], std::max(0, span.top_logprobs), scratch_[thread]);
    }
  });

  std::vector<const Row*> accepted;
  for (const auto& path : paths) accepted.insert(accepted.end(), path.begin(), path.end());
  if (accepted.empty()) return;
  context_.team.run(int(caching_ops_.size()),
                    [&](int index, int) { caching_ops_[index]->commit(context_, accepted); });
}

// Samples as plain decoding would, for as long as each token turns out to have been guessed.
void Plan::sample(const Span& span, Outcome& outcome, SamplerScratch& scratch,
                  std::vector<const Row*>& accepted) {
  const int vocab_size = logits_->width,
            candidates = int(span.guesses.size()) - span.lookahead_rows;
  for (int node = -1;;) {
    const auto started = std::chrono::steady_clock::now();
    float* logits = logits_->row(outcome.first_output + 1 + node);
    const uint32_t* mask =
        span.masks.empty() ? nullptr : &span.masks[size_t(node + 1) * ceil_div(vocab_size, 32)];
    int token = span.sampler->choose(context_.kernels, logits, mask, scratch);
    outcome.broken = token < 0;
    if (outcome.broken) token = 0;
    span.sampler->push(token);
    outcome.tokens.push_back(token);
    outcome.sampled_rows.push_back(outcome.first_output + 1 + node);
    if (span.top_logprobs >= 0) {
      outcome.logprobs.push_back(
          logprob_of(context_.kernels, logits, vocab_size, token, span.top_logprobs, scratch));
    }
    outcome.sample_seconds +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();

    int child = node + 1;
    while (child < candidates && (span.parents[child] != node || span.guesses[child] != token)) {
      ++child;
    }
    if (child >= candidates || outcome.broken) break;
    node = child;
    const Rows& rows = context_.rows;
    accepted.push_back(&rows.all[rows.outputs[rows.logits[outcome.first_output + 1 + node]]]);
  }
  if (!sampled_states_) return;
  const std::span state = sampled_state(outcome.sampled_rows.back());
  span.sampler->hidden_state.assign(state.begin(), state.end());
}

}  // namespace forerun
