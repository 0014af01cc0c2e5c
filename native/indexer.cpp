// Chooses the blocks of keys that each row of a sparse attention sees.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "ops.h"

namespace forerun {
namespace {

constexpr int kRowsAtOnce = 16;  // each has a score for every block

class SelectBlocks : public Op {
 public:
  SelectBlocks(KvCache& cache, Indexer indexer, const Rotary& query_rotary,
               const Rotary& key_rotary, Tensor& queries, Tensor& keys, Tensor& output)
      : cache_(cache),
        indexer_(std::move(indexer)),
        query_rotary_(query_rotary),
        key_rotary_(key_rotary),
        queries_(queries),
        keys_(keys),
        output_(output) {
    indexer_.query_norm.require_width(cache.head_dim);
    indexer_.key_norm.require_width(cache.head_dim);
    require(0 <= indexer_.layer && indexer_.layer < cache.layers, "layer out of range");
    require(cache.heads == 1 && cache.window == 0 && keys.width == cache.head_dim &&
                queries.width % cache.head_dim == 0 && keys.rows == RowSet::all &&
                (queries.rows == RowSet::all || queries.rows == RowSet::outputs) &&
                output.rows == queries.rows && &output != &queries && indexer_.block_size > 0 &&
                query_rotary.fits(cache.head_dim) && key_rotary.fits(cache.head_dim),
            "bad indexer shape");
  }

  void run(Context& context) override {
    store_keys(context);
    // A row that has no more blocks than it may choose sees them all, and its output is not read.
    std::vector<int> choosing;
    for (int row = 0; row < context.row_count(queries_); ++row) {
      if (blocks_of(context, row) > output_.width) choosing.push_back(row);
    }
    for (size_t first = 0; first < choosing.size(); first += kRowsAtOnce) {
      choose(context, std::span(choosing).subspan(first).first(
                          std::min<size_t>(kRowsAtOnce, choosing.size() - first)));
    }
  }

  bool has_cache() const override { return true; }

  void commit(const Context&, std::span<const Row* const> accepted) override {
    for (const Row* row : accepted) {
      cache_.copy(cache_.scratch(row->scratch_slot),
                  cache_.paged(row->table(indexer_.group), row->slot), indexer_.layer);
    }
  }

 private:
  int blocks_of(const Context& context, int row) const {
    return (context.rows.all[context.index_of(queries_, row)].slot + 1) / indexer_.block_size;
  }

  int heads() const { return queries_.width / cache_.head_dim; }
  size_t first_block(int query_row, int head) const {
    return (size_t(query_row) * heads() + head) * cache_.query_blocks();
  }

  void store_keys(Context& context) {
    float* rooms = grow(context.floats, context.team.size() * cache_.room_floats());
    grow(context.query_blocks, first_block(context.row_count(queries_), 0));
    context.for_each_row(context.row_count(keys_), [&](int index, int thread) {
      const Row& row = context.rows.all[index];
      float* key = keys_.row(index);
      context.kernels.normalize(key, indexer_.key_norm.view(), keys_.width, key);
      key_rotary_.turn(key, index);
      float* room = rooms + thread * cache_.room_floats();
      const KvCache::Cell cell = row.scratch_slot < 0
                                     ? cache_.paged(row.table(indexer_.group), row.slot)
                                     : cache_.scratch(row.scratch_slot);
      cache_.write(context.kernels, cell, indexer_.layer, 0, key, key, room);
      if (index >= context.row_count(queries_)) return;
      for (int head = 0; head < heads(); ++head) {
        float* query = queries_.row(index) + head * cache_.head_dim;
        context.kernels.normalize(query, indexer_.query_norm.view(), cache_.head_dim, query);
        query_rotary_.turn(query, context.index_of(queries_, index));
        if (!cache_.query_blocks()) continue;
        context.kernels.round_query(query, cache_.head_dim, room,
                                    &context.query_blocks[first_block(index, head)]);
      }
    });
  }

  void choose(Context& context, std::span<const int> rows) {
    int most = 0;
    for (int row : rows) most = greater(most, blocks_of(context, row));
    float* scores = grow(context.floats, rows.size() * most);
    int* orders = grow(orders_, size_t(context.team.size()) * most);
    const int segments = ceil_div(most * indexer_.block_size, kSegment);
    context.team.run(int(rows.size()) * segments, [&](int task, int) {
      score(context, rows[task / segments], task % segments,
            scores + size_t(task / segments) * most);
    });
    context.team.run(int(rows.size()), [&](int i, int thread) {
      const float* own = scores + size_t(i) * most;
      int *order = orders + size_t(thread) * most, *end = order + blocks_of(context, rows[i]);
      std::iota(order, end, 0);
      std::nth_element(order, order + output_.width, end,
                       [own](int a, int b) { return own[a] != own[b] ? own[a] > own[b] : a < b; });
      std::copy_n(order, output_.width, output_.row(rows[i]));
    });
  }

  // Of the blocks whose last slot is in this segment. No score is NaN.
  void score(const Context& context, int query_row, int segment, float* scores) const {
    const Row& row = context.rows.all[context.index_of(queries_, query_row)];
    const int size = indexer_.block_size, start = segment * kSegment, first = start / size;
    const int end = lesser(blocks_of(context, query_row), (start + kSegment) / size);
    if (first >= end) return;
    std::fill(scores + first, scores + end, 0.0f);
    const HeadCache head = cache_.head(indexer_.layer, 0, row.table(indexer_.group));
    for (int done = 0; done < heads(); done += kMaxQueries) {
      const int count = lesser(kMaxQueries, heads() - done);
      Query queries[kMaxQueries];
      for (int q = 0; q < count; ++q) {
        queries[q] = {queries_.row(query_row) + (done + q) * cache_.head_dim, 0, row.bound,
                      context.rows.paths.data() + row.path_start, row.path_length};
        queries[q].blocks = context.query_blocks.data() + first_block(query_row, done + q);
      }
      alignas(64) Scores dots[kMaxQueries];
      cache_.attention(context.kernels).score(head, queries, count, segment, dots);
      for (int block = first; block < end; ++block) {
        for (int q = 0; q < count; ++q) {
          const float dot = dots[q][(block + 1) * size - 1 - start];
          if (dot > 0) scores[block] += dot;
        }
      }
    }
  }

  KvCache& cache_;
  const Indexer indexer_;
  const Rotary &query_rotary_, &key_rotary_;
  Tensor &queries_, &keys_, &output_;
  std::vector<int> orders_;  // by thread
};

}  // namespace

std::unique_ptr<Op> select_blocks_op(const Context& context, Indexer indexer,
                                     const Rotary& query_rotary, const Rotary& key_rotary,
                                     Tensor& queries, Tensor& keys, Tensor& output) {
  KvCache& cache = context.cache(indexer.group);
  return std::make_unique<SelectBlocks>(cache, std::move(indexer), query_rotary, key_rotary,
                                        queries, keys, output);
}

}  // namespace forerun
