#include "step.h"

#include <algorithm>

#include "support.h"

namespace forerun {
namespace {

void check_chain(const Span& span) {
  const int chain = int(span.tokens.size());
  require(chain > 0, "a span needs a token");
  require(0 <= span.start && span.start < kMostPositions, "position out of range");
  require(span.positions.empty() || int(span.positions.size()) == chain,
          "each token needs a position");
  for (int position : span.positions) {
    require(0 <= position && position < kMostPositions, "position out of range");
  }
  require(span.offsets.empty() || span.offsets.size() == 2 * span.tokens.size(),
          "each token needs two offsets");
  for (int offset : span.offsets) {
    require(-kMostPositions < offset && offset < kMostPositions, "offset out of range");
  }
  for (const Supplied& rows : span.supplied) {
    require(0 <= rows.first && 0 <= rows.count && rows.count <= chain - rows.first,
            "supplied rows lie outside the chain");
    require(rows.width > 0, "the supplied rows are too narrow");
  }
  require(span.bounds.empty() || int(span.bounds.size()) == chain, "each token needs a bound");
  for (int i = 0; i < int(span.bounds.size()); ++i) {
    require(span.start + i < span.bounds[i] && span.bounds[i] <= span.start + chain,
            "bound out of range");
  }
}

void check_want(const Span& span, int vocab_size) {
  const int guesses = int(span.guesses.size());
  for (int token : span.targets) require(0 <= token && token < vocab_size, "target out of range");
  require(span.parents.size() == span.guesses.size(), "each guess needs a parent");
  require(0 <= span.lookahead_rows && span.lookahead_rows <= guesses,
          "more lookahead rows than guesses");
  for (int i = 0; i < guesses; ++i) {
    require(-1 <= span.parents[i] && span.parents[i] < i, "a parent must come before its child");
  }
  require(0 <= span.read_rows && span.read_rows <= int(span.tokens.size()),
          "more rows to read than tokens");
  require(int(span.targets.size()) == (span.want == Want::scores ? span.read_rows : 0),
          "each row scored needs a target");
  require((span.want == Want::sample) == bool(span.sampler), "a sample needs a sampler");
  if (span.sampler) {
    require(span.sampler->vocab_size() == vocab_size, "the sampler has another vocabulary");
    const size_t words = size_t(1 + guesses - span.lookahead_rows) * ceil_div(vocab_size, 32);
    require(span.masks.empty() || span.masks.size() == words, "each sampled row needs a mask");
  } else {
    require(guesses == 0, "guesses need a sampler");
  }
}

}  // namespace

void check_tables(const Span& span, int end, std::span<KvCache* const> caches) {
  require(span.tables.size() == caches.size(), "each cache group needs a table");
  for (size_t group = 0; group < caches.size(); ++group) {
    const std::vector<int>& table = span.tables[group];
    const int first = caches[group]->first_seen(span.start) / kPage;
    require(ceil_div(end, kPage) <= int(table.size()), "too few pages");
    for (int i = 0; i < int(table.size()); ++i) {
      require((i < first ? kNoPage : 0) <= table[i] && table[i] < caches[group]->pages,
              "page out of range");
      if (table[i] != kNoPage) caches[group]->commit_page(table[i]);
    }
  }
}

void Rows::add(const Span& span, int vocab_size, std::span<KvCache* const> caches) {
  check_chain(span);
  check_want(span, vocab_size);
  int end = 0;
  const auto add_row = [&](Row row, bool may_be_kept) {
    require(0 <= row.token && row.token < vocab_size, "token out of range");
    if (may_be_kept) end = greater(end, row.slot + 1);
    all.push_back(row);
  };

  for (int i = 0; i < int(span.tokens.size()); ++i) {
    int token = span.tokens[i];
    if (token == kLastSample && span.sampler && !span.sampler->output().empty()) {
      token = span.sampler->output().back();
    }
    const int slot = span.start + i;
    const int position = span.positions.empty() ? slot : span.positions[i];
    const int bound = span.bounds.empty() ? slot + 1 : span.bounds[i];
    add_row({&span, token, position, slot, -1, bound, 0, 0}, true);
    if (!span.offsets.empty()) std::copy_n(&span.offsets[2 * i], 2, all.back().offsets);
  }
  Row* chain = &all[all.size() - span.tokens.size()];
  for (const Supplied& rows : span.supplied) {
    for (int i = 0; i < rows.count; ++i) {
      chain[rows.first + i].supplied = {rows.data + size_t(i) * rows.width, size_t(rows.width)};
    }
  }

  const int first_guess = int(all.size()), guesses = int(span.guesses.size());
  for (int i = 0; i < guesses; ++i) {
    const Row parent = all[first_guess + span.parents[i]];
    const int path_start = int(paths.size());
    for (int step = 0; step < parent.path_length; ++step) {
      paths.push_back(int(paths[parent.path_start + step]));
    }
    paths.push_back(scratch_slots);
    add_row({&span, span.guesses[i], parent.position + 1, parent.slot + 1, scratch_slots++,
             parent.bound, path_start, parent.path_length + 1, first_guess + span.parents[i]},
            i < guesses - span.lookahead_rows);
  }
  check_tables(span, end, caches);
  spans.push_back({first_guess - int(span.tokens.size()), first_guess, int(all.size())});

  const int from_chain = span.sampler ? 1 : span.read_rows;
  for (int row = first_guess - from_chain; row < int(all.size()); ++row) {
    (span.want == Want::hidden_states ? hidden_states : logits).push_back(int(outputs.size()));
    outputs.push_back(row);
  }
}

}  // namespace forerun
