#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "scalar_math.h"
#include "support.h"

namespace forerun {
namespace {

// C's macros for these go missing in some pairings of Clang with macOS's headers.
using Float = std::numeric_limits<float>;

constexpr size_t kMostRanked = 64;

// Lists in scratch.tokens the tokens of the `wanted` largest finite logits, and usually a few more.
int select_largest(const Kernels& kernels, const float* logits, int vocab_size, float largest,
                   int wanted, SamplerScratch& scratch) {
  for (float reach = 4; reach <= 64; reach *= 2) {
    const int found = kernels.select(logits, vocab_size, largest - reach, scratch.tokens.data());
    if (found >= wanted) return found;
  }
  return kernels.select(logits, vocab_size, Float::lowest(), scratch.tokens.data());
}

}  // namespace

void SamplerScratch::fit(int vocab_size) {
  logits.resize(vocab_size);
  tokens.resize(vocab_size);
  scores.resize(vocab_size);
  saved.resize(vocab_size);
}

Sampler::Sampler(int vocab_size, SamplingSettings settings, std::span<const int> prompt)
    : vocab_size_(vocab_size), settings_(std::move(settings)) {
  require(vocab_size > 0, "empty vocabulary");
  const SamplingSettings& s = settings_;
  require(s.temperature >= 0 && s.top_k >= 0 && s.repetition_penalty > 0, "bad sampling setting");
  for (auto [token, bias] : s.logit_bias) {
    require(0 <= token && token < vocab_size, "biased token out of range");
  }
  if (s.repetition_penalty == 1 && s.frequency_penalty == 0 && s.presence_penalty == 0) return;
  counts_.resize(vocab_size);
  seen_.reserve(vocab_size);
  for (int token : prompt) {
    require(0 <= token && token < vocab_size, "prompt token out of range");
    if (!std::exchange(counts_[token].in_prompt, true)) seen_.push_back(token);
  }
}

void Sampler::push(int token) {
  require(0 <= token && token < vocab_size_, "token out of range");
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

float Sampler::penalized(float logit, int generated) const {
  logit = logit > 0 ? logit / settings_.repetition_penalty : logit * settings_.repetition_penalty;
  if (generated) {
    logit -= settings_.frequency_penalty * float(generated);
    logit -= settings_.presence_penalty;
  }
  return logit;
}

void Sampler::penalize(float* logits) const {
  for (auto [token, bias] : settings_.logit_bias) logits[token] += bias;
  for (int token : seen_) logits[token] = penalized(logits[token], counts_[token].generated);
}

float Sampler::top_k_floor(const Kernels& kernels, const float* logits, float largest,
                           SamplerScratch& scratch) const {
  const int k = settings_.top_k;
  if (k == 0 || k >= vocab_size_) return Float::lowest();
  const int found = select_largest(kernels, logits, vocab_size_, largest, k, scratch);
  float* values = scratch.scores.data();
  for (int i = 0; i < found; ++i) values[i] = logits[scratch.tokens[i]];
  float* last_kept = values + std::min(found, k) - 1;
  std::nth_element(values, last_kept, values + found, std::greater());
  return *last_kept;
}

// Gumbel-max: the largest of logit / temperature + noise is a fair draw. Each filter keeps the
// tokens at or above some logit, so ties stay in together.
int Sampler::draw(const Kernels& kernels, const float* logits, int likeliest,
                  SamplerScratch& scratch) const {
  const SamplingSettings& s = settings_;
  const float largest = logits[likeliest], coldness = 1 / s.temperature;
  const float k_floor = top_k_floor(kernels, logits, largest, scratch);
  float floor = std::max(k_floor, largest + s.temperature * float(log_of(s.min_p)));

  // Exact noise is needed only for the few tokens that could beat the likeliest.
  const uint64_t key = noise_key(s.noise_seed, output_.size());
  const float to_beat = gumbel(noise_hash(key, likeliest));
  float* scores = scratch.scores.data();
  kernels.add_noise_bound(logits, vocab_size_, largest, coldness, key, scores);
  const std::span rivals(scratch.tokens.data(),
                         kernels.select(scores, vocab_size_, to_beat, scratch.tokens.data()));
  for (int token : rivals) {
    scores[token] = (logits[token] - largest) * coldness + gumbel(noise_hash(key, token));
  }

  // Top-p without a sort: while the winner is outside the nucleus, retry among likelier tokens.
  const auto mass_from = [&](float lowest) {
    return kernels.exp_sum(logits, vocab_size_, largest, coldness, lowest);
  };
  for (double nucleus = -1;;) {
    int winner = likeliest;
    float best = to_beat;
    for (int token : rivals) {
      if (logits[token] >= floor && scores[token] > best) best = scores[winner = token];
    }
    if (s.top_p >= 1 || logits[winner] >= largest) return winner;
    if (nucleus < 0) nucleus = s.top_p * mass_from(k_floor);
    floor = std::nextafter(logits[winner], Float::infinity());
    if (mass_from(floor) < nucleus) return winner;
  }
}

int Sampler::choose(const Kernels& kernels, float* logits, const uint32_t* mask,
                    SamplerScratch& scratch) const {
  if (mask) {
    for (int token = 0; token < vocab_size_; ++token) {
      scratch.logits[token] =
          mask[token / 32] >> token % 32 & 1 ? logits[token] : -Float::infinity();
    }
    logits = scratch.logits.data();
  }
  // Few logits change, so saving those is cheaper than copying the row.
  const auto for_each_changed = [&](auto visit) {
    for (int token : seen_) visit(token);
    for (auto [token, bias] : settings_.logit_bias) visit(token);
  };
  for_each_changed([&](int token) { scratch.saved[token] = logits[token]; });
  penalize(logits);
  int chosen = greedy_token(kernels, logits, vocab_size_, scratch);
  // A temperature too small to divide by is greedy.
  if (chosen >= 0 && settings_.temperature >= Float::min())
    chosen = draw(kernels, logits, chosen, scratch);
  for_each_changed([&](int token) { logits[token] = scratch.saved[token]; });
  return chosen;
}

// A head's logits are too rough for its nucleus to be the model's, so top-p is left out.
void Sampler::rank(std::vector<Guess>& guesses, std::span<const int> path, int count) const {
  const SamplingSettings& s = settings_;
  const auto keep_best = [&](size_t most) {
    std::erase_if(guesses, [](const Guess& guess) { return !std::isfinite(guess.value); });
    const auto end = guesses.begin() + std::min(most, guesses.size());
    std::ranges::partial_sort(guesses, end, std::greater(), &Guess::value);
    guesses.erase(end, guesses.end());
  };
  keep_best(kMostRanked);
  for (auto& [token, logit] : guesses) {
    for (auto [biased, bias] : s.logit_bias) logit += biased == token ? bias : 0;
    if (counts_.empty()) continue;
    const int generated = counts_[token].generated + int(std::ranges::count(path, token));
    if (generated || counts_[token].in_prompt) logit = penalized(logit, generated);
  }
  if (s.temperature >= Float::min() && s.top_k != 1) {
    keep_best(s.top_k ? s.top_k : kMostRanked);
    const uint64_t key = noise_key(s.noise_seed, output_.size() + path.size());
    for (auto& [token, logit] : guesses) logit += s.temperature * gumbel(noise_hash(key, token));
  }
  keep_best(kMostRanked);
  if (guesses.empty()) return;
  // The head's error is in units of logits, whatever the temperature.
  const float largest = guesses[0].value;
  float total = 0;
  for (Guess& guess : guesses) total += guess.value = float(exp_of(guess.value - largest));
  guesses.resize(std::min(size_t(count), guesses.size()));
  for (Guess& guess : guesses) guess.value /= total;
}

int greedy_token(const Kernels& kernels, const float* logits, int vocab_size,
                 SamplerScratch& scratch) {
  const float largest = kernels.maximum(logits, vocab_size);
  if (!std::isfinite(largest)) return -1;
  kernels.select(logits, vocab_size, largest, scratch.tokens.data());
  return scratch.tokens[0];
}

Logprob logprob_of(const Kernels& kernels, const float* logits, int vocab_size, int token, int top,
                   SamplerScratch& scratch) {
  const float largest = kernels.maximum(logits, vocab_size);
  const double log_total =
      log_of(kernels.exp_sum(logits, vocab_size, largest, 1.0f, -Float::infinity()));
  const auto logprob = [&](int of) { return float(double(logits[of]) - largest - log_total); };
  Logprob result{logprob(token), {}};
  if (top == 0) return result;
  const int found = select_largest(kernels, logits, vocab_size, largest, top, scratch);
  int* tokens = scratch.tokens.data();
  top = std::min(top, found);
  std::partial_sort(tokens, tokens + top, tokens + found, [&](int a, int b) {
    return logits[a] != logits[b] ? logits[a] > logits[b] : a < b;
  });
  for (int i = 0; i < top; ++i) result.top.emplace_back(tokens[i], logprob(tokens[i]));
  return result;
}

}  // namespace forerun
