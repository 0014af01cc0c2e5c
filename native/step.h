// One forward pass: what goes in, and what comes out.
#pragma once

#include <vector>

#include "sampler.h"

namespace forerun {

constexpr int kLastSample = -1;  // as a token: whatever the span's sampler chose last

// One sequence's rows: a chain of known tokens, and a tree of guesses hanging from its last row.
struct Span {
  std::vector<int> pages;  // must cover the chain, and the deepest guess that can be accepted
  int start = 0;           // the position of the chain's first token
  std::vector<int> tokens;

  std::vector<int> guesses;
  std::vector<int> parents;  // for each guess an earlier guess, or -1 for the chain's last row
  int lookahead_rows = 0;    // this many guesses at the end are never accepted, only continued

  Sampler* sampler = nullptr;   // samples the chain's last row, then each guess that matches
  std::vector<uint32_t> masks;  // allowed tokens after the chain and after each guess; or empty
  int top_logprobs = -1;        // negative: no logprobs

  int read_rows = 0;         // without a sampler: how many of the chain's last rows give logits
  std::vector<int> targets;  // for each of those a token to score; or empty
};

struct Outcome {
  std::vector<int> tokens;  // the accepted guesses, then one more
  std::vector<Logprob> logprobs;
  std::vector<int> lookahead_tokens;  // the greedy token after each probe
  bool broken = false;                // no logit was finite; the last token means nothing
  double sample_seconds = 0;
  int first_output = 0;  // the span's first row of logits
};

// A span's tokens, laid out for the operations.
struct Row {
  int token;
  int position;
  const int* pages;
  int scratch_slot;  // -1 for a row of the chain, which is written straight to its page
  int paged;         // it sees this many positions in the pages,
  int path_start;    // and then these scratch slots, listed in Rows::paths
  int path_length;
};

struct Rows {
  std::vector<Row> all;
  std::vector<int> outputs;  // the rows that give logits
  std::vector<int> paths;
  int scratch_slots = 0;

  // Checks every index in the span, then appends its rows.
  void add(const Span& span, int vocab_size, int page_count);
};

}  // namespace forerun
