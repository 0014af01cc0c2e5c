#include "draft_head.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "scalar_math.h"
#include "tile.h"

namespace forerun {
namespace {

constexpr float kReach = 9;  // a logit this far below the largest is not worth its noise

}  // namespace

DraftHead::DraftHead(Plan& plan, Tensor& input, Tensor& state, Tensor& scored, Tensor& scores,
                     HeadOutput output, bool has_cache)
    : plan_(plan),
      input_(input),
      state_(state),
      scored_(scored),
      scores_(scores),
      output_(std::move(output)),
      has_cache_(has_cache),
      room_(plan.context().team.size(), std::vector<int>(scores.width)) {
  for (const Tensor* tensor : {&input, &state, &scored, &scores}) {
    require(tensor->rows == RowSet::all, "a head's tensor has the wrong rows");
  }
  require(input.width == state.width && scored.width == output_.matrix.columns && output_.scale > 0,
          "bad shape for a head");
  const int listed = int(output_.short_list.size()), used = output_.clusters_used;
  require(used ? 0 < used && used <= scores.width && listed == output_.matrix.rows &&
                     listed % scores.width == 0
               : listed == scores.width,
          "bad short list");
  for (int token : output_.short_list) {
    require(0 <= token && token < output_.matrix.rows, "token out of range");
  }
}

void DraftHead::lay_out(const std::vector<HeadRow>& rows, std::vector<Span>& spans, Rows& out) {
  const int earlier = int(nodes_.size()), vocab_size = output_.matrix.rows;
  for (size_t i = 0; i < rows.size(); ++i) {
    const HeadRow& row = rows[i];
    require(row.sampler && row.sampler->vocab_size() == vocab_size &&
                int(row.sampler->hidden_state.size()) == input_.width,
            "the sampler has no hidden state for this head");
    require(-1 <= row.parent && row.parent < earlier, "no such parent");
    require(0 < row.slot && row.slot < kMostPositions && -row.slot <= row.shift && row.shift <= 0,
            "position out of range");
    const auto is_token = [&](int token) { return 0 <= token && token < vocab_size; };
    require(is_token(row.token) && is_token(row.previous_token) &&
                std::ranges::all_of(row.extra_tokens, is_token),
            "token out of range");
    spans[i].tables = row.tables;
    spans[i].start = row.slot;
    check_tables(spans[i], row.slot, plan_.context().caches);
  }
  for (size_t i = 0; i < rows.size(); ++i) {
    const HeadRow& row = rows[i];
    const int node = int(nodes_.size()), depth = row.parent < 0 ? 0 : nodes_[row.parent].depth + 1;
    nodes_.push_back({row.parent, depth, row.token});
    const int path_start = int(out.paths.size()), path_length = has_cache_ ? depth + 1 : 0;
    out.paths.resize(path_start + path_length);
    for (int step = path_length, at = node; step-- > 0; at = nodes_[at].parent) {
      out.paths[path_start + step] = at;
    }
    const int slot = row.slot + (has_cache_ ? depth : 0);
    out.all.push_back({&spans[i], row.token, slot + row.shift, slot, node, row.slot, path_start,
                       path_length, -1, row.previous_token});
  }
  out.scratch_slots = has_cache_ ? int(nodes_.size()) : 0;
}

std::vector<std::vector<Guess>> DraftHead::run(const std::vector<HeadRow>& rows, int count) {
  require(count > 0, "bad number of guesses");
  if (std::ranges::all_of(rows, [](const HeadRow& row) { return row.parent < 0; })) nodes_.clear();
  const size_t first = nodes_.size(), width = input_.width;
  std::vector<Span> spans(rows.size());
  Rows laid_out;
  lay_out(rows, spans, laid_out);
  grow(states_, nodes_.size() * width);

  const Team::Turn turn(plan_.context().team);
  Context& context = plan_.run_rows(std::move(laid_out), [&] {
    for (size_t i = 0; i < rows.size(); ++i) {
      const int parent = rows[i].parent;
      std::copy_n(parent < 0 ? rows[i].sampler->hidden_state.data() : &states_[parent * width],
                  width, input_.row(int(i)));
    }
  });
  const Activations x = prepare_input(context, scored_, {}, is_quantized(output_.matrix.format));
  std::vector<std::vector<Guess>> guesses(rows.size());
  context.team.run(int(rows.size()), [&](int i, int thread) {
    std::copy_n(state_.row(i), width, &states_[(first + i) * width]);
    guesses[i] = score(rows[i], i, int(first) + i, from_row(x, i), count, room_[thread]);
  });
  return guesses;
}

std::vector<Guess> DraftHead::from_list(const HeadRow& row, const float* scores,
                                        const Activations& x, std::vector<int>& room) const {
  const Kernels& kernels = plan_.context().kernels;
  const float floor = kernels.maximum(scores, scores_.width) - kReach / output_.scale;
  std::vector<Guess> guesses;
  for (int column :
       std::span(room.data(), kernels.select(scores, scores_.width, floor, room.data())))
    guesses.push_back({output_.short_list[column], scores[column]});
  if (scores_.width == output_.matrix.rows) return guesses;
  for (int token : row.extra_tokens) {
    alignas(64) float panel[kPanel];
    kernels.multiply(output_.matrix, token / kPanel, x, 1, panel);
    if (panel[token % kPanel] >= floor) guesses.push_back({token, panel[token % kPanel]});
  }
  return guesses;
}

std::vector<Guess> DraftHead::from_clusters(const float* scores, const Activations& x,
                                            std::vector<int>& room) const {
  if (!std::all_of(scores, scores + scores_.width, [](float s) { return std::isfinite(s); })) {
    return {};
  }
  const int size = output_.matrix.rows / scores_.width;
  const auto best = room.begin() + output_.clusters_used;
  std::iota(room.begin(), room.end(), 0);
  std::ranges::nth_element(room, best, std::greater(), [&](int at) { return scores[at]; });
  std::vector<Guess> guesses;
  for (int cluster : std::span(room.begin(), best)) {
    alignas(64) float panel[kPanel];
    for (int at = cluster * size; at < (cluster + 1) * size; ++at) {
      if (at == cluster * size || at % kPanel == 0) {
        plan_.context().kernels.multiply(output_.matrix, at / kPanel, x, 1, panel);
      }
      guesses.push_back({output_.short_list[at], panel[at % kPanel]});
    }
  }
  return guesses;
}

std::vector<Guess> DraftHead::score(const HeadRow& row, int index, int node, const Activations& x,
                                    int count, std::vector<int>& room) const {
  const float* scores = scores_.row(index);
  std::vector<Guess> guesses =
      output_.clusters_used ? from_clusters(scores, x, room) : from_list(row, scores, x, room);
  for (Guess& guess : guesses) {
    guess.value *= output_.scale;
    if (output_.cap != 0) guess.value = output_.cap * float(tanh_of(guess.value / output_.cap));
  }
  std::vector<int> path;  // the guesses so far, which the sampler has not counted
  for (int at = node; nodes_[at].parent >= 0; at = nodes_[at].parent) {
    path.push_back(nodes_[at].token);
  }
  row.sampler->rank(guesses, path, count);
  return guesses;
}

}  // namespace forerun
