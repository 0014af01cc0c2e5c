// Experts, recurrences and sparse attention in one plan, with sizes that fill no panel. However a
// text is cut into steps, guessed or threaded, its last logits have to have the same bits.
#include <algorithm>

#include "check.h"
#include "pack.h"
#include "plan.h"

namespace forerun {
namespace {

constexpr int kVocab = 21, kWidth = 40, kTokens = 280;

// Reads the text in chunks, until its last `guessed` tokens. Those come from sampling: one a step,
// or with `text`, as a draft that is right, beside a wrong branch. Returns logits and then tokens.
std::vector<float> run_hybrid(const Kernels& kernels, KvFormat kv, int threads, int chunk,
                              const std::vector<float>* text = nullptr) {
  random_bits.seed(2);
  Pool pool;
  Team team(pool, threads);
  std::deque<Buffer<uint8_t>> memory;
  const auto bytes_of = [](const std::vector<float>& floats) {
    return std::span(reinterpret_cast<const uint8_t*>(floats.data()), 4 * floats.size());
  };
  const auto linear = [&](int rows, int columns, Format format, int experts = 1) {
    const size_t size = packed_bytes(format, rows, columns);
    Buffer<uint8_t>& packed = memory.emplace_back(experts * size);
    for (int i = 0; i < experts; ++i) {
      pack(team, bytes_of(random_floats(rows * columns, 0.2f)), Source::f32, rows, columns, format,
           std::span(packed).subspan(i * size, size));
    }
    const int padded = experts == 1 ? rows : experts * round_up(rows, kPanel);
    return Linear{{packed.data(), format, padded, columns}, random_floats(experts * rows, 0.1f)};
  };
  const auto norm = [](int size) { return Norm{random_floats(size), {}, 1e-5f, false}; };

  KvCache cache(1, 2, 10, 0, 10, KvCache::least_page_bytes(1, 2, 10, kv), kv);
  KvCache index(1, 1, 6, 0, 10, KvCache::least_page_bytes(1, 1, 6, kv), kv);
  std::vector<float> states(2 * 1000, NAN);
  Plan plan(kernels, team, {&cache, &index}, {states.data(), 1000, 2});
  const Context& context = plan.context();
  const auto tensor = [&](int size, RowSet rows = RowSet::all) -> Tensor& {
    return plan.add_tensor(size, rows);
  };
  const auto projected = [&](Tensor& input, int size, Format format = Format::q8) -> Tensor& {
    Tensor& output = tensor(size, input.rows);
    plan.add(
        project_op(input, norm(input.width), {linear(size, input.width, format)}, {&output}, {}));
    return output;
  };

  const std::vector<float> rows = random_floats(kVocab * kWidth), grams = random_floats(30 * 10);
  Tensor &x = tensor(kWidth), &hashed = tensor(kWidth);
  plan.add(look_up_op(Table({bytes_of(rows)}, Source::f32, kWidth), 1, x));
  const Table table({bytes_of(grams).first(800), bytes_of(grams).subspan(800)}, Source::f32, 10);
  plan.add(
      look_up_ngrams_op(context, table, {0, {3, 5, 7}, {7, 7, 7, 9}, {0, 7, 14, 21}, 2}, hashed));
  plan.add(spread_op(hashed, &projected(x, 1), 0.5f, x, true));

  Tensor &qkv = tensor(2 * 7 + kWidth), &mixed = tensor(kWidth);
  plan.add(convolve_op(context, {16, 3, 2, random_floats(3 * qkv.width), {}, Activation::silu},
                       projected(x, qkv.width), qkv));
  plan.add(delta_rule_op(context, {300, 1, 2, 7, 20, false, {-3, -2}, true, {0, 1}}, qkv,
                         projected(x, 2), projected(x, 2), mixed));
  plan.add(norm_op(mixed, norm(20), x, true, 20));

  Tensor &pooled = tensor(6), &selection = tensor(9);
  const Rotary &rotary = plan.add_rotary({1, 0.1f}, 1),
               &shifted = plan.add_rotary({1, 0.1f}, 1, -2);
  plan.add(
      convolve_op(context, {800, 3, 1, {}, {}, Activation::identity}, projected(x, 6), pooled));
  plan.add(select_blocks_op(context, {1, 0, norm(6), norm(6), 3}, rotary, shifted, projected(x, 18),
                            pooled, selection));
  const Attention attention{0,    0,  0.3f,       0, {}, {}, norm(10), random_floats(4),
                            0.1f, 50, &selection, 3};
  Tensor &keys = projected(x, 20), &values = projected(x, 20);
  plan.add(attend_op(context, attention, rotary, projected(x, kWidth), &keys, &values, mixed));
  plan.add(spread_op(mixed, nullptr, 1, x, true));
  plan.add(attend_op(context, attention, rotary, projected(x, kWidth), nullptr, nullptr, mixed));
  Tensor& gate = projected(x, kWidth);
  plan.add(activate_op(gate, Activation::sigmoid, &mixed, gate));
  plan.add(spread_op(gate, nullptr, 1, x, true));

  const Experts experts{linear(37, kWidth, Format::q4, 20),
                        linear(37, kWidth, Format::f16, 20),
                        linear(kWidth, 37, Format::q8, 20),
                        Activation::silu,
                        1.7f,
                        2};
  plan.add(experts_op(x, norm(kWidth), projected(x, 20, Format::f32), experts,
                      {3, true, true, 1, random_floats(20, 0.1f), {}}, x, true));

  Tensor &kept = tensor(kWidth, RowSet::outputs), &last = tensor(kWidth, RowSet::logits);
  plan.add(columns_op(x, 0, kept));
  plan.add(select_rows_op(kept, last));
  plan.finish(projected(last, kVocab), nullptr);

  Sampler sampler(kVocab, {1, 0, 1, 0, 1, 0, 0, {}, 5}, {});
  std::vector<Span> spans(1);
  Span& span = spans[0];
  span.tables.assign(2, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  span.state = 1;
  for (; span.start < kTokens; span.start += int(span.tokens.size())) {
    span.tokens.resize(lesser(chunk, kTokens - span.start));
    for (int& token : span.tokens) token = random_bits() % kVocab;
    plan.run(spans);
  }
  span.want = Want::sample;
  span.sampler = &sampler;
  span.tokens = {1};
  for (int depth = 0; text && depth < 8; ++depth) {
    const int token = int((*text)[kVocab + depth]);
    span.guesses.insert(span.guesses.end(), {(token + 1) % kVocab, token});
    span.parents.insert(span.parents.end(), 2, 2 * depth - 1);
  }
  while (sampler.output().size() < 10) {
    span.start += int((*plan.run(spans))[0].tokens.size());
    span.tokens = {kLastSample};
    span.guesses = span.parents = {};
  }
  const std::span<const float> logits = plan.result(RowSet::logits, 0);
  std::vector<float> all(logits.begin(), logits.end());
  all.insert(all.end(), sampler.output().begin(), sampler.output().end());
  return all;
}

}  // namespace

void test_blocks(const Kernels& kernels) {
  for (KvFormat kv : {KvFormat::f16, KvFormat::q8}) {
    const std::vector<float> plain = run_hybrid(kernels, kv, 1, kTokens);
    CHECK(std::ranges::all_of(plain, [](float value) { return std::isfinite(noted(value)); }));
    CHECK(run_hybrid(kernels, kv, 3, 5) == plain);
    CHECK(run_hybrid(kernels, kv, 2, 100, &plain) == plain);
  }
}

}  // namespace forerun
