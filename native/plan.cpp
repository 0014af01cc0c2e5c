#include "plan.h"

#include <algorithm>
#include <chrono>
#include <climits>

namespace forerun {

Plan::Plan(const Kernels& kernels, Pool& pool, KvCache& cache)
    : context_{kernels, pool, cache, {}, {}, {}, {}}, scratch_(pool.size()) {}

Tensor& Plan::add_tensor(int width, bool outputs_only) {
  require(0 < width && width < 1 << 28, "bad tensor width");
  return tensors_.emplace_back(Tensor{width, outputs_only, {}});
}

Rotary& Plan::add_rotary(std::vector<float> frequencies, float magnitude) {
  add(std::make_unique<Rotary>(std::move(frequencies), magnitude));
  return static_cast<Rotary&>(*ops_.back());
}

void Plan::finish(Tensor& logits) {
  require(logits.outputs_only, "logits are for the output rows");
  logits_ = &logits;
  for (SamplerScratch& scratch : scratch_) scratch.fit(logits_->width);
}

std::span<const float> Plan::logits(int output) {
  require(0 <= output && output < finished_outputs_, "no such row of logits");
  return {logits_->row(output), size_t(logits_->width)};
}

void Plan::make_room() {
  context_.cache.reserve_scratch(context_.rows.scratch_slots);
  for (Tensor& tensor : tensors_) grow(tensor.data, context_.row_count(tensor) * tensor.stride());
}

Context& Plan::catch_up(const std::vector<Span>& spans) {
  context_.rows = {};
  for (const Span& span : spans) context_.rows.add(span, INT_MAX, context_.cache.pages);
  make_room();
  while (caught_up_ < ops_.size()) ops_[caught_up_++]->run(context_);
  return context_;
}

std::optional<std::vector<Outcome>> Plan::run(const std::vector<Span>& spans) {
  require(logits_, "the plan is not complete");
  finished_outputs_ = 0;
  Rows& rows = context_.rows = {};
  std::vector<Outcome> outcomes(spans.size());
  for (size_t i = 0; i < spans.size(); ++i) {
    for (size_t j = 0; spans[i].sampler && j < i; ++j) {
      require(spans[i].sampler != spans[j].sampler, "two spans share a sampler");
    }
    outcomes[i].first_output = int(rows.outputs.size());
    rows.add(spans[i], logits_->width, context_.cache.pages);
  }
  make_room();
  for (const auto& op : ops_) {
    if (interrupted_) return std::nullopt;
    op->run(context_);
  }
  finished_outputs_ = int(rows.outputs.size());
  conclude(spans, outcomes);
  return outcomes;
}

void Plan::conclude(const std::vector<Span>& spans, std::vector<Outcome>& outcomes) {
  // One job for each span that samples, and one for each row that stands alone.
  struct Job {
    int span, row;
  };
  std::vector<Job> jobs;
  for (int i = 0; i < int(spans.size()); ++i) {
    if (spans[i].sampler) jobs.push_back({i, -1});
    outcomes[i].lookahead_tokens.resize(spans[i].lookahead_rows);
    outcomes[i].logprobs.resize(spans[i].targets.size());
    for (int row = 0; row < spans[i].lookahead_rows + int(spans[i].targets.size()); ++row) {
      jobs.push_back({i, row});
    }
  }
  const int vocab_size = logits_->width;
  context_.pool.run(int(jobs.size()), [&](int index, int thread) {
    const auto [i, row] = jobs[index];
    const Span& span = spans[i];
    Outcome& outcome = outcomes[i];
    if (row < 0) {
      sample(span, outcome, scratch_[thread]);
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
}

// Samples as plain decoding would, for as long as each token turns out to have been guessed.
void Plan::sample(const Span& span, Outcome& outcome, SamplerScratch& scratch) {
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
    if (child >= candidates || outcome.broken) return;
    node = child;
    const Row& row = context_.rows.all[context_.rows.outputs[outcome.first_output + 1 + node]];
    KvCache& cache = context_.cache;
    cache.copy(cache.scratch(row.scratch_slot), cache.paged(row.pages, row.position));
  }
}

}  // namespace forerun
