// One forward pass: what goes in, and what comes out.
#pragma once

#include <span>
#include <vector>

#include "kv_cache.h"
#include "sampler.h"

namespace forerun {

constexpr int kLastSample = -1;  // stands for the token that the span's sampler chose last
constexpr int kMostPositions = 1 << 30;
constexpr int kNoPage = -1;  // in a table: a page that a sliding window has left behind

enum class Want { nothing, sample, scores, logits, hidden_states };

// Rows of floats for consecutive tokens of a span. They belong to the caller.
struct Supplied {
  int first, count, width;
  const float* data;
};

// One sequence's rows: a chain of known tokens, and a tree of guesses hanging from its last row.
// _backends/protocol.py explains the fields.
struct Span {
  std::vector<std::vector<int>> tables;  // the pages of each cache group
  int start = 0;                         // the slot of the chain's first token
  std::vector<int> tokens;
  std::vector<int> positions, bounds;  // for each token; or empty, for those of plain text
  std::vector<int> offsets;            // [token][2]; or empty, for zeros
  std::vector<Supplied> supplied;
  int state = -1;    // the slot of its recurrent state
  int adapter = -1;  // the number of its LoRA adapter

  Want want = Want::nothing;
  int read_rows = 0;         // unless it samples: how many of the chain's last rows are wanted
  std::vector<int> targets;  // for scores: a token for each of those rows
  int top_logprobs = -1;     // negative: no logprobs

  Sampler* sampler = nullptr;
  std::vector<uint32_t> masks;  // allowed tokens after the chain and after each guess; or empty
  std::vector<int> guesses;
  std::vector<int> parents;  // for each guess an earlier guess, or -1 for the chain's last row
  int lookahead_rows = 0;    // this many guesses at the end are never accepted
};

struct Outcome {
  std::vector<int> tokens;  // the accepted guesses, then one more
  std::vector<Logprob> logprobs;
  std::vector<int> lookahead_tokens;  // the greedy token after each row of the lookahead window
  bool broken = false;                // no logit was finite; the last token means nothing
  double sample_seconds = 0;
  std::vector<int> sampled_rows;  // for each token, the row of logits that gave it
  int first_output = 0;  // the span's first row of logits, or of hidden states if it wanted those
};

// One token of a span, as the operations see it.
struct Row {
  const Span* span;
  int token;
  int position;      // for rope, or a table of positions
  int slot;          // its place in the sequence's cache
  int scratch_slot;  // where a guess is kept until it is accepted; -1 for a row of the chain
  int bound;         // it sees the slots below this in its pages
  // A guess also sees the scratch slots of its ancestors and its own, listed in Rows::paths.
  int path_start;
  int path_length;
  int parent = -1;         // for a guess: the index of the row before it
  int previous_token = 0;  // known only to a draft head
  int offsets[2] = {};     // from its position to those on a rope's second and third axes
  std::span<const float> supplied = {};

  const int* table(int group) const { return span->tables[group].data(); }
};

// Which of a step's rows a tensor has. `logits` and `hidden_states` divide up the outputs.
enum class RowSet { all, outputs, logits, hidden_states, none };

// A span's rows are [first, end). Its guesses begin at `guesses`.
struct SpanRows {
  int first, guesses, end;
};

// Every page that the span reads or may write has to be there. `end` is the slot after the last.
void check_tables(const Span& span, int end, std::span<KvCache* const> caches);

struct Rows {
  std::vector<Row> all;
  std::vector<SpanRows> spans;
  std::vector<int> outputs;                // indexes into `all`
  std::vector<int> logits, hidden_states;  // indexes into `outputs`
  std::vector<int> paths;
  int scratch_slots = 0;

  // The indexes of any set but `all` and `none`.
  const std::vector<int>& of(RowSet set) const {
    return set == RowSet::outputs ? outputs : set == RowSet::logits ? logits : hidden_states;
  }
  int count(RowSet set) const {
    return set == RowSet::none ? 0 : int(set == RowSet::all ? all.size() : of(set).size());
  }

  // Checks every index in the span, then appends its rows. The span has to outlive them.
  void add(const Span& span, int vocab_size, std::span<KvCache* const> caches);
};

}  // namespace forerun
