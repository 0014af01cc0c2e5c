// Attention over one segment of keys. A query's result depends only on the keys and values that it
// sees, in order of position: not on its tile, nor on whether they lie in pages or scratch slots.

// Where a tile gets its panel: it widens the halves, and may keep the floats for later tiles.
enum class Widening { once, and_keep, done };

// out[q] = the sum over k of panel[k] * x[q][offset + k], as one chain in order of k. With `Adds`,
// the chain starts from out[q]. As many bytes as the panel has are prefetched.
template <int Queries, bool Adds, Widening How = Widening::once>
FORERUN_INLINE void half_tile(const Half* panel, int depth, const float* const* x, size_t offset,
                              float* out, size_t stride, const uint8_t* fetch,
                              float* widened = nullptr) {
  Vec sums[Queries];
  const float* rows[Queries];
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) {
    sums[q] = Adds ? load(out + q * stride) : splat(0.0f);
    rows[q] = x[q] + offset;
  }
#pragma GCC unroll 2
  for (int k = 0; k < depth; ++k) {
    if (How != Widening::done) prefetch(fetch, k * kPanel * sizeof(Half), 1);
    const Vec lanes =
        How == Widening::done ? load(widened + k * kPanel) : load_half(panel + k * kPanel);
    if (How == Widening::and_keep) store(widened + k * kPanel, lanes);
#pragma GCC unroll 16
    for (int q = 0; q < Queries; ++q) sums[q] = fma(lanes, splat(rows[q][k]), sums[q]);
  }
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) store(out + q * stride, sums[q]);
}

// Inlined in a loop over tiles, it would run out of registers.
template <int Queries, bool Adds, Widening How, class... Arguments>
__attribute__((noinline)) void separate_tile(Arguments... arguments) {
  half_tile<Queries, Adds, How>(arguments...);
}

// The same for more queries than one tile holds. The halves are widened only once.
template <bool Adds>
inline void half_tiles(const Half* panel, int depth, const float* const* x, size_t offset,
                       int count, float* out, size_t stride, const uint8_t* fetch) {
  constexpr int kDeepest = 128;
  alignas(64) float widened[kDeepest * kPanel];
  const int part = lesser(depth, kDeepest);
  separate_tile<kFloatTile, Adds, Widening::and_keep>(panel, part, x, offset, out, stride, fetch,
                                                      +widened);
  const auto later_tile = [&](auto size, int first) FORERUN_INLINE_LAMBDA {
    separate_tile<decltype(size)::value, Adds, Widening::done>(
        panel, part, x + first, offset, out + first * stride, stride, fetch, +widened);
  };
  for_each_tile<kFloatTile>(count, later_tile, kFloatTile);
  if (part == depth) return;
  half_tiles<true>(panel + part * kPanel, depth - part, x, offset + part, count, out, stride,
                   fetch + part * kPanel * sizeof(Half));
}

// Calls body(multiply), where multiply is half_tile for `count` queries.
template <bool Adds, class Body>
FORERUN_INLINE void with_tiles(const float* const* x, int count, size_t stride, Body body) {
  if (count > kFloatTile) {
    return body([&](const Half* panel, int depth, size_t offset, float* out, const uint8_t* fetch) {
      half_tiles<Adds>(panel, depth, x, offset, count, out, stride, fetch);
    });
  }
  for_each_tile<kFloatTile>(count, [&](auto size, int) {
    body([&](const Half* panel, int depth, size_t offset, float* out, const uint8_t* fetch)
             FORERUN_INLINE_LAMBDA {
               half_tile<decltype(size)::value, Adds>(panel, depth, x, offset, out, stride, fetch);
             });
  });
}

// Scores of the segment's paged keys, rounded up to whole panels, and of the queries' paths.
inline void score_keys(const HeadCache& cache, const Query* queries, int count, int start,
                       Scores* scores, const Route& route) {
  const float* vectors[kMaxQueries];
  for (int q = 0; q < count; ++q) vectors[q] = queries[q].vector;
  with_tiles<false>(vectors, count, kScoresStride, [&](auto multiply) FORERUN_INLINE_LAMBDA {
    for (int position = route.begin; position < route.end; position += kPanel) {
      if (!is_chosen(queries, count, position)) continue;
      const size_t at = key_index(cache.head_dim, position & kPanel, 0);
      multiply(page_at<Half>(cache, position) + at, cache.head_dim, 0, scores[0] + position - start,
               route.after_keys(position) + at * sizeof(Half));
    }
  });
  for (int q = 0; q < count; ++q) {
    score_path(queries[q], start, scores[q], [&](int slot, float* lanes) {
      half_tile<1, false>(
          scratch_at<Half>(cache, slot) + key_index(cache.head_dim, slot & kPanel, 0),
          cache.head_dim, vectors + q, 0, lanes, 0, cache.scratch);
    });
  }
}

