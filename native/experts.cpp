// A mixture of experts. Rows are sorted by expert for the matrix kernels. Each result then goes to
// the place of its row and rank, and a row sums its own in rank order, so no batch changes a bit.
#include <numeric>

#include "scalar_math.h"
#include "tile.h"

namespace forerun {
namespace {

constexpr int kGroupsPerThread = 8;  // from here on, a task is a whole group

// Each expert's part of a matrix in which every expert has whole panels.
std::vector<Linear> divided(const Linear& all, int count, int rows, int columns) {
  const int padded = round_up(rows, kPanel);
  require(all.matrix.rows == int64_t(count) * padded && all.matrix.columns == columns &&
              (all.bias.empty() || all.bias.size() == size_t(count) * rows),
          "bad shape for the experts");
  const size_t bytes = padded / kPanel * panel_bytes(all.matrix.format, columns);
  std::vector<Linear> parts;
  for (size_t i = 0; i < size_t(count); ++i) {
    parts.push_back({{all.matrix.data + i * bytes, all.matrix.format, rows, columns}, {}});
    if (all.bias.empty()) continue;
    parts.back().bias.assign(all.bias.begin() + i * rows, all.bias.begin() + (i + 1) * rows);
    parts.back().bias.resize(padded);
  }
  return parts;
}

class RunExperts : public Op {
 public:
  RunExperts(Tensor& input, std::optional<Norm> norm, Tensor& scores, const Experts& experts,
             Routing routing, Tensor& output, bool add)
      : input_(input),
        norm_(std::move(norm)),
        scores_(scores),
        count_(scores.width),
        size_(experts.down.matrix.columns),
        gates_(divided(experts.gate, count_, size_, input.width)),
        ups_(divided(experts.up, count_, size_, input.width)),
        downs_(divided(experts.down, count_, output.width, size_)),
        activation_(experts.activation),
        alpha_(experts.alpha),
        limit_(experts.limit),
        routing_(std::move(routing)),
        output_(output),
        add_(add) {
    if (norm_) norm_->require_width(input.width);
    const auto fits = [&](const std::vector<float>& v) {
      return v.empty() || int(v.size()) == count_;
    };
    require(0 < routing_.used && routing_.used <= count_ && fits(routing_.choice_bias) &&
                fits(routing_.expert_scales),
            "bad routing");
    require(scores.rows == input.rows && output.rows == input.rows && &output != &scores,
            "bad shape for the experts");
    for (Format format : {experts.gate.matrix.format, experts.up.matrix.format}) {
      (is_quantized(format) ? needs_blocks_ : needs_floats_) = true;
    }
  }

  void run(Context& context) override {
    const int rows = context.row_count(input_), threads = context.team.size();
    if (rows == 0) return;
    Step step{context, prepare_input(context, input_, norm_, needs_blocks_), context.experts};
    route(step, rows);
    sort_into_groups(step.room, rows);
    grow(step.room.results, size_t(rows) * routing_.used * output_.stride());
    if (int(step.room.groups.size()) >= kGroupsPerThread * threads) {
      make_room(step.room, threads * kMaxTokens);
      run_by_group(step);
    } else {
      make_room(step.room, rows * routing_.used);
      run_by_panel(step);
    }
    context.for_each_row(rows, [&](int row, int) { sum(step.room, row); });
  }

 private:
  using Group = ExpertScratch::Group;
  struct Step {
    Context& context;
    Activations input;
    ExpertScratch& room;
  };

  size_t hidden_stride() const { return round_up(size_, kBlock); }

  void route(Step& step, int rows) const {
    const int used = routing_.used;
    int* chosen = grow(step.room.chosen, size_t(rows) * used);
    float* weights = grow(step.room.weights, size_t(rows) * used);
    float* room = grow(step.room.keys, size_t(step.context.team.size()) * count_);
    step.context.for_each_row(rows, [&](int row, int thread) {
      const float* scores = scores_.row(row);
      const float* keys = scores;
      if (!routing_.choice_bias.empty()) {
        float* biased = room + thread * count_;
        for (int i = 0; i < count_; ++i) {
          biased[i] = float(sigmoid_of(scores[i])) + routing_.choice_bias[i];
        }
        keys = biased;
      }
      choose(keys, chosen + row * used);
      weigh(scores, chosen + row * used, weights + row * used);
    });
  }

