// Attention over one segment of the 8-bit cache, under the rules of attend.h. Scores are powers of
// two rather than of e. The dots are exact and no multiply is fused with an add, so that every
// instruction set gives the same bits.

constexpr int kQueryTile = kFloatTile * 2 / 3;  // which leaves registers for the products
constexpr int kSegmentPages = kSegment / kPage;
using SegmentWeights = PageWeights[kSegmentPages][kMaxQueries];

template <class Part>
inline const Part* part_of(const uint8_t* head, size_t offset) {
  return reinterpret_cast<const Part*>(head + offset);
}

// 2^x for x below 127, from the coefficients of a polynomial on [-1/2, 1/2], highest first and
// without its constant, 1. Exactly 0 below -40, which masking relies on.
template <int Terms>
FORERUN_INLINE Vec two_to_the(Vec x, const float (&terms)[Terms]) {
  const Vec whole = nearest(x), rest = x - whole;
  Vec series = splat(terms[0]) * rest;
#pragma GCC unroll 8
  for (int i = 1; i < Terms; ++i) series = (series + splat(terms[i])) * rest;
  return zero_where_less((series + splat(1.0f)) * power_of_two(whole), x, splat(-40.0f));
}
constexpr float kRoughPower[] = {0.23986402f, 0.70294179f};  // within 0.2%, less than 8 bits lose
constexpr float kFinePower[] = {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f,
                                5.5504109e-2f, 0.24022651f,   0.69314718f};  // within 2e-7

// Scores of the panel of 16 keys that has this slot of the page. `out` is a row of Scores.
template <int Queries>
__attribute__((noinline)) void score_panel(const uint8_t* head, int head_dim, int slot,
                                           const QueryBlock* const* queries, float* out,
                                           const uint8_t* fetch) {
  const KeyPanel* keys = part_of<KeyPanel>(head, keys_at(head_dim, slot));
  const int blocks = ceil_div(head_dim, kBlock);
  for (int block = 0; block < blocks; ++block) {
    Vec dots[Queries];
    key_dots<Queries>(keys[block], queries, block, dots,
                      fetch + keys_at(head_dim, slot) + block * sizeof(KeyPanel));
#pragma GCC unroll 16
    for (int q = 0; q < Queries; ++q) dots[q] = dots[q] * splat(queries[q][block].scale);
    if (block) {
#pragma GCC unroll 16
      for (int q = 0; q < Queries; ++q) dots[q] = dots[q] + load(out + q * kScoresStride);
    }
    if (block == blocks - 1) {
      const Vec scales = load(part_of<float>(head, 0) + slot / kPanel * kPanel);
#pragma GCC unroll 16
      for (int q = 0; q < Queries; ++q) dots[q] = dots[q] * scales;
    }
#pragma GCC unroll 16
    for (int q = 0; q < Queries; ++q) store(out + q * kScoresStride, dots[q]);
  }
}

// Scores of the segment's paged keys, rounded up to whole panels, and of the queries' paths.
inline void score_q8_keys(const HeadCache& cache, const Query* queries, int count, int start,
                          Scores* scores, const Route& route) {
  const QueryBlock* blocks[kMaxQueries];
  for (int q = 0; q < count; ++q) blocks[q] = queries[q].blocks;
  for (int position = route.begin; position < route.end; position += kPanel) {
    if (!is_chosen(queries, count, position)) continue;
    const uint8_t *head = page_at<uint8_t>(cache, position), *fetch = route.after_keys(position);
    prefetch(fetch, position % kPage / kPanel * kValueScalesAt, kValueScalesAt);
    for_each_tile<kQueryTile>(count, [&](auto size, int first) {
      score_panel<decltype(size)::value>(head, cache.head_dim, position % kPage, blocks + first,
                                         scores[first] + position - start, fetch);
    });
  }
  for (int q = 0; q < count; ++q) {
    score_path(queries[q], start, scores[q], [&](int slot, float* lanes) {
      score_panel<1>(scratch_at<uint8_t>(cache, slot), cache.head_dim, slot % kPage, blocks + q,
                     lanes, cache.scratch);
    });
  }
}

