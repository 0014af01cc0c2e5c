// What encoders and pictures add: supplied rows, clamping, two activations, a rope with several
// axes, and attention to later rows. Each against plain arithmetic, and with bad indexes.
#include <algorithm>
#include <functional>

#include "check.h"
#include "plan.h"

namespace forerun {
namespace {

constexpr int kHeadDim = 12, kHeads = 2, kWidth = kHeads * kHeadDim, kSupplied = 3 * kWidth;
const std::vector<float> kFrequencies = {1, 0.3f, 0.1f, 0.9f, 0.2f, 0.05f};
const std::vector<int> kAxes = {0, 1, 2, 2, 1, 0};

// An input whose rows all see each other, and bring their queries, keys and values.
Span input_of(const std::vector<float>& rows, int first_page) {
  const int length = int(rows.size()) / kSupplied;
  Span span;
  span.tables.resize(1);
  for (int i = 0; i * kPage < length; ++i) span.tables[0].push_back(first_page + i);
  span.tokens.resize(length);
  span.bounds.assign(length, length);
  for (int i = 0; i < length; ++i) {
    span.positions.push_back(i / 2);
    span.offsets.insert(span.offsets.end(), {i % 5 - 2, -(i / 3)});
  }
  span.supplied = {{0, length, kSupplied, rows.data()}};
  return span;
}

// A head of a row, turned as two parts of three pairs each.
std::vector<double> turned(const Span& span, int row, int start) {
  const float* x = span.supplied[0].data + row * kSupplied + start;
  std::vector<double> out(kHeadDim);
  for (int pair = 0; pair < 6; ++pair) {
    const int axis = kAxes[pair], first = pair / 3 * 6 + pair % 3;
    const int position = span.positions[row] + (axis ? span.offsets[2 * row + axis - 1] : 0);
    const double angle = double(position) * kFrequencies[pair];
    out[first] = x[first] * std::cos(angle) - x[first + 3] * std::sin(angle);
    out[first + 3] = x[first + 3] * std::cos(angle) + x[first] * std::sin(angle);
  }
  return out;
}

void check_row(const Span& span, int row, int window, int ahead, const float* got) {
  const int length = int(span.tokens.size()), first = window ? greater(0, row - window + 1) : 0;
  const int end = ahead < 0 ? length : lesser(length, row + ahead + 1);
  for (int head = 0; head < kWidth; head += kHeadDim) {
    const std::vector<double> query = turned(span, row, head);
    std::vector<double> sums(kHeadDim);
    double total = 0;
    for (int other = first; other < end; ++other) {
      const std::vector<double> key = turned(span, other, kWidth + head);
      double score = 0;
      for (int i = 0; i < kHeadDim; ++i) score += 0.4 * query[i] * key[i];
      total += std::exp(score);
      const float* value = span.supplied[0].data + other * kSupplied + 2 * kWidth + head;
      for (int i = 0; i < kHeadDim; ++i) sums[i] += std::exp(score) * value[i];
    }
    for (int i = 0; i < kHeadDim; ++i) CHECK_NEAR(got[head + i], sums[i] / total, 5e-3);
  }
}

void test_attention(const Kernels& kernels, int window, int ahead) {
  Pool pool;
  Team team(pool, 3, true);
  const size_t bytes = KvCache::least_page_bytes(1, kHeads, kHeadDim, KvFormat::f16);
  KvCache cache(1, kHeads, kHeadDim, window, 12, bytes, KvFormat::f16);
  Plan plan(kernels, team, {&cache});
  Tensor* parts[4];
  for (Tensor*& part : parts) part = &plan.add_tensor(kWidth, RowSet::all);
  for (int i = 0; i < 3; ++i) plan.add(supply_op(i * kWidth, *parts[i], false));
  Attention attention{0, 0, 0.4f, 0, {}, {}};
  attention.ahead = ahead;
  const Rotary& rotary = plan.add_rotary(kFrequencies, 1, 0, kAxes, 2);
  plan.add(attend_op(plan.context(), attention, rotary, *parts[0], parts[1], parts[2], *parts[3]));

  // The long one crosses a segment.
  const std::vector<float> few = random_floats(37 * kSupplied), one = random_floats(kSupplied),
                           many = random_floats(270 * kSupplied);
  const std::vector<Span> spans = {input_of(few, 0), input_of(one, 2), input_of(many, 3)};
  CHECK(plan.encode(spans));
  const Buffer<float> packed = parts[3]->data;
  const float* rows = packed.data();
  for (const Span& span : spans) {
    const int length = int(span.tokens.size());
    for (int row = length - 1; row >= 0; row -= 9) {
      check_row(span, row, window, ahead, rows + row * parts[3]->stride());
    }
    CHECK(plan.encode({span}));
    CHECK(std::equal(rows, rows + length * parts[3]->stride(), parts[3]->row(0)));
    rows += length * parts[3]->stride();
  }
  plan.set_interrupted(true);
  CHECK(!plan.encode(spans));
}

void test_supplied_rows(const Kernels& kernels) {
  Pool pool;
  Team team(pool, 2);
  Plan plan(kernels, team, {});
  Tensor& x = plan.add_tensor(5, RowSet::all);
  plan.add(supply_op(1, x, false));
  plan.add(supply_op(4, x, true));
  plan.add(clamp_op(x, -0.75f, 1.25f));
  const std::vector<float> rows = random_floats(20 * 9);
  Span span;
  span.tokens.resize(23);
  span.supplied = {{2, 20, 9, rows.data()}};
  CHECK(plan.encode({span}));
  for (int row = 0; row < 23; ++row) {
    for (int i = 0; i < int(x.stride()); ++i) {
      const bool is_supplied = 2 <= row && row < 22 && i < 5;
      const int at = (row - 2) * 9 + i;
      const float sum = is_supplied ? rows[at + 1] + rows[at + 4] : 0;
      CHECK(x.row(row)[i] == std::clamp(sum, -0.75f, 1.25f));
    }
  }

  const std::function<void(Span&)> faults[] = {
      [](Span& s) { s.supplied[0].first = -1; },
      [](Span& s) { s.supplied[0].first = 4; },
      [](Span& s) { s.supplied[0].first = 1 << 30; },
      [](Span& s) { s.supplied[0].count = -1; },
      [](Span& s) { s.supplied[0].width = 8; },
      [](Span& s) { s.supplied[0].width = 0; },
      [](Span& s) { s.offsets.resize(23); },
      [](Span& s) { s.offsets.assign(46, kMostPositions); },
      [](Span& s) { s.bounds.assign(23, 24); },
      [](Span& s) { s.adapter = 0; },
  };
  for (const auto& fault : faults) {
    Span bad = span;
    fault(bad);
    CHECK(refused([&] { plan.encode({bad}); }));
  }
  CHECK(refused([&] { supply_op(-1, x, false); }));
  CHECK(refused([&] { supply_op(0, plan.add_tensor(5, RowSet::logits), false); }));
  CHECK(refused([&] { plan.add_rotary({1, 1}, 1, 0, {0, 3}); }));
  CHECK(refused([&] { plan.add_rotary({1, 1}, 1, 0, {0}); }));
  for (int parts : {0, 3}) CHECK(refused([&] { plan.add_rotary({1, 1}, 1, 0, {}, parts); }));
}

void test_activations(const Kernels& kernels) {
  std::vector<float> x = random_floats(256, 3);
  std::ranges::copy(std::vector<float>{0, 50, -50, 1e6f, -1e6f, 1e30f, -1e30f}, x.begin());
  std::vector<float> gelu = x, tanh = x;
  kernels.activate(Activation::gelu, gelu.data(), nullptr, int(x.size()));
  kernels.activate(Activation::tanh, tanh.data(), nullptr, int(x.size()));
  for (size_t i = 0; i < x.size(); ++i) {
    CHECK_NEAR(gelu[i], x[i] * std::erfc(-x[i] / std::sqrt(2.0)) / 2, 2e-6);
    CHECK_NEAR(tanh[i], std::tanh(double(x[i])), 1e-6);
  }
}

}  // namespace

void test_encoder(const Kernels& kernels) {
  test_attention(kernels, 0, -1);
  test_attention(kernels, 0, 0);
  test_attention(kernels, 21, 20);
  test_attention(kernels, 5, -1);
  test_supplied_rows(kernels);
  test_activations(kernels);
}

}  // namespace forerun
