// Adapters on an embedding and on both kinds of projection, with sizes that fill no panel: against
// plain sums, and with the same bits alone as beside rows with other adapters.
#include <algorithm>
#include <array>

#include "check.h"
#include "pack.h"
#include "plan.h"

namespace forerun {
namespace {

constexpr int kVocab = 21, kWidth = 40, kHidden = 50, kAdapters = 3;
using Numbers = std::vector<double>;

Numbers row_of(const Matrix& matrix, int row) {
  std::vector<float> weights(matrix.columns);
  unpack_row(matrix, row, weights.data());
  return {weights.begin(), weights.end()};
}

// sums += scale * matrix x
void add_product(const Matrix& matrix, const Numbers& x, double scale, Numbers& sums) {
  for (int row = 0; row < matrix.rows; ++row) {
    const Numbers weights = row_of(matrix, row);
    for (int i = 0; i < matrix.columns; ++i) sums[row] += scale * weights[i] * x[i];
  }
}

const LowRank* chosen(const Adapters& adapters, int number) {
  return size_t(number) < adapters.size() && adapters[number] ? &*adapters[number] : nullptr;
}

Numbers apply(const Linear& linear, int adapter, const Numbers& x) {
  Numbers out(linear.matrix.rows);
  add_product(linear.matrix, x, 1, out);
  if (const LowRank* factors = chosen(linear.adapters, adapter)) {
    Numbers reduced(factors->a.rows);
    add_product(factors->a, x, 1, reduced);
    add_product(factors->b, reduced, factors->scale, out);
  }
  return out;
}

struct Model {
  Model(const Kernels& kernels, int threads, Format format)
      : team(pool, threads), plan(kernels, team, {}) {
    random_bits.seed(3);
    const auto factors = [&](int rows, int columns, int rank) {
      return LowRank{matrix(rank, columns, format), matrix(rows, rank, Format::f16), 0.7f};
    };
    table = matrix(kVocab, kWidth, format);
    of_table = {{}, LowRank{matrix(kVocab, 70, Format::f32), matrix(kWidth, 70, Format::f16), 2}};
    gate = {matrix(kHidden, kWidth, format), {}, {factors(kHidden, kWidth, 17)}};
    up = {matrix(kHidden, kWidth, format), {}, {factors(kHidden, kWidth, 17), {}}};
    up.adapters[0]->a = gate.adapters[0]->a;  // as the parts of a fused tensor have
    up.adapters.push_back(factors(kHidden, kWidth, 1));
    down = {matrix(kWidth, kHidden, Format::f32), {}, {{}, factors(kWidth, kHidden, 16)}};
    head = {matrix(kVocab, kWidth, format), {}, {factors(kVocab, kWidth, 3)}};

    Tensor &x = plan.add_tensor(kWidth, RowSet::all), &hidden = plan.add_tensor(kHidden, x.rows);
    Tensor &kept = plan.add_tensor(kWidth, RowSet::outputs),
           &last = plan.add_tensor(kWidth, RowSet::logits),
           &logits = plan.add_tensor(kVocab, RowSet::logits);
    plan.add(embed_op(table, 3, {}, x, false, of_table));
    plan.add(ffn_up_op(x, {}, gate, up, Activation::sigmoid, hidden));
    plan.add(project_op(hidden, {}, {down}, {&x}, {0.5f, 0, true}));
    plan.add(select_rows_op(x, kept));
    plan.add(select_rows_op(kept, last));
    plan.add(project_op(last, {}, {head}, {&logits}, {}));
    plan.allow_adapters(kAdapters);
    plan.finish(logits, nullptr);
  }

  Matrix matrix(int rows, int columns, Format format) {
    const std::vector<float> weights = random_floats(rows * columns, 0.15f);
    Buffer<uint8_t>& packed = memory.emplace_back(packed_bytes(format, rows, columns));
    pack(team, {reinterpret_cast<const uint8_t*>(weights.data()), 4 * weights.size()}, Source::f32,
         rows, columns, format, packed);
    return {packed.data(), format, rows, columns};
  }

