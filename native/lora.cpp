#include "lora.h"

#include "pack.h"

namespace forerun {
namespace {

constexpr int kRowsPerTask = 24;

// The end of the run of rows that have the same adapter as `first`.
int run_end(const std::vector<int>& adapters, int first, int limit) {
  int end = first + 1;
  while (end < limit && adapters[end] == adapters[first]) ++end;
  return end;
}

void add_scaled(const float* __restrict x, float scale, int count, float* __restrict sums) {
  for (int i = 0; i < count; ++i) sums[i] += scale * x[i];
}

}  // namespace

void Adaptation::add(const Linear& linear) {
  const int matrix = matrices_++;
  for (size_t number = 0; number < linear.adapters.size(); ++number) {
    if (!linear.adapters[number]) continue;
    const LowRank& factors = *linear.adapters[number];
    const Matrix &a = factors.a, &b = factors.b;
    require(a.columns == linear.matrix.columns && b.rows == linear.matrix.rows &&
                a.rows == b.columns && !is_quantized(b.format),
            "bad adapter shape");
    reads_blocks_ |= is_quantized(a.format);

    Terms& terms = grow(adapters_, number + 1)[number];
    const auto same = std::ranges::find_if(terms.distinct, [&](const Term& other) {
      const Matrix& theirs = other.factors.a;
      return theirs.data == a.data && theirs.rows == a.rows && theirs.format == a.format;
    });
    const bool is_new = same == terms.distinct.end();
    const Term term{factors, is_new ? terms.width : same->offset};
    grow(terms.of_matrix, matrix + 1)[matrix] = term;
    if (!is_new) continue;
    terms.distinct.push_back(term);
    terms.width += round_up(a.rows, kPanel);
    stride_ = std::max(stride_, size_t(terms.width));
  }
}

const Adaptation::Term* Adaptation::term(int adapter, int matrix) const {
  if (size_t(adapter) >= adapters_.size()) return nullptr;
  const auto& terms = adapters_[adapter].of_matrix;
  return size_t(matrix) < terms.size() && terms[matrix] ? &*terms[matrix] : nullptr;
}

bool Adaptation::reduce_rows(Context& context, const Tensor& input, const Activations& x) const {
  auto& [of_row, tasks, reduced] = context.lora;
  const int rows = context.row_count(input);
  of_row.resize(rows);
  for (int row = 0; row < rows; ++row) {
    of_row[row] = context.rows.all[context.index_of(input, row)].span->adapter;
  }
  tasks.clear();
  for (int first = 0, end; first < rows; first = end) {
    end = run_end(of_row, first, lesser(rows, first + kRowsPerTask));
    if (size_t(of_row[first]) >= adapters_.size()) continue;
    for (const Term& term : adapters_[of_row[first]].distinct) {
      for (int panel = 0; panel * kPanel < term.factors.a.rows; ++panel) {
        tasks.push_back({&term.factors.a, panel, first, end - first, term.offset + panel * kPanel});
      }
    }
  }
  if (tasks.empty()) return false;

  float* out = grow(reduced, rows * stride_);
  context.team.run(int(tasks.size()), [&](int index, int) {
    const LoraScratch::Task& task = context.lora.tasks[index];
    alignas(64) float values[kRowsPerTask * kPanel];
    context.kernels.multiply(*task.a, task.panel, from_row(x, task.first_row), task.rows, values);
    for (int row = 0; row < task.rows; ++row) {
      std::copy_n(values + row * kPanel, kPanel,
                  out + (task.first_row + row) * stride_ + task.offset);
    }
  });
  return true;
}

void Adaptation::fetch(const Context& context, int matrix, int first_row, int panel) const {
  const Term* found = term(context.lora.adapters[first_row], matrix);
  if (!found) return;
  const Matrix& b = found->factors.b;
  const size_t bytes = panel_bytes(b.format, b.columns);
  for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(b.data + panel * bytes + line);
}

void Adaptation::expand(const Context& context, int matrix, int first_row, Tile& tile) const {
  const LoraScratch& scratch = context.lora;
  alignas(64) float values[kMaxTokens * kPanel];
  for (int first = first_row, end; first < first_row + tile.rows; first = end) {
    end = run_end(scratch.adapters, first, first_row + tile.rows);
    const Term* found = term(scratch.adapters[first], matrix);
    if (!found) continue;
    const Activations x{scratch.reduced.data() + first * stride_ + found->offset, stride_, nullptr};
    for (int p = 0; p < tile.panels; ++p) {
      context.kernels.multiply(found->factors.b, tile.panel + p, x, end - first, values);
      add_scaled(values, found->factors.scale, (end - first) * kPanel,
                 tile.values + (p * tile.rows + first - first_row) * kPanel);
    }
  }
}

void check_embedding_adapters(const Adapters& adapters, const Matrix& table) {
  for (const auto& factors : adapters) {
    require(
        !factors || (factors->a.rows == table.rows && factors->b.rows == table.columns &&
                     factors->a.columns == factors->b.columns && !is_quantized(factors->b.format)),
        "bad adapter shape");
  }
}

void adapt_embedding(const Kernels& kernels, const LowRank& factors, int token, float* room,
                     float* x) {
  unpack_row(factors.a, token, room);
  for (int first = 0; first < factors.b.rows; first += kPanel) {
    alignas(64) float values[kPanel];
    kernels.multiply(factors.b, first / kPanel, {room, 0, nullptr}, 1, values);
    add_scaled(values, factors.scale, lesser(kPanel, factors.b.rows - first), x + first);
  }
}

}  // namespace forerun
