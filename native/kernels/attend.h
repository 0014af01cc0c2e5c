// Attention over one segment of keys. A query's result depends only on the keys and values that it
// sees, in order of position: not on its tile, nor on whether they lie in pages or scratch slots.

// Whether sparse attention lets any of the queries see a slot of the panel from `position`.
inline bool is_chosen(const Query* queries, int count, int position) {
  for (int q = 0; q < count; ++q) {
    if (!queries[q].chosen || queries[q].chosen[position / kPanel]) return true;
  }
  return false;
}

inline const Half* page_at(const HeadCache& cache, int position) {
  return cache.pages + cache.table[position / kPage] * cache.page_stride;
}

inline const Half* scratch_at(const HeadCache& cache, int slot) {
  return cache.scratch + slot / kPage * cache.page_stride;
}

// The part of a query's path that lies in the segment from `start`.
struct PathRange {
  int first, last;
  PathRange(const Query& query, int start)
      : first(greater(0, start - query.paged)),
        last(lesser(query.path_length, start + kSegment - query.paged)) {}
};

// Scores of the paged keys [begin, end), rounded up to whole panels, in the segment from `start`.
inline void score_pages(const HeadCache& cache, const Query* queries, int count, int start,
                        int begin, int end, Scores* scores) {
  for (int position = begin; position < end; position += kPanel) {
    if (!is_chosen(queries, count, position)) continue;
    const Half* page = page_at(cache, position);
    const Half* keys = page + key_index(cache.head_dim, position % kPage, 0);
    const Half* next = position + kPage < end ? page_at(cache, position + kPage)
                                              : page_at(cache, begin) + kPage * cache.head_dim;
    for_each_tile<kFloatTile>(count, [&](auto size, int first) {
      constexpr int kQueries = decltype(size)::value;
      const float* x[kQueries];
      Vec sums[kQueries];
      for (int q = 0; q < kQueries; ++q) {
        x[q] = queries[first + q].vector;
        sums[q] = splat(0.0f);
      }
      float_tile<F16Weights, kQueries>(keys, cache.head_dim, x, sums,
                                       uintptr_t(next) - uintptr_t(page));
      for (int q = 0; q < kQueries; ++q) store(scores[first + q] + position - start, sums[q]);
    });
  }
}

inline void score_path(const HeadCache& cache, const Query& query, int start, float* scores) {
  const PathRange range(query, start);
  float lanes[kPanel];
  for (int step = range.first, scored_panel = -1; step < range.last; ++step) {
    const int slot = query.path[step];
    if (slot / kPanel != scored_panel) {
      scored_panel = slot / kPanel;
      const Half* keys =
          scratch_at(cache, slot) + key_index(cache.head_dim, scored_panel * kPanel % kPage, 0);
      Vec sum = splat(0.0f);
      float_tile<F16Weights, 1>(keys, cache.head_dim, &query.vector, &sum, 0);
      store(lanes, sum);
    }
    scores[query.paged + step - start] = lanes[slot % kPanel];
  }
}

