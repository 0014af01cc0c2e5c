#include "sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "noise.h"
#include "support.h"

namespace forerun {
namespace {

using Candidate = SamplerScratch::Candidate;

constexpr auto kLikelier = [](const Candidate& a, const Candidate& b) { return a.logit > b.logit; };

// Lists, in scratch.tokens, at least the `wanted` largest finite logits, and few more if it can.
int select_largest(const Kernels& kernels, const float* logits, int vocabulary, float largest,
                   int wanted, SamplerScratch& scratch) {
  for (float reach = 4; reach <= 64; reach *= 2) {
    const int found = kernels.select(logits, vocabulary, largest - reach, scratch.tokens.data());
    if (found >= wanted) return found;
  }
  return kernels.select(logits, vocabulary, -FLT_MAX, scratch.tokens.data());
}

// The logit of the last candidate needed, likeliest first, for their weights to reach `mass`.
float nucleus_edge(Candidate* first, Candidate* last, double mass) {
  while (last - first > 1) {
    Candidate* middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, kLikelier);
    double upper = 0;
    for (const Candidate* at = first; at != middle; ++at) upper += at->weight;
    if (upper >= mass) {
      last = middle;
    } else {
      mass -= upper;
      first = middle;
    }
  }
  return first->logit;
}

}  // namespace

void SamplerScratch::fit(int vocabulary) {
  logits.resize(vocabulary);
  tokens.resize(vocabulary);
  candidates.resize(vocabulary);
}

Sampler::Sampler(int vocabulary, SamplingSettings settings, std::span<const int> prompt)
    : vocabulary_(vocabulary), settings_(std::move(settings)) {
  require(vocabulary > 0, "empty vocabulary");
  const SamplingSettings& s = settings_;
  require(s.temperature >= 0 && s.top_k >= 0 && s.repetition_penalty > 0, "bad sampling setting");
  for (auto [token, bias] : s.logit_bias) {
    require(0 <= token && token < vocabulary, "biased token out of range");
  }
  if (s.repetition_penalty == 1 && s.frequency_penalty == 0 && s.presence_penalty == 0) return;
  counts_.resize(vocabulary);
  seen_.reserve(vocabulary);
  for (int token : prompt) {
    require(0 <= token && token < vocabulary, "prompt token out of range");
    if (!std::exchange(counts_[token].in_prompt, true)) seen_.push_back(token);
  }
}

void Sampler::push(int token) {
  require(0 <= token && token < vocabulary_, "token out of range");
  output_.push_back(token);
  if (counts_.empty()) return;
  if (counts_[token].generated++ == 0 && !counts_[token].in_prompt) seen_.push_back(token);
}

void Sampler::rewind(size_t length) {
  for (; output_.size() > length; output_.pop_back()) {
    if (counts_.empty()) continue;
    Count& count = counts_[output_.back()];
    if (--count.generated == 0 && !count.in_prompt) seen_.pop_back();
  }
}

const float* Sampler::adjust(const float* raw, const uint32_t* mask,
                             SamplerScratch& scratch) const {
  if (!mask && seen_.empty() && settings_.logit_bias.empty()) return raw;
  float* logits = scratch.logits.data();
  std::copy_n(raw, vocabulary_, logits);
  for (int token = 0; mask && token < vocabulary_; ++token) {
    if (!(mask[token / 32] >> token % 32 & 1)) logits[token] = -INFINITY;
  }
  for (auto [token, bias] : settings_.logit_bias) logits[token] += bias;
  for (int token : seen_) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / settings_.repetition_penalty : logit * settings_.repetition_penalty;
    if (const int generated = counts_[token].generated) {
      logit -= settings_.frequency_penalty * float(generated);
      logit -= settings_.presence_penalty;
    }
  }
  return logits;
}