  // The best keys, best first, by insertion. Of equal ones, the lower index.
  void choose(const float* keys, int* chosen) const {
    const int used = routing_.used;
    for (int expert = 0; expert < count_; ++expert) {
      int place = lesser(expert, used);
      for (; place > 0 && keys[expert] > keys[chosen[place - 1]]; --place) {
        if (place < used) chosen[place] = chosen[place - 1];
      }
      if (place < used) chosen[place] = expert;
    }
  }

  void weigh(const float* scores, const int* chosen, float* weights) const {
    const auto weight = [&](int expert) {
      return routing_.sigmoid ? sigmoid_of(scores[expert])
                              : exp_of(double(scores[expert]) - scores[chosen[0]]);
    };
    double total = routing_.sigmoid ? (routing_.normalized ? 1e-6 : 1) : 0;
    for (int rank = 0; rank < routing_.used; ++rank) {
      weights[rank] = float(weight(chosen[rank]));
      if (routing_.normalized) total += weights[rank];
    }
    for (int i = 0; !routing_.normalized && !routing_.sigmoid && i < count_; ++i)
      total += weight(i);
    for (int rank = 0; rank < routing_.used; ++rank) {
      const float own = routing_.expert_scales.empty() ? 1 : routing_.expert_scales[chosen[rank]];
      weights[rank] = float(weights[rank] / total * routing_.scale * own);
    }
  }

  void sort_into_groups(ExpertScratch& room, int rows) const {
    const int choices = rows * routing_.used;
    std::vector<int>& next = room.starts;
    next.assign(count_ + 1, 0);
    for (int choice = 0; choice < choices; ++choice) ++next[room.chosen[choice] + 1];
    std::partial_sum(next.begin(), next.end(), next.begin());
    room.groups.clear();
    for (int expert = 0; expert < count_; ++expert) {
      for (int first = next[expert], end = next[expert + 1]; first < end;) {
        const int left = end - first, even = ceil_div(left, ceil_div(left, kMaxTokens));
        room.groups.push_back({expert, first, lesser(left, round_up(even, 8))});
        first += room.groups.back().count;
      }
    }
    int* sorted = grow(room.sorted, choices);
    for (int choice = 0; choice < choices; ++choice) sorted[next[room.chosen[choice]]++] = choice;
  }

  // A group works in as many consecutive places of this room as it has rows.
  void make_room(ExpertScratch& room, size_t places) const {
    if (needs_floats_) grow(room.inputs, places * input_.stride());
    if (needs_blocks_) grow(room.input_blocks, places * input_.stride() / kBlock);
    grow(room.hidden, places * hidden_stride());
    grow(room.hidden_blocks, places * hidden_stride() / kBlock);
  }

  Activations inputs_of(Step& step, const Group& group, int place) const {
    if (group.count == 1)
      return from_row(step.input, step.room.sorted[group.first] / routing_.used);
    return from_row({needs_floats_ ? step.room.inputs.data() : nullptr, input_.stride(),
                     needs_blocks_ ? step.room.input_blocks.data() : nullptr},
                    place);
  }

  void gather(Step& step, const Group& group, int place) const {
    const size_t stride = input_.stride(), blocks = stride / kBlock;
    for (int i = 0; group.count > 1 && i < group.count; ++i) {
      const Activations x = from_row(step.input, step.room.sorted[group.first + i] / routing_.used);
      if (needs_floats_) std::copy_n(x.floats, stride, &step.room.inputs[(place + i) * stride]);
      if (needs_blocks_)
        std::copy_n(x.blocks, blocks, &step.room.input_blocks[(place + i) * blocks]);
    }
  }

  // Blocks [first, end) of the hidden rows, as floats and quantised.
  void expand(Step& step, const Group& group, int place, int first, int end) const {
    const Kernels& kernels = step.context.kernels;
    const Activations x = inputs_of(step, group, place);
    const size_t stride = hidden_stride();
    float* hidden = &step.room.hidden[place * stride];
    const int panels = lesser(2 * end, ceil_div(size_, kPanel));
    for (int panel = 2 * first; panel < panels; ++panel) {
      Tile gate(kernels, gates_[group.expert], panel, x, group.count);
      Tile up(kernels, ups_[group.expert], panel, x, group.count);
      // g * sigmoid(alpha * g) is silu(alpha * g) / alpha.
      for (int i = 0; limit_ != 0 && i < gate.size(); ++i) {
        gate.values[i] = std::min(gate.values[i], limit_) * alpha_;
        up.values[i] = (std::max(std::min(up.values[i], limit_), -limit_) + 1) * (1 / alpha_);
      }
      kernels.activate(limit_ != 0 ? Activation::silu : activation_, gate.values, up.values,
                       gate.size());
      for (int i = 0; i < group.count; ++i) gate.write_row(i, hidden + i * stride, false);
    }
    for (int i = 0; i < group.count; ++i) {
      float* row = hidden + i * stride;
      std::fill(row + panels * kPanel, row + end * kBlock, 0.0f);
      if (!is_quantized(downs_[0].matrix.format)) continue;
      kernels.quantize(row + first * kBlock, end - first,
                       &step.room.hidden_blocks[(place + i) * stride / kBlock + first]);
    }
  }

