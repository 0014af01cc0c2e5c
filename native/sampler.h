// From a row of logits to a token.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels.h"

namespace forerun {

struct SamplingSettings {
  float temperature;
  int top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  std::vector<std::pair<int, float>> logit_bias;
  uint64_t noise_seed;  // the seed and sample index, mixed
};

struct Logprob {
  float value;
  std::vector<std::pair<int, float>> top;
};

// A token, with its logit or its chance.
struct Guess {
  int token;
  float value;
};

// Room for one thread to work in.
struct SamplerScratch {
  void fit(int vocab_size);

  std::vector<float> logits, scores, saved;
  std::vector<int> tokens;
};

// One sequence's settings and counts.
class Sampler {
 public:
  Sampler(int vocab_size, SamplingSettings settings, std::span<const int> prompt);

  int vocab_size() const { return vocab_size_; }
  const std::vector<int>& output() const { return output_; }

  // Chooses the token for the next output position without recording it; -1 if no logit is finite.
  // `mask` has a bit for each allowed token, or is null. The logits are changed, and changed back.
  int choose(const Kernels& kernels, float* logits, const uint32_t* mask,
             SamplerScratch& scratch) const;
  void push(int token);
  // Forgets all but the first `length` output tokens.
  void rewind(size_t length);

  // For a draft head: leaves the `count` guesses that would best stand the draw after `path`, with
  // their logits turned into chances. The path is the tokens after the output, in any order.
  void rank(std::vector<Guess>& guesses, std::span<const int> path, int count) const;

  std::vector<float> hidden_state;  // that gave the last token, if the plan keeps it

 private:
  struct Count {
    int generated = 0;
    bool in_prompt = false;
  };

  float penalized(float logit, int generated) const;
  void penalize(float* logits) const;
  float top_k_floor(const Kernels& kernels, const float* logits, float largest,
                    SamplerScratch& scratch) const;
  int draw(const Kernels& kernels, const float* logits, int likeliest,
           SamplerScratch& scratch) const;

  int vocab_size_;
  SamplingSettings settings_;
  std::vector<int> output_;
  std::vector<Count> counts_;  // by token; empty without penalties
  std::vector<int> seen_;      // the tokens with a count, in order of first appearance
};

// The first token with the largest logit, or -1 if that logit is not finite.
int greedy_token(const Kernels& kernels, const float* logits, int vocab_size,
                 SamplerScratch& scratch);

// The token's logprob and the `top` likeliest tokens, before any penalty, temperature or filter.
Logprob logprob_of(const Kernels& kernels, const float* logits, int vocab_size, int token, int top,
                   SamplerScratch& scratch);

}  // namespace forerun