  Numbers expected(int token, int adapter) const {
    Numbers x = row_of(table, token);
    if (const LowRank* factors = chosen(of_table, adapter)) {
      add_product(factors->b, row_of(factors->a, token), factors->scale, x);
    }
    for (double& value : x) value *= 3;
    Numbers hidden = apply(up, adapter, x);
    const Numbers gates = apply(gate, adapter, x);
    for (int i = 0; i < kHidden; ++i) hidden[i] /= 1 + std::exp(-gates[i]);
    const Numbers added = apply(down, adapter, hidden);
    for (int i = 0; i < kWidth; ++i) x[i] += 0.5 * added[i];
    return apply(head, adapter, x);
  }

  Pool pool;
  Team team;
  Plan plan;
  std::deque<Buffer<uint8_t>> memory;
  Matrix table;
  Adapters of_table;
  Linear gate, up, down, head;
};

Span span_of(int adapter, int length, int read_rows, Want want = Want::logits) {
  Span span;
  for (int i = 0; i < length; ++i) span.tokens.push_back((i + length) % kVocab);
  span.adapter = adapter;
  span.want = want;
  span.read_rows = read_rows;
  return span;
}

void test_rows(const Kernels& kernels, Format format, double tolerance) {
  Model busy(kernels, 3, format), alone(kernels, 1, format);
  const std::vector<Span> spans = {span_of(1, 4, 2, Want::hidden_states),
                                   span_of(0, 70, 30),
                                   span_of(-1, 3, 3),
                                   span_of(2, 1, 1),
                                   span_of(0, 2, 0),
                                   span_of(1, 27, 25)};
  const std::vector<Outcome> outcomes = *busy.plan.run(spans);
  for (size_t i = 1; i < spans.size(); ++i) {
    for (int row = 0; row < spans[i].read_rows; ++row) {
      std::vector<Span> one = {span_of(spans[i].adapter, 1, 1)};
      one[0].tokens = {spans[i].tokens.end()[row - spans[i].read_rows]};
      alone.plan.run(one);
      const std::span got = busy.plan.result(RowSet::logits, outcomes[i].first_output + row);
      CHECK(std::ranges::equal(got, alone.plan.result(RowSet::logits, 0)));
      if (row > 2) continue;
      const Numbers expected = busy.expected(one[0].tokens[0], one[0].adapter);
      for (int token = 0; token < kVocab; ++token) {
        CHECK_NEAR(got[token], expected[token], tolerance);
      }
    }
  }
}

void test_refusals(const Kernels& kernels) {
  Model model(kernels, 1, Format::f32);
  for (int adapter : {-2, kAdapters}) {
    CHECK(refused([&] { model.plan.run({span_of(adapter, 1, 1)}); }));
  }
  Tensor &x = model.plan.add_tensor(kWidth, RowSet::all),
         &out = model.plan.add_tensor(kHidden, RowSet::all);
  // The rows and columns of A and of B.
  const auto adapters = [&](std::array<int, 4> sizes, Format format = Format::f16) {
    return Adapters{LowRank{model.matrix(sizes[0], sizes[1], Format::f16),
                            model.matrix(sizes[2], sizes[3], format), 1}};
  };
  const auto projects = [&](const Adapters& given) {
    return !refused([&] { project_op(x, {}, {{model.up.matrix, {}, given}}, {&out}, {}); });
  };
  const auto embeds = [&](const Adapters& given) {
    return !refused([&] { embed_op(model.table, 1, {}, x, false, given); });
  };
  const std::array of_linear{4, kWidth, kHidden, 4}, of_table{kVocab, 4, kWidth, 4};
  CHECK(projects(adapters(of_linear)) && !projects(adapters(of_linear, Format::q8)));
  CHECK(embeds(adapters(of_table)) && !embeds(adapters(of_table, Format::q8)));
  for (int i = 0; i < 4; ++i) {
    std::array linear = of_linear, table = of_table;
    --linear[i], --table[i];
    CHECK(!projects(adapters(linear)) && !embeds(adapters(table)));
  }
}

}  // namespace

void test_lora(const Kernels& kernels) {
  test_rows(kernels, Format::f32, 1e-4);
  test_rows(kernels, Format::q8, 0.06);
  test_refusals(kernels);
}

}  // namespace forerun
