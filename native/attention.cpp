// Rotary positions and attention over the paged cache.
#include <algorithm>
#include <cmath>

#include "ops.h"

namespace forerun {
namespace {

class Attend : public Op {
 public:
  Attend(KvCache& cache, Attention attention, const Rotary& rotary, Tensor& queries, Tensor& keys,
         Tensor& values, Tensor& output)
      : cache_(cache),
        attention_(std::move(attention)),
        head_dim_(cache.head_dim),
        gqa_(queries.width / (cache.heads * cache.head_dim)),
        rotary_(rotary),
        queries_(queries),
        keys_(keys),
        values_(values),
        output_(output) {
    const int kv_width = cache.heads * cache.head_dim;
    require(0 <= attention_.layer && attention_.layer < cache.layers, "layer out of range");
    if (attention_.query_norm) attention_.query_norm->require_width(head_dim_);
    if (attention_.key_norm) attention_.key_norm->require_width(head_dim_);
    require(int(rotary.frequencies.size()) * 2 <= head_dim_, "too many rotary frequencies");
    require(keys.width == kv_width && values.width == kv_width && keys.rows == RowSet::all &&
                values.rows == RowSet::all && queries.width == gqa_ * kv_width &&
                (queries.rows == RowSet::all || queries.rows == RowSet::outputs) &&
                output.width == queries.width && output.rows == queries.rows && &output != &queries,
            "bad attention shape");
  }

  void run(Context& context) override {
    rotate_and_store(context);
    const int segments = cut_into_tiles(context);
    // With few tiles, threads share a tile's segments. The merges are the same either way.
    if (int(tiles_.size()) < 4 * context.team.size() && segments > int(tiles_.size())) {
      run_by_segment(context, segments);
    } else {
      run_by_tile(context);
    }
  }

  bool has_cache() const override { return true; }

  void commit(const Context&, std::span<const Row* const> accepted) override {
    for (const Row* row : accepted) {
      cache_.copy(cache_.scratch(row->scratch_slot), paged(*row), attention_.layer);
    }
  }

 private:
  // Queries of one sequence that share a KV head. They are numbered row * gqa + head.
  struct Tile {
    int kv_head, first_query, queries;
    int first_segment, segments;
    int segments_before;  // the number of segments in all earlier tiles
  };

  int row_of(const Context& context, int query_row) const {
    return queries_.rows == RowSet::outputs ? context.rows.outputs[query_row] : query_row;
  }

  float* head_of(Tensor& tensor, const Tile& tile, int index) const {
    const int query = tile.first_query + index;
    return tensor.row(query / gqa_) + (tile.kv_head * gqa_ + query % gqa_) * head_dim_;
  }

  KvCache::Cell paged(const Row& row) {
    return cache_.paged(row.table(attention_.group), row.slot);
  }

  size_t tile_floats() const { return kMaxQueries * partial_floats(head_dim_); }

  void rotate(const Context& context, const std::optional<Norm>& norm, float* heads, int width,
              int row) const {
    const size_t pairs = rotary_.frequencies.size();
    const float *cosines = rotary_.table.data() + row * 2 * pairs, *sines = cosines + pairs;
    for (float* head = heads; head < heads + width; head += head_dim_) {
      if (norm) context.kernels.normalize(head, norm->view(), head_dim_, head);
      float* __restrict first = head;
      float* __restrict second = head + pairs;
      for (size_t i = 0; i < pairs; ++i) {
        const float a = first[i], b = second[i];
        first[i] = a * cosines[i] - b * sines[i];
        second[i] = b * cosines[i] + a * sines[i];
      }
    }
  }

  void rotate_and_store(Context& context) {
    const int rows = context.row_count(keys_), query_rows = context.row_count(queries_);
    // A head's values are stored in whole panels, so the last head may read past the row.
    const size_t stride = keys_.stride(), room = round_up(int(2 * stride) + kPanel, 64);
    Half* halves = grow(context.halves, context.team.size() * room);
    context.team.run(ceil_div(rows, kPanel), [&](int task, int thread) {
      Half *key = halves + thread * room, *value = key + stride;
      for (int index = task * kPanel; index < lesser(rows, (task + 1) * kPanel); ++index) {
        const Row& row = context.rows.all[index];
        rotate(context, attention_.key_norm, keys_.row(index), keys_.width, index);
        context.kernels.to_half(keys_.row(index), int(stride), key);
        context.kernels.to_half(values_.row(index), int(stride), value);
        const KvCache::Cell cell =
            row.scratch_slot < 0 ? paged(row) : cache_.scratch(row.scratch_slot);
        for (int head = 0; head < cache_.heads; ++head) {
          cache_.write(cell, attention_.layer, head, key + head * head_dim_,
                       value + head * head_dim_);
        }
        if (index >= query_rows) continue;
        float* query = queries_.row(index);
        rotate(context, attention_.query_norm, query, queries_.width, row_of(context, index));
        for (int i = 0; i < queries_.width; ++i) query[i] *= attention_.scale;
        std::fill(output_.row(index) + output_.width, output_.row(index + 1), 0.0f);
      }
    });
  }