// Turns scores [hidden, seen) into weights, and starts the partial with their maximum and sum.
// Scores before `hidden` are masked: their weights become zero, so their values add nothing.
inline void softmax(float* scores, int hidden, int seen, const uint16_t* chosen, float cap,
                    float* partial, const Half* fetch) {
  const int padded = round_up(seen, kPanel);
  bool any = !chosen;
  for (int i = 0; !any && i < seen; i += kPanel) any = chosen[i / kPanel];
  if (hidden >= seen || !any) {
    for (int i = 0; i < seen; ++i) scores[i] = 0;
    return;
  }
  if (cap != 0) soft_cap(scores, padded, cap);
  for (int i = 0; i < hidden; ++i) scores[i] = -kInfinity;
  for (int i = seen; i < padded; ++i) scores[i] = -kInfinity;
  for (int i = 0; chosen && i < seen; ++i) {
    if (!(chosen[i / kPanel] >> i % kPanel & 1)) scores[i] = -kInfinity;
  }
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

// Adds `depth` consecutive slots of one page to the partials of `Queries` queries.
template <int Queries>
inline void add_values(const Half* page, int head_dim, int slot, int depth,
                       const float* const* weights, float* partials, size_t ahead) {
  const size_t stride = partial_floats(head_dim);
  for (int dimension = 0; dimension < head_dim; dimension += kPanel) {
    float* out = partials + kPartialHeader + dimension;
    Vec sums[Queries];
    for (int q = 0; q < Queries; ++q) sums[q] = load(out + q * stride);
    float_tile<F16Weights, Queries>(page + value_index(head_dim, slot, dimension), depth, weights,
                                    sums, ahead);
    for (int q = 0; q < Queries; ++q) store(out + q * stride, sums[q]);
  }
}

// Adds the values that one query sees beyond those it shares with the others.
inline void add_own_values(const HeadCache& cache, const Query& query, int start, int shared_end,
                           const float* weights, float* partial) {
  const int paged_end = lesser(query.paged, start + kSegment);
  for (int position = shared_end; position < paged_end;) {
    const int depth = lesser(paged_end - position, kPage - position % kPage);
    const float* x = weights + position - start;
    add_values<1>(page_at(cache, position), cache.head_dim, position % kPage, depth, &x, partial,
                  0);
    position += depth;
  }
  const PathRange range(query, start);
  for (int step = range.first; step < range.last; ++step) {
    const int slot = query.path[step];
    const float* x = weights + query.paged + step - start;
    add_values<1>(scratch_at(cache, slot), cache.head_dim, slot % kPage, 1, &x, partial, 0);
  }
}

void score(const HeadCache& cache, const Query* queries, int count, int segment, Scores* scores) {
  const int start = segment * kSegment;
  score_pages(cache, queries, count, start, start, lesser(queries[0].paged, start + kSegment),
              scores);
  for (int q = 0; q < count; ++q) score_path(cache, queries[q], start, scores[q]);
}

void attend(const HeadCache& cache, const Query* queries, int count, int segment, float cap,
            float* partials) {
  const int start = segment * kSegment, limit = start + kSegment;
  const size_t stride = partial_floats(cache.head_dim);
  alignas(64) Scores scores[kMaxQueries];

  int nearest = limit, furthest = 0;
  for (int q = 0; q < count; ++q) {
    nearest = lesser(nearest, queries[q].first);
    furthest = greater(furthest, queries[q].paged);
  }
  const int begin = greater(start, nearest / kPage * kPage);
  score_pages(cache, queries, count, start, begin, lesser(furthest, limit), scores);

  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    float* partial = partials + q * stride;
    for (size_t i = 0; i < stride; i += kPanel) store(partial + i, splat(0.0f));
    score_path(cache, query, start, scores[q]);
    const int seen = lesser(query.paged + query.path_length, limit) - start;
    // Memory would be idle during the softmax, so each query prefetches a page of values.
    const Half* values = page_at(cache, lesser(begin + (q + 1) * kPage, furthest - 1));
    softmax(scores[q], greater(0, query.first - start), seen,
            query.chosen ? query.chosen + start / kPanel : nullptr, cap, partial,
            values + kPage * cache.head_dim);
  }

  for_each_tile<kFloatTile>(count, [&](auto size, int first) {
    constexpr int kQueries = decltype(size)::value;
    int shared_end = limit;
    for (int q = 0; q < kQueries; ++q) shared_end = lesser(shared_end, queries[first + q].paged);
    shared_end = greater(shared_end, begin);
    for (int position = begin; position < shared_end; position += kPage) {
      if (!is_chosen(queries + first, kQueries, position) &&
          !is_chosen(queries + first, kQueries, position + kPanel)) {
        continue;  // all their weights are zero
      }
      const float* weights[kQueries];
      for (int q = 0; q < kQueries; ++q) weights[q] = scores[first + q] + position - start;
      const Half* page = page_at(cache, position);
      // On the segment's last page of values, prefetch the next segment's first keys.
      uintptr_t next = uintptr_t(page_at(cache, lesser(position + kPage, furthest - 1)));
      if (position + kPage == limit) next -= kPage * cache.head_dim * sizeof(Half);
      add_values<kQueries>(page, cache.head_dim, 0, lesser(kPage, shared_end - position), weights,
                           partials + first * stride, next - uintptr_t(page));
    }
    for (int q = first; q < first + kQueries; ++q) {
      add_own_values(cache, queries[q], start, shared_end, scores[q], partials + q * stride);
    }
  });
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
