// Rotary positions and attention over the paged cache.
#include <algorithm>

#include "ops.h"
#include "scalar_math.h"

namespace forerun {
namespace {

class Attend : public Op {
 public:
  Attend(KvCache& cache, Attention attention, const Rotary& rotary, Tensor& queries, Tensor* keys,
         Tensor* values, Tensor& output)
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
    for (const auto* norm :
         {&attention_.query_norm, &attention_.key_norm, &attention_.value_norm}) {
      if (*norm) (*norm)->require_width(head_dim_);
    }
    require(rotary.fits(head_dim_), "too many rotary frequencies");
    for (const Tensor* own : {keys, values}) {
      require(own ? own->width == kv_width && own->rows == RowSet::all : !keys && !values,
              "bad shape for keys or values");
    }
    require(queries.width == gqa_ * kv_width &&
                (queries.rows == RowSet::all || queries.rows == RowSet::outputs ||
                 queries.rows == RowSet::none) &&
                output.width == queries.width && output.rows == queries.rows && &output != &queries,
            "bad attention shape");
    require(attention_.sinks.empty() || int(attention_.sinks.size()) == gqa_ * cache.heads,
            "each head needs a sink");
    require(attention_.temperature_length > 0, "bad temperature");
    require(!attention_.selection || (attention_.selection->rows == queries.rows &&
                                      attention_.block_size > 0 && !cache.window),
            "bad selection");
  }

  void run(Context& context) override {
    rotate_and_store(context);
    if (attention_.selection) mark_chosen(context);
    const int segments = cut_into_tiles(context);
    // With few tiles, threads share a tile's segments. The merges are the same either way.
    if (int(tiles_.size()) < 4 * context.team.size() && segments > int(tiles_.size())) {
      run_by_segment(context, segments);
    } else {
      run_by_tile(context);
    }
  }

  bool has_cache() const override { return keys_; }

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
    return context.index_of(queries_, query_row);
  }

  float* head_of(Tensor& tensor, const Tile& tile, int index) const {
    const int query = tile.first_query + index;
    return tensor.row(query / gqa_) + (tile.kv_head * gqa_ + query % gqa_) * head_dim_;
  }

  KvCache::Cell paged(const Row& row) {
    return cache_.paged(row.table(attention_.group), row.slot);
  }

  int bound_of(const Row& row) const {
    const int ahead = attention_.ahead;
    return ahead >= 0 && row.bound - row.slot - 1 > ahead ? row.slot + 1 + ahead : row.bound;
  }

  size_t tile_floats() const { return kMaxQueries * partial_floats(head_dim_); }

  // A negative row is not rotated.
  void prepare_heads(const Context& context, const std::optional<Norm>& norm, float* heads,
                     int width, int row) const {
    for (float* head = heads; head < heads + width; head += head_dim_) {
      if (norm) context.kernels.normalize(head, norm->view(), head_dim_, head);
      if (row >= 0) rotary_.turn(head, row);
    }
  }

  void store(const Context& context, int index, float* room) {
    const Row& row = context.rows.all[index];
    float *keys = keys_->row(index), *values = values_->row(index);
    prepare_heads(context, attention_.key_norm, keys, keys_->width, index);
    prepare_heads(context, attention_.value_norm, values, values_->width, -1);
    const KvCache::Cell cell = row.scratch_slot < 0 ? paged(row) : cache_.scratch(row.scratch_slot);
    for (int head = 0; head < cache_.heads; ++head) {
      cache_.write(context.kernels, cell, attention_.layer, head, keys + head * head_dim_,
                   values + head * head_dim_, room);
    }
  }

  // Where a query head's blocks start. Those of a tile follow each other.
  size_t first_block(const Context& context, int kv_head, int query) const {
    return (size_t(kv_head) * context.row_count(queries_) * gqa_ + query) * cache_.query_blocks();
  }

  void prepare_query(Context& context, int query_row, float* room) {
    const int index = row_of(context, query_row);
    float *query = queries_.row(query_row), scale = attention_.scale;
    prepare_heads(context, attention_.query_norm, query, queries_.width, index);
    if (attention_.temperature_scale != 0) {
      const int lengths = context.rows.all[index].position / attention_.temperature_length;
      scale *= float(1 + attention_.temperature_scale * log1p_of(lengths));
    }
    for (int i = 0; i < queries_.width; ++i) query[i] *= scale;
    for (int head = 0; cache_.query_blocks() && head < gqa_ * cache_.heads; ++head) {
      const size_t first = first_block(context, head / gqa_, query_row * gqa_ + head % gqa_);
      context.kernels.round_query(query + head * head_dim_, head_dim_, room,
                                  &context.query_blocks[first]);
    }
    std::fill(output_.row(query_row) + output_.width, output_.row(query_row + 1), 0.0f);
  }

  void rotate_and_store(Context& context) {
    const int query_rows = context.row_count(queries_);
    const int rows = keys_ ? context.row_count(*keys_) : query_rows;
    float* rooms = grow(context.floats, context.team.size() * cache_.room_floats());
    grow(context.query_blocks, first_block(context, cache_.heads, 0));
    context.team.run(ceil_div(rows, kPanel), [&](int task, int thread) {
      float* room = rooms + thread * cache_.room_floats();
      for (int index = task * kPanel; index < lesser(rows, (task + 1) * kPanel); ++index) {
        if (keys_) store(context, index, room);
        if (index < query_rows) prepare_query(context, index, room);
      }
    });
  }