// Each filter keeps the tokens at or above some logit, so ties stay in together.
float Sampler::lowest_kept(const Kernels& kernels, const float* logits, float largest,
                           SamplerScratch& scratch) const {
  const SamplingSettings& s = settings_;
  const float coldness = 1 / s.temperature;
  Candidate* candidates = scratch.candidates.data();
  const auto weigh = [&](int count) {
    double total = 0;
    for (int i = 0; i < count; ++i) {
      const float logit = logits[scratch.tokens[i]];
      candidates[i] = {logit, std::exp((logit - largest) * coldness)};
      total += candidates[i].weight;
    }
    return total;
  };

  float floor = -FLT_MAX;
  if (s.top_k > 0 && s.top_k < vocabulary_) {
    const int found = select_largest(kernels, logits, vocabulary_, largest, s.top_k, scratch);
    for (int i = 0; i < found; ++i) candidates[i].logit = logits[scratch.tokens[i]];
    Candidate* last_kept = candidates + std::min(found, s.top_k) - 1;
    std::nth_element(candidates, last_kept, candidates + found, kLikelier);
    floor = last_kept->logit;
  }
  if (s.top_p < 1 && floor > -FLT_MAX) {
    const int count = kernels.select(logits, vocabulary_, floor, scratch.tokens.data());
    floor = nucleus_edge(candidates, candidates + count, s.top_p * weigh(count));
  } else if (s.top_p < 1) {
    // Look ever further below the best token, until the tokens in view hold the nucleus.
    const double mass = s.top_p * kernels.exp_sum(logits, vocabulary_, largest, coldness);
    for (float reach = 4; reach <= 32; reach += 2) {
      const float edge = std::max(-FLT_MAX, largest - reach * s.temperature);
      const int count = kernels.select(logits, vocabulary_, edge, scratch.tokens.data());
      if (weigh(count) < mass) continue;
      floor = nucleus_edge(candidates, candidates + count, mass);
      break;
    }
  }
  if (s.min_p > 0) floor = std::max(floor, largest + s.temperature * std::log(s.min_p));
  return floor;
}

// Gumbel-max: the largest of logit / temperature + noise is a fair draw.
int Sampler::draw(const Kernels& kernels, const float* logits, float largest, float floor,
                  SamplerScratch& scratch) const {
  const uint64_t key = noise_key(settings_.stream, output_.size());
  int winner = greedy_token(kernels, logits, vocabulary_, scratch);
  float best = gumbel(noise_hash(key, winner));
  // Tokens further below than the noise reaches cannot win.
  floor = std::max(floor, largest - (kLargestNoise - best) * settings_.temperature);
  const int count = kernels.select(logits, vocabulary_, floor, scratch.tokens.data());
  const float coldness = 1 / settings_.temperature;
  for (int token : std::span(scratch.tokens.data(), count)) {
    const float scaled = (logits[token] - largest) * coldness;
    const uint32_t hash = noise_hash(key, token);
    if (scaled + gumbel_ceiling(hash) <= best) continue;
    if (const float score = scaled + gumbel(hash); score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

int Sampler::choose(const Kernels& kernels, const float* raw, const uint32_t* mask,
                    SamplerScratch& scratch) const {
  const float* logits = adjust(raw, mask, scratch);
  // A temperature too small to divide by is greedy.
  if (settings_.temperature < FLT_MIN) return greedy_token(kernels, logits, vocabulary_, scratch);
  const float largest = kernels.maximum(logits, vocabulary_);
  if (!std::isfinite(largest)) return -1;
  return draw(kernels, logits, largest, lowest_kept(kernels, logits, largest, scratch), scratch);
}

int greedy_token(const Kernels& kernels, const float* logits, int vocabulary,
                 SamplerScratch& scratch) {
  const float largest = kernels.maximum(logits, vocabulary);
  if (!std::isfinite(largest)) return -1;
  kernels.select(logits, vocabulary, largest, scratch.tokens.data());
  return scratch.tokens[0];
}

Logprob logprob_of(const Kernels& kernels, const float* logits, int vocabulary, int token, int top,
                   SamplerScratch& scratch) {
  const float largest = kernels.maximum(logits, vocabulary);
  const double log_total = std::log(kernels.exp_sum(logits, vocabulary, largest, 1.0f));
  const auto logprob = [&](int of) { return float(double(logits[of]) - largest - log_total); };
  Logprob result{logprob(token), {}};
  if (top == 0) return result;
  const int found = select_largest(kernels, logits, vocabulary, largest, top, scratch);
  int* tokens = scratch.tokens.data();
  top = std::min(top, found);
  std::partial_sort(tokens, tokens + top, tokens + found, [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  for (int i = 0; i < top; ++i) result.top.emplace_back(tokens[i], logprob(tokens[i]));
  return result;
}

}  // namespace forerun
