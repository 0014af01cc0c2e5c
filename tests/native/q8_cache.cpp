// Attention over the 8-bit cache: near that in doubles, and always with the portable kernels' bits.
#include <algorithm>
#include <numeric>
#include <span>

#include "check.h"
#include "kv_cache.h"

namespace forerun {
namespace {

using Floats = std::vector<float>;

// The queries are those of the last positions.
struct Text {
  int head_dim, length, window;
  float cap;
  int count = lesser(length, 19);
  Floats keys = random_floats(length * head_dim), values = random_floats(length * head_dim);
  Floats queries = random_floats(count * head_dim, 2 / std::sqrt(float(head_dim)));

  int end(int query) const { return length - count + 1 + query; }
  int first(int query) const { return window ? greater(0, end(query) - window) : 0; }
};

// If `drafted`, all but the first query see their last keys in scratch slots.
Floats attend(const Kernels& kernels, const Text& text, bool drafted, int at_once) {
  const int size = text.head_dim, pages = ceil_div(text.length, kPage), known = text.end(0);
  KvCache cache(1, 1, size, 0, pages, KvCache::least_page_bytes(1, 1, size, KvFormat::q8),
                KvFormat::q8);
  cache.reserve_scratch(3 * text.count);
  std::vector<int> table(pages), path;
  std::iota(table.rbegin(), table.rend(), 0);
  for (int page : table) cache.commit_page(page);
  Floats room(cache.room_floats()), broken(size, NAN), huge(size, INFINITY);
  // What an earlier text left in the pages must not matter.
  for (int at = text.length - text.count; at < pages * kPage; ++at) {
    const float* stale = (at % 2 ? broken : huge).data();
    cache.write(kernels, cache.paged(table.data(), at), 0, 0, stale, stale, room.data());
  }
  for (int at = 0; at < text.length; ++at) {
    const bool is_guess = drafted && at >= known;
    if (is_guess) path.push_back(3 * (text.length - at) - 1);
    cache.write(kernels, is_guess ? cache.scratch(path.back()) : cache.paged(table.data(), at), 0,
                0, &text.keys[at * size], &text.values[at * size], room.data());
  }

  std::vector<QueryBlock> blocks(text.count * cache.query_blocks());
  std::vector<Query> queries;
  for (int q = 0; q < text.count; ++q) {
    QueryBlock* own = &blocks[q * cache.query_blocks()];
    kernels.round_query(&text.queries[q * size], size, room.data(), own);
    const int steps = drafted ? q : 0;
    queries.push_back(
        {nullptr, text.first(q), text.end(q) - steps, path.data(), steps, nullptr, own});
  }
  const size_t stride = partial_floats(size);
  Floats running(text.count * stride), next(running.size()), out;
  for (int segment = 0; segment * kSegment < text.length; ++segment) {
    for (int q = 0; q < text.count; q += at_once) {
      kernels.q8.attend(cache.head(0, 0, table.data()), &queries[q],
                        lesser(at_once, text.count - q), segment, text.cap,
                        &(segment ? next : running)[q * stride]);
    }
    for (int q = 0; segment && q < text.count; ++q) {
      kernels.q8.merge(&running[q * stride], &next[q * stride], size);
    }
  }
  for (int i = 0; i < text.count * size; ++i) {
    const float* partial = &running[i / size * stride];
    out.push_back(partial[kPartialHeader + i % size] / partial[1]);
  }
  return out;
}

Floats attend_in_every_way(const Kernels& kernels, const Text& text) {
  const Floats got = attend(kernels, text, false, kMaxQueries);
  CHECK(got == attend(kernels, text, true, kMaxQueries));
  CHECK(got == attend(kernels, text, true, 1));
  CHECK(got == attend(kPortableKernels, text, false, kMaxQueries));
  return got;
}

// A rounding error is about 1/128 of a vector's length, in a random direction. So a score is off by
// about |query| |key| / (90 sqrt(head_dim)), and a result by that much of its values' weighted
// length. Rounding the weights and the values adds at most about 1/40 of that length.
void check(const Kernels& kernels, const Text& text) {
  const int size = text.head_dim;
  const Floats got = attend_in_every_way(kernels, text);
  const auto dot = [&](const float* a, const float* b) {
    return std::inner_product(a, a + size, b, 0.0);
  };
  for (int q = 0; q < text.count; ++q) {
    const float* query = &text.queries[q * size];
    std::vector<double> sums(size);
    double total = 0, variance = 0, error = 0;
    for (int at = text.first(q); at < text.end(q); ++at) {
      const float *key = &text.keys[at * size], *value = &text.values[at * size];
      const double score = dot(query, key);
      const double weight = std::exp(text.cap ? text.cap * std::tanh(score / text.cap) : score);
      const double relative = dot(query, query) * dot(key, key) / (90 * 90 * size) + 1.0 / 40 / 40;
      variance += weight * weight * dot(value, value) * relative;
      total += weight;
      for (int d = 0; d < size; ++d) sums[d] += weight * value[d];
    }
    for (int d = 0; d < size; ++d) error += std::pow(got[q * size + d] - sums[d] / total, 2);
    CHECK(std::sqrt(error) <= 3 * std::sqrt(variance) / total);
  }
}

// Parallel queries and keys, and equal weights on the largest values, fill the 16-bit sums.
void test_largest_sums(const Kernels& kernels, int head_dim) {
  Text text{head_dim, 70, 0, 0};
  for (int i = 0; i < text.length * head_dim; ++i) {
    text.keys[i] = text.queries[i % (text.count * head_dim)] * (i / head_dim % 2 ? 1 : -1);
  }
  check(kernels, text);
  std::ranges::fill(text.keys, 0.0f);
  for (int i = 0; i < text.length * head_dim; ++i) text.values[i] = i % 2 ? 3 : -3;
  // Sixteen equal weights are all rounded the same way, by up to a half in 250 / 16.
  for (float got : attend_in_every_way(kernels, text)) CHECK_NEAR(std::abs(got), 3, 3 * 8.0 / 250);
}

// Rounded without the rotation, the other dimensions of these keys would lose most of their bits.
void test_outliers(const Kernels& kernels, int head_dim) {
  Text text{head_dim, 40, 0, 0};
  for (int at = 0; at < text.length; ++at) text.keys[at * head_dim + 3] = 60;
  for (int q = 0; q < text.count; ++q) text.queries[q * head_dim + 3] = 0;
  check(kernels, text);
}

void test_what_is_not_a_number_stays_so(const Kernels& kernels) {
  for (Floats Text::* part : {&Text::keys, &Text::values, &Text::queries}) {
    Text text{16, 1, 0, 0};
    (text.*part)[5] = NAN;
    CHECK(std::isnan(attend(kernels, text, false, 1)[0]));
  }
}

}  // namespace

void test_q8_cache(const Kernels& kernels) {
  for (int length : {1, 17, 33, 256, 263, 530}) {
    check(kernels, {6, length, 0, 0});
    check(kernels, {40, length, 270, 0});
    check(kernels, {16, length, 5, 2});
  }
  for (int head_dim : {64, 80, 96, 128, 512}) {
    check(kernels, {head_dim, 40, 0, 0});
    test_outliers(kernels, head_dim);
  }
  for (int head_dim : {32, 64}) test_largest_sums(kernels, head_dim);
  test_what_is_not_a_number_stays_so(kernels);
}

}  // namespace forerun
