// The pool, and a whole plan on it: above all for the sanitizers to watch.
#include <algorithm>
#include <chrono>

#include "check.h"
#include "gptq.h"
#include "pack.h"
#include "plan.h"

namespace forerun {
namespace {

void test_team(Pool& pool, int threads) {
  Team team(pool, threads);
  for (int job = 0; job < 300; ++job) {
    std::vector<int> visits(job % 23);
    team.run(int(visits.size()), [&](int index, int thread) { visits[index] += thread < threads; });
    CHECK(std::ranges::count(visits, 1) == std::ssize(visits));
    if (job % 100 == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(5));  // workers doze off
  }
}

// Teams of several sizes come and go on their own threads, and take turns on one pool.
void test_shared_pool() {
  Pool pool;
  std::vector<std::thread> callers;
  for (int threads : {1, 2, 3, 5}) {
    callers.emplace_back([&pool, threads] {
      for (int round = 0; round < 3; ++round) test_team(pool, threads);
    });
  }
  for (std::thread& caller : callers) caller.join();
}

// One layer with random weights: a long prompt, then a step with a tree of guesses beside a second
// sequence. Returns the last step's logits and tokens, and some weights fitted to it.
std::vector<float> run_layer(const Kernels& kernels, int threads) {
  random_bits.seed(1);
  const int vocab_size = 45, width = 40, hidden = 300;
  Pool pool;
  Team team(pool, threads);
  std::deque<Buffer<uint8_t>> memory;
  const auto linear = [&](int rows, int columns, Format format) {
    const std::vector<float> weights = random_floats(rows * columns, 0.3f);
    Buffer<uint8_t>& packed = memory.emplace_back(packed_bytes(format, rows, columns));
    const std::span bytes(reinterpret_cast<const uint8_t*>(weights.data()), 4 * weights.size());
    pack(team, bytes, Source::f32, rows, columns, format, packed);
    return Linear{{packed.data(), format, rows, columns}, random_floats(rows)};
  };
  const Norm norm{random_floats(width), {}, 1e-5f, false};

  KvCache full(1, 2, 10, 0, 11, KvCache::least_page_bytes(1, 2, 10));
  KvCache sliding(1, 2, 10, 20, 11, KvCache::least_page_bytes(1, 2, 10));
  Plan plan(kernels, team, {&full, &sliding});
  const auto tensor = [&](int size, RowSet rows = RowSet::all) -> Tensor& {
    return plan.add_tensor(size, rows);
  };
  Tensor &x = tensor(width), &q = tensor(width), &k = tensor(20), &v = tensor(20),
         &mixed = tensor(width);
  Tensor &wide = tensor(hidden), &kept = tensor(width, RowSet::outputs);
  Tensor &last = tensor(width, RowSet::logits), &logits = tensor(vocab_size, RowSet::logits);
  plan.add(embed_op(linear(vocab_size, width, Format::q8).matrix, 1, {}, x));
  plan.add(project_op(x, norm,
                      {linear(width, width, Format::q4), linear(20, width, Format::q8),
                       linear(20, width, Format::f32)},
                      {&q, &k, &v}, {}));
  const Rotary& rotary = plan.add_rotary({1, 0.1f, 0.01f}, 1);
  for (int group : {0, 1}) {
    plan.add(attend_op(plan.context(), {group, 0, 0.3f, 0, {}, {}}, rotary, q, &k, &v, mixed));
    plan.add(norm_op(mixed, norm, x, true));
  }
  plan.add(ffn_up_op(x, norm, linear(hidden, width, Format::q4), linear(hidden, width, Format::q4),
                     Activation::silu, wide));
  plan.add(project_op(wide, {}, {linear(width, hidden, Format::q8)}, {&x}, {1, 0, true}));
  plan.add(select_rows_op(x, kept));
  plan.add(select_rows_op(kept, last));
  plan.add(project_op(last, norm, {linear(vocab_size, width, Format::q8)}, {&logits}, {}));
  plan.finish(logits, nullptr);

  const SamplingSettings settings{0.9f, 30, 0.9f, 0.01f, 1.2f, 0.1f, 0.1f, {{3, 1.0f}}, 5};
  Sampler first(vocab_size, settings, {}), second(vocab_size, settings, {});
  std::vector<Span> spans(1);
  spans[0].tables.assign(2, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  spans[0].want = Want::sample;
  for (int i = 0; i < 290; ++i) spans[0].tokens.push_back(random_bits() % vocab_size);
  spans[0].sampler = &first;
  plan.run(spans);

  spans[0].start = 290;
  for (int page = 0; page < 8; ++page) {
    sliding.discard_page(page);
    spans[0].tables[1][page] = kNoPage;
  }
  spans[0].tokens = {kLastSample};
  for (int token = 0; token < vocab_size; ++token) {  // one of these has to be right
    spans[0].guesses.push_back(token);
    spans[0].parents.push_back(-1);
  }
  spans[0].top_logprobs = 3;
  Span& other = spans.emplace_back();
  other.tables = {{10}, {10}};
  other.want = Want::sample;
  other.tokens = {4, 5, 6};
  other.sampler = &second;
  const std::vector<Outcome> outcomes = *plan.run(spans);
  CHECK(outcomes[0].tokens.size() == 2);

  std::vector<float> all(outcomes[0].tokens.begin(), outcomes[0].tokens.end());
  for (int row = 0; row < vocab_size + 2; ++row)
    std::ranges::copy(plan.result(RowSet::logits, row), std::back_inserter(all));
  spans.resize(1);
  spans[0] = {.tables = {{0}, {0}}, .tokens = std::vector<int>(30, 7)};
  const GptqQuantizer quantizer(plan.catch_up(spans), wide, {});
  std::vector<uint8_t> rounded(37 * quantizer.columns() / kBlock * 18);
  quantizer.round(random_floats(37 * quantizer.columns()), rounded);
  all.insert(all.end(), rounded.begin(), rounded.end());
  return all;
}

}  // namespace

void test_threads(const Kernels& kernels) {
  const std::vector<float> alone = run_layer(kernels, 1);
  std::ranges::for_each(alone, noted);
  for (int threads : {2, 5}) CHECK(run_layer(kernels, threads) == alone);
  test_shared_pool();
}

}  // namespace forerun
