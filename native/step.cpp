#include "step.h"

#include "support.h"

namespace forerun {
namespace {

void check(const Span& span, int vocab_size, int page_count) {
  const int chain = int(span.tokens.size()), guesses = int(span.guesses.size());
  require(chain > 0, "a span needs a token");
  require(0 <= span.start && span.start < 1 << 30, "position out of range");
  for (int page : span.pages) require(0 <= page && page < page_count, "page out of range");
  for (int token : span.targets) require(0 <= token && token < vocab_size, "target out of range");
  require(span.parents.size() == span.guesses.size(), "each guess needs a parent");
  require(0 <= span.lookahead_rows && span.lookahead_rows <= guesses,
          "more lookahead_rows than guesses");
  for (int i = 0; i < guesses; ++i) {
    require(-1 <= span.parents[i] && span.parents[i] < i, "a parent must come before its child");
  }
  require(0 <= span.read_rows && span.read_rows <= chain, "more rows to read than tokens");
  require(span.targets.empty() || int(span.targets.size()) == span.read_rows,
          "each row read needs a target");
  if (span.sampler) {
    require(span.sampler->vocab_size() == vocab_size, "the sampler has another vocabulary");
    require(span.read_rows == 0, "a span samples or reads, not both");
    const size_t words = size_t(1 + guesses - span.lookahead_rows) * ceil_div(vocab_size, 32);
    require(span.masks.empty() || span.masks.size() == words, "each sampled row needs a mask");
  } else {
    require(guesses == 0, "guesses need a sampler");
  }
}

}  // namespace

void Rows::add(const Span& span, int vocab_size, int page_count) {
  check(span, vocab_size, page_count);
  const auto add_row = [&](Row row, bool may_be_kept) {
    require(0 <= row.token && row.token < vocab_size, "token out of range");
    require(!may_be_kept || size_t(row.position / kPage) < span.pages.size(), "too few pages");
    all.push_back(row);
  };

  int position = span.start;
  for (int token : span.tokens) {
    if (token == kLastSample && span.sampler && !span.sampler->output().empty()) {
      token = span.sampler->output().back();
    }
    add_row({token, position, span.pages.data(), -1, position + 1, 0, 0}, true);
    ++position;
  }

  const int first_guess = int(all.size()), guesses = int(span.guesses.size());
  for (int i = 0; i < guesses; ++i) {
    const Row parent = all[first_guess + span.parents[i]];
    const int path_start = int(paths.size());
    for (int step = 0; step < parent.path_length; ++step) {
      paths.push_back(int(paths[parent.path_start + step]));
    }
    paths.push_back(scratch_slots);
    add_row({span.guesses[i], parent.position + 1, parent.pages, scratch_slots++, parent.paged,
             path_start, parent.path_length + 1},
            i < guesses - span.lookahead_rows);
  }

  const int from_chain = span.sampler ? 1 : span.read_rows;
  for (int row = first_guess - from_chain; row < int(all.size()); ++row) outputs.push_back(row);
}

}  // namespace forerun