  // Panels [first, end) of the results.
  void contract(Step& step, const Group& group, int place, int first, int end) const {
    ExpertScratch& room = step.room;
    const Activations x =
        from_row({room.hidden.data(), hidden_stride(), room.hidden_blocks.data()}, place);
    const auto result = [&](int i) {
      return &room.results[room.sorted[group.first + i] * output_.stride()];
    };
    for (int panel = first; panel < end; ++panel) {
      for (int i = 0; i < group.count; ++i) __builtin_prefetch(result(i) + panel * kPanel, 1, 2);
      const Tile tile(step.context.kernels, downs_[group.expert], panel, x, group.count);
      for (int i = 0; i < group.count; ++i) tile.write_row(i, result(i), false);
    }
  }

  // With many groups, each stays within one core's cache from its input to its result.
  void run_by_group(Step& step) const {
    step.context.team.run(int(step.room.groups.size()), [&](int index, int thread) {
      const Group& group = step.room.groups[index];
      const int place = thread * kMaxTokens;
      gather(step, group, place);
      expand(step, group, place, 0, ceil_div(size_, kBlock));
      contract(step, group, place, 0, ceil_div(output_.width, kPanel));
    });
  }

  void run_by_panel(Step& step) const {
    const std::vector<Group>& groups = step.room.groups;
    Team& team = step.context.team;
    const auto share = [&](int parts, int each, auto work) {
      const int tasks = ceil_div(parts, each);
      team.run(int(groups.size()) * tasks, [&](int task, int) {
        const Group& group = groups[task / tasks];
        const int first = task % tasks * each;
        (this->*work)(step, group, group.first, first, lesser(parts, first + each));
      });
    };
    if (step.context.row_count(input_) > 1) {
      team.run(int(groups.size()), [&](int i, int) { gather(step, groups[i], groups[i].first); });
    }
    share(ceil_div(size_, kBlock), ceil_div(panels_per_task(input_.stride()), 2),
          &RunExperts::expand);
    share(ceil_div(output_.width, kPanel), panels_per_task(hidden_stride()), &RunExperts::contract);
  }

  void sum(ExpertScratch& room, int row) const {
    const size_t stride = output_.stride(), first = size_t(row) * routing_.used;
    const int width = output_.width;
    float* __restrict total = &room.results[first * stride];
    const float best = room.weights[first];
    for (int i = 0; i < width; ++i) total[i] *= best;
    for (int rank = 1; rank < routing_.used; ++rank) {
      const float* __restrict result = &room.results[(first + rank) * stride];
      const float weight = room.weights[first + rank];
      for (int i = 0; i < width; ++i) total[i] += result[i] * weight;
    }
    float* __restrict out = output_.row(row);
    if (add_) {
      for (int i = 0; i < width; ++i) out[i] += total[i];
    } else {
      std::copy_n(total, width, out);
    }
  }

  Tensor& input_;
  const std::optional<Norm> norm_;
  Tensor& scores_;
  const int count_, size_;
  const std::vector<Linear> gates_, ups_, downs_;
  const Activation activation_;
  const float alpha_, limit_;
  const Routing routing_;
  Tensor& output_;
  const bool add_;
  bool needs_blocks_ = false, needs_floats_ = false;
};

}  // namespace

std::unique_ptr<Op> experts_op(Tensor& input, std::optional<Norm> norm, Tensor& scores,
                               const Experts& experts, Routing routing, Tensor& output, bool add) {
  return std::make_unique<RunExperts>(input, std::move(norm), scores, experts, std::move(routing),
                                      output, add);
}

}  // namespace forerun