  // Returns the number of segments in all tiles.
  int cut_into_tiles(const Context& context) {
    const auto row = [&](int query) -> const Row& {
      return context.rows.all[row_of(context, query / gqa_)];
    };
    const int queries = context.row_count(queries_) * gqa_;
    int segments = 0;
    tiles_.clear();
    for (int kv_head = 0; kv_head < cache_.heads; ++kv_head) {
      for (int first = 0, end = 0; first < queries; first = end) {
        int nearest = row(first).slot, furthest = 0;
        for (; end < lesser(queries, first + kMaxQueries) && row(end).span == row(first).span;
             ++end) {
          nearest = lesser(nearest, cache_.first_seen(row(end).slot));
          furthest = greater(furthest, row(end).bound + row(end).path_length - 1);
        }
        const int from = nearest / kSegment;
        tiles_.push_back(
            {kv_head, first, end - first, from, furthest / kSegment + 1 - from, segments});
        segments += tiles_.back().segments;
      }
    }
    return segments;
  }

  void attend(const Context& context, const Tile& tile, int segment, float* partials) const {
    Query queries[kMaxQueries];
    const Row* row = nullptr;
    for (int q = 0; q < tile.queries; ++q) {
      row = &context.rows.all[row_of(context, (tile.first_query + q) / gqa_)];
      queries[q] = {head_of(queries_, tile, q), cache_.first_seen(row->slot), row->bound,
                    context.rows.paths.data() + row->path_start, row->path_length};
    }
    context.kernels.attend(
        cache_.head(attention_.layer, tile.kv_head, row->table(attention_.group)), queries,
        tile.queries, tile.first_segment + segment, attention_.cap, partials);
  }

  void merge(const Context& context, const Tile& tile, float* running, const float* next) const {
    const size_t stride = partial_floats(head_dim_);
    for (int q = 0; q < tile.queries; ++q) {
      context.kernels.merge(running + q * stride, next + q * stride, head_dim_);
    }
  }

  void finish(const Tile& tile, const float* partial) const {
    for (int q = 0; q < tile.queries; ++q, partial += partial_floats(head_dim_)) {
      float* __restrict out = head_of(output_, tile, q);
      const float inverse = 1 / partial[1];
      for (int d = 0; d < head_dim_; ++d) out[d] = partial[kPartialHeader + d] * inverse;
    }
  }

  void run_by_tile(Context& context) {
    float* room = grow(context.floats, context.team.size() * 2 * tile_floats());
    context.team.run(int(tiles_.size()), [&](int index, int thread) {
      const Tile& tile = tiles_[index];
      float *running = room + thread * 2 * tile_floats(), *next = running + tile_floats();
      attend(context, tile, 0, running);
      for (int segment = 1; segment < tile.segments; ++segment) {
        attend(context, tile, segment, next);
        merge(context, tile, running, next);
      }
      finish(tile, running);
    });
  }

  void run_by_segment(Context& context, int segments) {
    const size_t stride =
        std::ranges::max(tiles_, {}, &Tile::queries).queries * partial_floats(head_dim_);
    float* partials = grow(context.floats, segments * stride);
    context.team.run(segments, [&](int index, int) {
      const Tile& tile = std::ranges::upper_bound(tiles_, index, {}, &Tile::segments_before)[-1];
      attend(context, tile, index - tile.segments_before, partials + index * stride);
    });
    context.team.run(int(tiles_.size()), [&](int index, int) {
      const Tile& tile = tiles_[index];
      float* running = partials + tile.segments_before * stride;
      for (int segment = 1; segment < tile.segments; ++segment) {
        merge(context, tile, running, running + segment * stride);
      }
      finish(tile, running);
    });
  }

  KvCache& cache_;
  const Attention attention_;
  const int head_dim_;
  const int gqa_;  // query heads for each KV head
  const Rotary& rotary_;
  Tensor &queries_, &keys_, &values_, &output_;
  std::vector<Tile> tiles_;
};

}  // namespace

void Rotary::run(Context& context) {
  const size_t pairs = frequencies.size();
  float* out = grow(table, context.rows.all.size() * 2 * pairs);
  for (const Row& row : context.rows.all) {
    for (size_t i = 0; i < pairs; ++i) {
      const float angle = float(row.position) * frequencies[i];  // in float, as models are trained
      out[i] = std::cos(angle) * magnitude;
      out[pairs + i] = std::sin(angle) * magnitude;
    }
    out += 2 * pairs;
  }
}

std::unique_ptr<Op> attend_op(const Context& context, Attention attention, const Rotary& rotary,
                              Tensor& queries, Tensor& keys, Tensor& values, Tensor& output) {
  require(0 <= attention.group && attention.group < int(context.caches.size()), "no such group");
  KvCache& cache = *context.caches[attention.group];
  return std::make_unique<Attend>(cache, std::move(attention), rotary, queries, keys, values,
                                  output);
}

}  // namespace forerun
