// What attention does alike for both formats of the cache: finding and masking a segment's keys.

constexpr size_t kScoresStride = sizeof(Scores) / sizeof(float);

// Whether sparse attention lets any of the queries see a slot of the panel from `position`.
inline bool is_chosen(const Query* queries, int count, int position) {
  for (int q = 0; q < count; ++q) {
    if (!queries[q].chosen || queries[q].chosen[position / kPanel]) return true;
  }
  return false;
}

inline bool is_page_chosen(const Query* queries, int count, int position) {
  return is_chosen(queries, count, position) || is_chosen(queries, count, position + kPanel);
}

// How many of the queries, from the first, have its pages and its path.
inline int heads_of_row(const Query* queries, int count) {
  int heads = 1;
  while (heads < count && queries[heads].paged == queries->paged &&
         queries[heads].path == queries->path &&
         queries[heads].path_length == queries->path_length) {
    ++heads;
  }
  return heads;
}

template <class Stored>
inline const Stored* page_at(const HeadCache& cache, int position) {
  const size_t page = cache.table[unsigned(position) / kPage];
  return reinterpret_cast<const Stored*>(cache.pages + page * cache.page_stride);
}

template <class Stored>
inline const Stored* scratch_at(const HeadCache& cache, int slot) {
  return reinterpret_cast<const Stored*>(cache.scratch + slot / kPage * cache.page_stride);
}

// The part of a query's path that lies in the segment from `start`.
struct PathRange {
  int first, last;
  PathRange(const Query& query, int start)
      : first(greater(0, start - query.paged)),
        last(lesser(query.path_length, start + kSegment - query.paged)) {}
};

// score_panel(slot, lanes) scores the 16 scratch slots of the panel that has this one.
template <class ScorePanel>
inline void score_path(const Query& query, int start, float* scores, ScorePanel score_panel) {
  const PathRange range(query, start);
  float lanes[kPanel];
  for (int step = range.first, scored_panel = -1; step < range.last; ++step) {
    const int slot = query.path[step];
    if (slot / kPanel != scored_panel) score_panel(slot, lanes);
    scored_panel = slot / kPanel;
    scores[query.paged + step - start] = lanes[slot % kPanel];
  }
}

// A query sees the chosen slots among [hidden, seen), counted from the segment's start.
struct Sight {
  int hidden, seen;
  const uint16_t* chosen;
  bool any;

  Sight(const Query& query, int start)
      : hidden(greater(0, query.first - start)),
        seen(lesser(query.paged + query.path_length - start, kSegment)),
        chosen(query.chosen ? query.chosen + start / kPanel : nullptr),
        any(!chosen && hidden < seen) {
    for (int i = 0; !any && hidden < seen && i < seen; i += kPanel) any = chosen[i / kPanel];
  }

  // The weights of the others become zero, so their values add nothing.
  void mask(float* scores, int padded) const {
    for (int i = 0; i < hidden; ++i) scores[i] = -kInfinity;
    for (int i = seen; i < padded; ++i) scores[i] = -kInfinity;
    for (int i = 0; chosen && i < seen; ++i) {
      if (!(chosen[i / kPanel] >> i % kPanel & 1)) scores[i] = -kInfinity;
    }
  }
};

// Attention reads the keys of a segment's pages, then their values, then the next segment's keys.
// A route knows which pages the queries see, and what to prefetch: that which comes `pages` later.
struct Route {
  const HeadCache& cache;
  const size_t values_at;  // bytes from a page's start
  const int pages;
  int begin, end;    // within the segment; `begin` is the start of a page
  int furthest = 0;  // the end of all segments

  Route(const HeadCache& cache, const Query* queries, int count, int start, size_t values_at,
        int pages)
      : cache(cache), values_at(values_at), pages(pages) {
    int nearest = start + kSegment;
    for (int q = 0; q < count; ++q) {
      nearest = lesser(nearest, queries[q].first);
      furthest = greater(furthest, queries[q].paged);
    }
    begin = greater(start, nearest / kPage * kPage);
    end = lesser(furthest, start + kSegment);
  }

  const uint8_t* after_keys(int position) const {
    const int later = position + pages * kPage, past = later - round_up(end, kPage);
    return past < 0 ? page(later) : page(begin + past) + values_at;
  }
  const uint8_t* after_values(int position) const {
    const int later = position + pages * kPage;
    return page(later) + (later < end ? values_at : 0);
  }
  // Memory would be idle during the softmax, so each query prefetches a page of values.
  const uint8_t* during_softmax(int query) const { return after_values(begin + query * kPage); }

  const uint8_t* page(int position) const {
    return furthest > begin ? page_at<uint8_t>(cache, lesser(position, furthest - 1)) : cache.pages;
  }
};
