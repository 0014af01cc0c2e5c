// Looking rows up in tables that are too large to pack.
#include "history.h"
#include "pack.h"

namespace forerun {

Table::Table(std::vector<std::span<const uint8_t>> pieces, Source source, int columns)
    : columns(columns), pieces_(std::move(pieces)), source_(source) {
  const SourceShape shape = shape_of(source);
  require(!pieces_.empty() && columns > 0 && columns % shape.elements == 0, "bad table shape");
  row_bytes_ = size_t(columns / shape.elements) * shape.bytes;
  for (const auto& piece : pieces_) {
    const bool is_full = piece.size() == pieces_[0].size();
    require(!piece.empty() && piece.size() % row_bytes_ == 0 &&
                (is_full || (&piece == &pieces_.back() && piece.size() < pieces_[0].size())),
            "bad table shape");
    rows += piece.size() / row_bytes_;
  }
}

Table::Table(const Matrix& matrix) : columns(matrix.columns), rows(matrix.rows), packed_(matrix) {}

void Table::read(int64_t row, float* out) const {
  if (packed_) return unpack_row(*packed_, int(row), out);
  const size_t each = pieces_[0].size() / row_bytes_;
  decode_row(pieces_[row / each].data() + row % each * row_bytes_, source_, columns, out);
}

namespace {

struct LookUp : Op {
  LookUp(Table table_in, float scale, Tensor& output)
      : table(std::move(table_in)), scale(scale), output(output) {
    require(output.width == table.columns && output.rows == RowSet::all, "bad table shape");
  }

  void run(Context& context) override {
    const std::vector<Row>& rows = context.rows.all;
    for (const Row& row : rows) require(row.token < table.rows, "token out of range");
    context.team.run(int(rows.size()), [&](int row, int) {
      float* x = output.row(row);
      table.read(rows[row].token, x);
      for (int i = 0; i < output.width; ++i) x[i] *= scale;
    });
  }

  Table table;
  float scale;
  Tensor& output;
};

class LookUpNgrams : public Op {
 public:
  LookUpNgrams(const Context& context, Table table, Ngrams ngrams, Tensor& output)
      : table_(std::move(table)),
        ngrams_(std::move(ngrams)),
        heads_(int(ngrams_.sizes.size())),
        depth_(int(ngrams_.multipliers.size()) - 1),
        history_(context, ngrams_.state, depth_, 1),
        output_(output) {
    require(depth_ > 0 && heads_ > 0 && heads_ % depth_ == 0 &&
                int(ngrams_.offsets.size()) == heads_ && output.rows == RowSet::all &&
                output.width == int64_t(heads_) * table_.columns,
            "bad n-gram shape");
    for (int head = 0; head < heads_; ++head) {
      const uint64_t rows = table_.rows, size = ngrams_.sizes[head];
      require(0 < size && size <= rows && ngrams_.offsets[head] <= rows - size,
              "an n-gram head lies outside its table");
    }
  }

  void run(Context& context) override {
    const std::vector<Row>& rows = context.rows.all;
    history_.make_room(context);
    tokens_.clear();
    for (const Row& row : rows) tokens_.push_back(float(row.token));  // exact up to 2^24
    const auto input = [&](int index) { return &tokens_[index]; };
    // A task for each head, since each row may have to wait for the disk.
    context.team.run(int(rows.size()) * heads_, [&](int task, int) {
      const int index = task / heads_, head = task % heads_;
      uint64_t hash = uint64_t(rows[index].token) * ngrams_.multipliers[0];
      bool ended = false;
      for (int back = 1; back <= 1 + head / (heads_ / depth_); ++back) {
        const float* token = history_.earlier(context, index, back, input);
        ended = ended || !token || *token == float(ngrams_.boundary);
        hash ^= uint64_t(ended ? ngrams_.boundary : int(*token)) * ngrams_.multipliers[back];
      }
      table_.read(ngrams_.offsets[head] + hash % ngrams_.sizes[head],
                  output_.row(index) + head * table_.columns);
    });
    for (const SpanRows& span : context.rows.spans) history_.keep(context, span, 0, 1, input);
  }

  bool has_cache() const override { return true; }

  void commit(const Context& context, std::span<const Row* const> accepted) override {
    history_.commit(context, accepted);
  }

 private:
  const Table table_;
  const Ngrams ngrams_;
  const int heads_, depth_;
  History history_;
  std::vector<float> tokens_;
  Tensor& output_;
};

}  // namespace

std::unique_ptr<Op> look_up_op(Table table, float scale, Tensor& output) {
  return std::make_unique<LookUp>(std::move(table), scale, output);
}

std::unique_ptr<Op> look_up_ngrams_op(const Context& context, Table table, Ngrams ngrams,
                                      Tensor& output) {
  return std::make_unique<LookUpNgrams>(context, std::move(table), std::move(ngrams), output);
}

}  // namespace forerun
