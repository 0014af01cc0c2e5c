// Attention over one segment of keys. A query's result depends only on the keys and values that it
// sees, in order of position: not on its tile, nor on whether they lie in pages or scratch slots.

// sums[q] += the sum over k of panel[k] * x[q][offset + k], as one chain in order of k. As many
// bytes as the panel has are prefetched.
template <int Queries>
FORERUN_INLINE void half_tile(const Half* panel, int depth, const float* const* x, size_t offset,
                              Vec* sums, const uint8_t* fetch) {
  const float* rows[Queries];
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) rows[q] = x[q] + offset;
  float_tile<F16Weights, Queries>(panel, depth, rows, sums, uintptr_t(fetch) - uintptr_t(panel));
}

// Calls add(sums) with rows of `out` in registers. They start as they are with `Adds`, or at zero.
template <int Queries, bool Adds, class Add>
FORERUN_INLINE void in_registers(float* out, size_t stride, Add add) {
  Vec sums[Queries];
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) sums[q] = Adds ? load(out + q * stride) : splat(0.0f);
  add(sums);
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) store(out + q * stride, sums[q]);
}

// Scores of the panel of 16 keys that has this slot of the page. `out` is a row of Scores.
template <int Queries>
FORERUN_INLINE void score_halves(const Half* page, int head_dim, int slot,
                                 const float* const* vectors, float* out, const uint8_t* fetch) {
  const size_t at = key_index(head_dim, slot & kPanel, 0);
  in_registers<Queries, false>(out, kScoresStride, [&](Vec* sums) FORERUN_INLINE_LAMBDA {
    half_tile<Queries>(page + at, head_dim, vectors, 0, sums, fetch + at * sizeof(Half));
  });
}

// Scores of the segment's paged keys, rounded up to whole panels, and of the queries' paths.
inline void score_keys(const HeadCache& cache, const Query* queries, int count, int start,
                       Scores* scores, const Route& route) {
  const float* vectors[kMaxQueries];
  for (int q = 0; q < count; ++q) vectors[q] = queries[q].vector;
  for_each_tile<kFloatTile>(count, [&](auto size, int first) {
    constexpr int kQueries = decltype(size)::value;
    for (int position = route.begin; position < route.end; position += kPanel) {
      if (!is_chosen(queries + first, kQueries, position)) continue;
      score_halves<kQueries>(page_at<Half>(cache, position), cache.head_dim, position,
                             vectors + first, scores[first] + position - start,
                             route.after_keys(position));
    }
  });
  for (int q = 0; q < count; ++q) {
    score_path(queries[q], start, scores[q], [&](int slot, float* lanes) {
      score_halves<1>(scratch_at<Half>(cache, slot), cache.head_dim, slot, vectors + q, lanes,
                      cache.scratch);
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

// Consecutive slots of one page, whose weights start at `offset`. Both pointers are to dimension 0.
struct ValueRun {
  const Half* values;
  const uint8_t* fetch;
  int depth, offset;
};

// Adds the runs, in order, to the queries' partials.
inline void add_values(const ValueRun* runs, int length, int head_dim, const float* const* weights,
                       int count, float* partials) {
  const size_t stride = partial_floats(head_dim);
  for_each_tile<kFloatTile>(count, [&](auto size, int first) {
    constexpr int kQueries = decltype(size)::value;
    for (int dimension = 0; dimension < head_dim; dimension += kPanel) {
      float* out = partials + first * stride + kPartialHeader + dimension;
      const size_t at = size_t(dimension) * kPage;
      in_registers<kQueries, true>(out, stride, [&](Vec* sums) FORERUN_INLINE_LAMBDA {
        for (const ValueRun* run = runs; run < runs + length; ++run) {
          half_tile<kQueries>(run->values + at, run->depth, weights + first, run->offset, sums,
                              run->fetch + at * sizeof(Half));
        }
      });
    }
  });
}

// Adds the values of paged slots [begin, end) of the segment from `start`. A few queries wait on
// memory, so they take one page at a time. Many keep their sums in registers over all the pages.
inline void add_paged_values(const HeadCache& cache, const Query* queries, int count, int start,
                             int begin, int end, const float* const* weights, float* partials,
                             const Route& route) {
  ValueRun runs[kSegment / kPage];
  int length = 0;
  for (int position = begin, depth; position < end; position += depth) {
    const int slot = position % kPage;
    depth = lesser(end - position, kPage - slot);
    if (is_page_chosen(queries, count, position - slot)) {  // or all their weights are zero
      runs[length++] = {page_at<Half>(cache, position) + value_index(cache.head_dim, slot, 0),
                        route.after_values(position), depth, position - start};
    }
  }
  const int together = count > kFloatTile ? length : 1;
  for (int i = 0; i < length; i += together) {
    add_values(runs + i, together, cache.head_dim, weights, count, partials);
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
      const ValueRun run{
          scratch_at<Half>(cache, slot) + value_index(cache.head_dim, slot % kPage, 0),
          cache.scratch, 1, query.paged + step - start};
      add_values(&run, 1, cache.head_dim, weights + q, heads, partials + q * stride);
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