// Rounds one page's weights, which are floats that are not negative.
FORERUN_INLINE void round_weights(const float* weights, float mass, PageWeights& out) {
  out.scale = mass * (1 / kHeaviestHalf);
  const Vec inverse = splat(inverse_of(out.scale));
  // Floats from 2^23 are whole numbers, with the number in their low bits.
  float rounded[kPage];
  for (int i = 0; i < kPage; i += kPanel) {
    store(rounded + i, load(weights + i) * inverse + splat(0x1p23f));
  }
  uint32_t __attribute__((vector_size(kPage))) eights[4];
  __builtin_memcpy(eights, rounded, sizeof eights);
  const auto words = (eights[0] & 255) | eights[1] << 8 | eights[2] << 16 | eights[3] << 24;
  __builtin_memcpy(out.codes, &words, kPage);
}

// Turns scores [0, padded) into a query's weights, and starts its partial. The maximum is rounded
// down to a whole number, so that merging multiplies only by powers of two.
inline void softmax_q8(float* scores, int padded, const float* value_scales, float* partial,
                       PageWeights* weights, const uint8_t* fetch) {
  Vec first = load(scores), second = load(scores + kPanel);
  for (int i = kPage; i < padded; i += kPage) {
    first = max(first, load(scores + i));
    second = max(second, load(scores + i + kPanel));
  }
  const float largest = __builtin_floorf(max_lane(max(first, second)));
  Vec sum = splat(0.0f);
  for (int i = 0; i < padded; i += kPanel) {
    prefetch(fetch, size_t(i) * 8, 128);
    const Vec powers = two_to_the(load(scores + i) - splat(largest), kRoughPower);
    sum = sum + powers;
    store(scores + i, powers * load(value_scales + i));
  }
  float masses[kSegmentPages];
  for (int i = 0; i < padded; i += kPage) {
    masses[i / kPage] =
        larger_of(sum_lanes(load(scores + i)), sum_lanes(load(scores + i + kPanel)));
  }
  for (int i = 0; i < padded; i += kPage) {
    round_weights(scores + i, masses[i / kPage], weights[i / kPage * kMaxQueries]);
  }
  partial[0] = largest;
  partial[1] = sum_lanes(sum);
}

inline void soft_cap_q8(float* scores, int padded, float cap) {
  for (int i = 0; i < padded; i += kPanel) {
    const Vec grown = two_to_the(min(splat(64.0f), load(scores + i) * splat(2 / cap)), kFinePower);
    store(scores + i, (grown - splat(1.0f)) / (grown + splat(1.0f)) * splat(cap * kLog2E));
  }
}

// Adds `panels` panels of one page's values to the partials' dimensions from `out`.
inline void add_q8_values(const ValuePanel* values, int panels, const PageWeights* weights,
                          int count, float* out, size_t stride, const uint8_t* fetch) {
  for_each_tile<kQueryTile>(count, [&](auto size, int first) {
    constexpr int kQueries = decltype(size)::value;
    for (int panel = 0; panel < panels; ++panel) {
      Vec dots[kQueries];
      value_dots<kQueries>(values[panel], weights + first, dots,
                           fetch + panel * sizeof(ValuePanel));
#pragma GCC unroll 16
      for (int q = 0; q < kQueries; ++q) {
        float* sums = out + (first + q) * stride + panel * kPanel;
        store(sums, load(sums) + dots[q] * splat(weights[first + q].scale));
      }
    }
  });
}

// A page's slots share one integer sum. So where a path runs through the page from `position`, its
// values are first put where they would lie once accepted.
inline void add_path_values(const HeadCache& cache, const Query& query, int position,
                            const PageWeights* weights, int count, float* out) {
  const size_t offset = values_at(cache.head_dim);
  const int first = greater(0, position - query.paged);
  const int last = lesser(query.path_length, position + kPage - query.paged);
  for (int panel = 0; panel < ceil_div(cache.head_dim, kPanel); ++panel) {
    alignas(64) ValuePanel values;
    values = position < query.paged
                 ? part_of<ValuePanel>(page_at<uint8_t>(cache, position), offset)[panel]
                 : ValuePanel{};
    for (int step = first; step < last; ++step) {
      const int from = query.path[step], to = (query.paged + step) % kPage;
      const ValuePanel& kept = part_of<ValuePanel>(scratch_at<uint8_t>(cache, from), offset)[panel];
      for (int d = 0; d < kPanel; ++d) {
        values.codes[to % 8][d][to / 8] = kept.codes[from % 8][d][from % kPage / 8];
      }
    }
    add_q8_values(&values, 1, weights, count, out + panel * kPanel, partial_floats(cache.head_dim),
                  cache.scratch);
  }
}