  // Turns the selection into a bit for each slot, for the rows that had to choose.
  void mark_chosen(Context& context) {
    Tensor& selection = *attention_.selection;
    const int rows = context.row_count(queries_), size = attention_.block_size;
    int end = 0;
    for (const Row& row : context.rows.all) end = greater(end, row.bound + row.path_length);
    const size_t words = round_up(end, kSegment) / kPanel;
    uint16_t* room = grow(context.halves, rows * words);
    chosen_.assign(rows, nullptr);
    context.for_each_row(rows, [&](int query_row, int) {
      const Row& row = context.rows.all[row_of(context, query_row)];
      const int blocks = (row.slot + 1) / size;
      if (blocks <= selection.width) return;
      uint16_t* bits = room + query_row * words;
      std::fill_n(bits, words, 0);
      const auto mark = [&](int first, int last) {
        for (int slot = first; slot < last; ++slot) bits[slot / kPanel] |= 1 << slot % kPanel;
      };
      for (float block : std::span(selection.row(query_row), selection.width)) {
        if (0 <= block && block < float(blocks)) mark(int(block) * size, (int(block) + 1) * size);
      }
      mark(blocks * size, row.bound + row.path_length);
      chosen_[query_row] = bits;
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
          furthest = greater(furthest, bound_of(row(end)) + row(end).path_length - 1);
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
    const QueryBlock* blocks =
        context.query_blocks.data() + first_block(context, tile.kv_head, tile.first_query);
    for (int q = 0; q < tile.queries; ++q) {
      row = &context.rows.all[row_of(context, (tile.first_query + q) / gqa_)];
      queries[q] = {head_of(queries_, tile, q), cache_.first_seen(row->slot), bound_of(*row),
                    context.rows.paths.data() + row->path_start, row->path_length};
      queries[q].blocks = blocks + q * cache_.query_blocks();
      if (attention_.selection) queries[q].chosen = chosen_[(tile.first_query + q) / gqa_];
    }
    cache_.attention(context.kernels)
        .attend(cache_.head(attention_.layer, tile.kv_head, row->table(attention_.group)), queries,
                tile.queries, tile.first_segment + segment, attention_.cap, partials);
  }

  void merge(const Context& context, const Tile& tile, float* running, const float* next) const {
    const size_t stride = partial_floats(head_dim_);
    for (int q = 0; q < tile.queries; ++q) {
      cache_.attention(context.kernels).merge(running + q * stride, next + q * stride, head_dim_);
    }
  }

  void finish(const Tile& tile, const float* partial) const {
    for (int q = 0; q < tile.queries; ++q, partial += partial_floats(head_dim_)) {
      float* __restrict out = head_of(output_, tile, q);
      float sum = partial[1];
      if (!attention_.sinks.empty()) {
        const float sink = attention_.sinks[tile.kv_head * gqa_ + (tile.first_query + q) % gqa_];
        const double largest = partial[0] * (cache_.format == KvFormat::q8 ? kLn2 : 1);
        sum += float(exp_of(std::min(sink - largest, 80.0)));
      }
      const float inverse = 1 / sum;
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
  Tensor &queries_, *keys_, *values_, &output_;
  std::vector<const uint16_t*> chosen_;  // for each query row; see Query
  std::vector<Tile> tiles_;
};

}  // namespace

Rotary::Rotary(std::vector<float> frequencies_in, float magnitude, int shift,
               std::vector<int> axes_in, int parts)
    : frequencies(std::move(frequencies_in)),
      magnitude(magnitude),
      shift(shift),
      axes(std::move(axes_in)),
      parts(parts) {
  require(-4096 <= shift && shift <= 0, "bad shift");
  require(parts > 0 && frequencies.size() % parts == 0, "bad number of parts");
  require(axes.empty() || axes.size() == frequencies.size(), "each frequency needs an axis");
  for (int axis : axes) require(0 <= axis && axis <= 2, "no such axis");
}

void Rotary::run(Context& context) {
  const size_t pairs = frequencies.size();
  float* out = grow(table, context.rows.all.size() * 2 * pairs);
  for (const Row& row : context.rows.all) {
    for (size_t i = 0; i < pairs; ++i) {
      const int offset = axes.empty() || !axes[i] ? 0 : row.offsets[axes[i] - 1];
      // In float, as in training.
      const Turn turn = turn_of(float(row.position + shift + offset) * frequencies[i]);
      out[i] = turn.cosine * magnitude;
      out[pairs + i] = turn.sine * magnitude;
    }
    out += 2 * pairs;
  }
}

void Rotary::turn(float* head, int row) const {
  const size_t all = frequencies.size(), pairs = all / parts;
  for (size_t done = 0; done < all; done += pairs) {
    const float *cosines = table.data() + row * 2 * all + done, *sines = cosines + all;
    float* __restrict first = head + 2 * done;
    float* __restrict second = first + pairs;
    for (size_t i = 0; i < pairs; ++i) {
      const float a = first[i], b = second[i];
      first[i] = a * cosines[i] - b * sines[i];
      second[i] = b * cosines[i] + a * sines[i];
    }
  }
}

std::unique_ptr<Op> attend_op(const Context& context, Attention attention, const Rotary& rotary,
                              Tensor& queries, Tensor* keys, Tensor* values, Tensor& output) {
  KvCache& cache = context.cache(attention.group);
  return std::make_unique<Attend>(cache, std::move(attention), rotary, queries, keys, values,
                                  output);
}

}  // namespace forerun
