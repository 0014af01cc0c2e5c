// LoRA: a row with an adapter gets scale * B (A x) added to its product. Rows never mix, so a row
// has the same bits whatever adapters the others have.
#pragma once

#include "tile.h"

namespace forerun {

// The adapters of all the matrices that read one input.
class Adaptation {
 public:
  // Matrices are numbered in the order in which they are added.
  void add(const Linear& linear);
  bool reads_blocks() const { return reads_blocks_; }

  // Computes A x for each row that has an adapter, into the context's scratch. Returns whether
  // there was any. The other two methods may then be called from tasks.
  bool reduce(Context& context, const Tensor& input, const Activations& x) const {
    return !adapters_.empty() && reduce_rows(context, input, x);
  }
  // Starts to load the part of B that `expand` will need for a tile's first row.
  void fetch(const Context& context, int matrix, int first_row, int panel) const;
  void expand(const Context& context, int matrix, int first_row, Tile& tile) const;

 private:
  struct Term {
    LowRank factors;
    int offset;  // of its A x, within a row of the scratch
  };
  struct Terms {
    std::vector<std::optional<Term>> of_matrix;
    std::vector<Term> distinct;  // the parts of a fused tensor share their A
    int width = 0;
  };

  bool reduce_rows(Context& context, const Tensor& input, const Activations& x) const;
  const Term* term(int adapter, int matrix) const;

  std::vector<Terms> adapters_;
  int matrices_ = 0;
  size_t stride_ = 0;
  bool reads_blocks_ = false;
};

// For an embedding, A has a row for each token.
void check_embedding_adapters(const Adapters& adapters, const Matrix& table);
// x += scale * B A[token]. `room` holds as many floats as the rank.
void adapt_embedding(const Kernels& kernels, const LowRank& factors, int token, float* room,
                     float* x);

}  // namespace forerun
