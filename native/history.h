// A sequence's last few inputs, as a part of its recurrent state.
#pragma once

#include <algorithm>

#include "ops.h"

namespace forerun {

// It is a ring: the input of slot s is at s % depth. Guesses wait in a log until they are accepted.
class History {
 public:
  History(const Context& context, size_t offset, int depth, int width)
      : offset_(offset), depth_(depth), width_(width) {
    require(depth >= 0, "bad depth");
    context.states.require_part(offset, size_t(depth) * width);
  }

  // Before a step's other calls.
  void make_room(const Context& context) {
    grow(log_, size_t(context.rows.scratch_slots) * width_);
  }

  // The input `back` <= depth slots before this row's; null before the text's start.
  // `input` gives that of any row of the step.
  template <class Input>
  const float* earlier(const Context& context, int index, int back, const Input& input) const {
    const Row& row = context.rows.all[index];
    const int slot = row.slot - back;
    if (slot < 0) return nullptr;
    if (slot < row.span->start) return place(context, *row.span, slot);
    for (; back && context.rows.all[index].scratch_slot >= 0; --back) {
      index = context.rows.all[index].parent;
    }
    return input(index - back);
  }

  // Once a span's rows are done with columns [first, end): keeps those of its chain and guesses.
  template <class Input>
  void keep(const Context& context, const SpanRows& rows, int first, int end, const Input& input) {
    for (int index = greater(rows.first, rows.guesses - depth_); depth_ && index < rows.end;
         ++index) {
      const Row& row = context.rows.all[index];
      float* to = row.scratch_slot < 0 ? place(context, *row.span, row.slot) : logged(row);
      std::copy(input(index) + first, input(index) + end, to + first);
    }
  }

  void commit(const Context& context, std::span<const Row* const> accepted) {
    for (const Row* row : accepted) {
      if (depth_) std::copy_n(logged(*row), width_, place(context, *row->span, row->slot));
    }
  }

 private:
  float* place(const Context& context, const Span& span, int slot) const {
    return context.states.of(span) + offset_ + size_t(slot % depth_) * width_;
  }
  float* logged(const Row& row) { return log_.data() + size_t(row.scratch_slot) * width_; }

  const size_t offset_;
  const int depth_, width_;
  Buffer<float> log_;  // [scratch slot][width]
};

}  // namespace forerun