void score_q8(const HeadCache& cache, const Query* queries, int count, int segment,
              Scores* scores) {
  const int start = segment * kSegment;
  score_q8_keys(cache, queries, count, start, scores, Route(cache, queries, count, start, 0, 2));
}

void attend_q8(const HeadCache& cache, const Query* queries, int count, int segment, float cap,
               float* partials) {
  const int start = segment * kSegment, limit = start + kSegment;
  const size_t stride = partial_floats(cache.head_dim);
  const Route route(cache, queries, count, start, values_at(cache.head_dim), 2);
  alignas(64) Scores scores[kMaxQueries];
  score_q8_keys(cache, queries, count, start, scores, route);

  alignas(64) float paged_scales[kSegment], own_scales[kSegment];
  for (int i = 0; i < kSegment; i += kPanel) {
    const bool is_paged = route.begin <= start + i && start + i < route.end;
    store(paged_scales + i,
          is_paged
              ? load(part_of<float>(page_at<uint8_t>(cache, start + i), kValueScalesAt) + i % kPage)
              : splat(0.0f));
  }

  SegmentWeights weights;
  int end = start, first_path = limit;
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    float* partial = partials + q * stride;
    for (size_t i = 0; i < stride; i += kPanel) store(partial + i, splat(0.0f));
    const Sight sight(query, start);
    const int padded = sight.any ? round_up(sight.seen, kPage) : 0;
    for (int page = padded / kPage; page < kSegmentPages; ++page) weights[page][q] = {};
    if (!sight.any) continue;
    end = greater(end, start + sight.seen);

    const PathRange range(query, start);
    const bool has_path = range.first < range.last;
    if (has_path) {
      first_path = lesser(first_path, query.paged);
      __builtin_memcpy(own_scales, paged_scales, sizeof own_scales);
    }
    for (int step = range.first; step < range.last; ++step) {
      const int slot = query.path[step];
      own_scales[query.paged + step - start] =
          part_of<float>(scratch_at<uint8_t>(cache, slot), kValueScalesAt)[slot % kPage];
    }
    if (cap != 0) soft_cap_q8(scores[q], padded, cap);
    sight.mask(scores[q], padded);
    softmax_q8(scores[q], padded, has_path ? own_scales : paged_scales, partial, &weights[0][q],
               route.during_softmax(q));
  }

  for (int position = route.begin; position < end; position += kPage) {
    const PageWeights* own = weights[(position - start) / kPage];
    float* out = partials + kPartialHeader;
    if (position + kPage > first_path) {
      for (int q = 0, heads; q < count; q += heads) {
        heads = heads_of_row(queries + q, count - q);
        add_path_values(cache, queries[q], position, own + q, heads, out + q * stride);
      }
    } else if (is_page_chosen(queries, count, position)) {
      add_q8_values(
          part_of<ValuePanel>(page_at<uint8_t>(cache, position), values_at(cache.head_dim)),
          ceil_div(cache.head_dim, kPanel), own, count, out, stride, route.after_values(position));
    }
  }
}

void merge_q8(float* running, const float* next, int head_dim) {
  if (next[1] == 0) return;
  if (running[1] == 0) running[0] = -kInfinity;
  const float largest = larger_of(running[0], next[0]);
  const auto factor = [&](float own) {
    return own - largest < -100 ? splat(0.0f) : power_of_two(splat(own - largest));
  };
  const Vec keep = factor(running[0]), add = factor(next[0]);
  for (size_t i = 0; i < partial_floats(head_dim); i += kPanel) {
    store(running + i, load(next + i) * add + load(running + i) * keep);
  }
  running[0] = largest;
}
