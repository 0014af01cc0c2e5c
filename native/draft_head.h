// Runs a draft head between two steps of its model. _backends/protocol.py explains the fields.
#pragma once

#include "plan.h"

namespace forerun {

struct HeadRow {
  const Sampler* sampler;
  std::vector<std::vector<int>> tables;
  int slot;
  int token, previous_token;
  int parent;  // an earlier row, or -1
  std::vector<int> extra_tokens;
  int shift = 0;  // from its slot to its position
};

// How a head's result becomes logits.
struct HeadOutput {
  Matrix matrix;  // a row for every token: in the short list's order, if that has them all
  std::vector<int> short_list;
  // If zero, the recorded scores are the short list's. Else they are those of its equal runs, and
  // the tokens of this many of the best runs are scored.
  int clusters_used;
  float scale;
  float cap;  // zero: none
};

// The plan shares the model's caches, and writes only to their scratch space.
class DraftHead {
 public:
  // The plan reads `input`, and writes the other three. `scores` is as HeadOutput says.
  // A head that `has_cache` sees its own earlier rows, and moves on a position with each.
  DraftHead(Plan& plan, Tensor& input, Tensor& state, Tensor& scored, Tensor& scores,
            HeadOutput output, bool has_cache);

  // The likeliest `count` tokens after each row.
  std::vector<std::vector<Guess>> run(const std::vector<HeadRow>& rows, int count);

 private:
  struct Node {
    int parent, depth, token;
  };

  void lay_out(const std::vector<HeadRow>& rows, std::vector<Span>& spans, Rows& out);
  std::vector<Guess> from_list(const HeadRow& row, const float* scores, const Activations& x,
                               std::vector<int>& room) const;
  std::vector<Guess> from_clusters(const float* scores, const Activations& x,
                                   std::vector<int>& room) const;
  std::vector<Guess> score(const HeadRow& row, int index, int node, const Activations& x, int count,
                           std::vector<int>& room) const;

  Plan& plan_;
  Tensor &input_, &state_, &scored_, &scores_;
  const HeadOutput output_;
  const bool has_cache_;
  std::vector<Node> nodes_;             // a node's number is also its scratch slot
  std::vector<float> states_;           // [node][width]
  std::vector<std::vector<int>> room_;  // by thread
};

}  // namespace forerun