// Turns the scores into weights, and starts the partial with their maximum and sum.
inline void softmax(float* scores, const Sight& sight, float cap, float* partial,
                    const uint8_t* fetch) {
  const int padded = round_up(sight.seen, kPanel);
  if (!sight.any) {
    for (int i = 0; i < sight.seen; ++i) scores[i] = 0;
    return;
  }
  if (cap != 0) soft_cap(scores, padded, cap);
  sight.mask(scores, padded);
  const float largest = maximum(scores, padded);
  Vec sum = splat(0.0f);
  for (int i = 0; i < padded; i += kPanel) {
    prefetch(fetch, size_t(i) * 16, 256);
    const Vec weights = exp(load(scores + i) - splat(largest));
    store(scores + i, weights);
    sum = sum + weights;
  }
  partial[0] = largest;
  partial[1] = sum_lanes(sum);
}

// Adds `depth` consecutive slots of one page to the queries' partials. Their weights start at
// `offset`.
inline void add_values(const Half* page, int head_dim, int slot, int depth,
                       const float* const* weights, int offset, int count, float* partials,
                       const uint8_t* fetch) {
  with_tiles<true>(
      weights, count, partial_floats(head_dim), [&](auto multiply) FORERUN_INLINE_LAMBDA {
        const Half* values = page + value_index(head_dim, slot, 0);
        for (int dimension = 0; dimension < head_dim; dimension += kPanel) {
          multiply(values + dimension * kPage, depth, offset, partials + kPartialHeader + dimension,
                   fetch + dimension * kPage * sizeof(Half));
        }
      });
}

// Adds the values of paged slots [begin, end) of the segment from `start`.
inline void add_paged_values(const HeadCache& cache, const Query* queries, int count, int start,
                             int begin, int end, const float* const* weights, float* partials,
                             const Route& route) {
  for (int position = begin, depth; position < end; position += depth) {
    const int slot = position % kPage;
    depth = lesser(end - position, kPage - slot);
    if (is_page_chosen(queries, count, position - slot)) {  // or all their weights are zero
      add_values(page_at<Half>(cache, position), cache.head_dim, slot, depth, weights,
                 position - start, count, partials, route.after_values(position));
    }
  }
}

void score(const HeadCache& cache, const Query* queries, int count, int segment, Scores* scores) {
  const int start = segment * kSegment;
  score_keys(cache, queries, count, start, scores, Route(cache, queries, count, start, 0, 1));
}

void attend(const HeadCache& cache, const Query* queries, int count, int segment, float cap,
            float* partials) {
  const int start = segment * kSegment, limit = start + kSegment;
  const size_t stride = partial_floats(cache.head_dim);
  const Route route(cache, queries, count, start, value_index(cache.head_dim, 0, 0) * sizeof(Half),
                    1);
  const int begin = route.begin;
  alignas(64) Scores scores[kMaxQueries];
  score_keys(cache, queries, count, start, scores, route);

  const float* weights[kMaxQueries];
  int shared_end = limit;
  for (int q = 0; q < count; ++q) {
    float* partial = partials + q * stride;
    for (size_t i = 0; i < stride; i += kPanel) store(partial + i, splat(0.0f));
    softmax(scores[q], Sight(queries[q], start), cap, partial, route.during_softmax(q));
    weights[q] = scores[q];
    shared_end = greater(begin, lesser(shared_end, queries[q].paged));
  }

  // Rows of sparse attention choose different pages, so fewer of them skip more.
  const int together = queries[0].chosen ? kFloatTile : count;
  for (int q = 0; q < count; q += together) {
    add_paged_values(cache, queries + q, lesser(together, count - q), start, begin, shared_end,
                     weights + q, partials + q * stride, route);
  }
  // Then the values that only one row's heads see.
  for (int q = 0, heads; q < count; q += heads) {
    const Query& query = queries[q];
    heads = heads_of_row(queries + q, count - q);
    add_paged_values(cache, queries + q, heads, start, shared_end, lesser(query.paged, limit),
                     weights + q, partials + q * stride, route);
    const PathRange range(query, start);
    for (int step = range.first; step < range.last; ++step) {
      const int slot = query.path[step];
      add_values(scratch_at<Half>(cache, slot), cache.head_dim, slot % kPage, 1, weights + q,
                 query.paged + step - start, heads, partials + q * stride, cache.scratch);
    }
  }
}

void merge(float* running, const float* next, int head_dim) {
  // A sum of zero means that the query saw no key in that segment.
  if (next[1] == 0) return;
  if (running[1] == 0) running[0] = -kInfinity;
  const float largest = running[0] > next[0] ? running[0] : next[0];
  const Vec keep = exp(splat(running[0] - largest)), add = exp(splat(next[0] - largest));
  for (size_t i = 0; i < partial_floats(head_dim); i += kPanel) {
    store(running + i, fma(load(next + i), add, load(running + i) * keep));
  }
  running[0] = largest;
}
