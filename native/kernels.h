// The inner loops, as one table per instruction set. Kernels trust their arguments.
#pragma once

#include "layout.h"
#include "noise.h"
#include "q8_layout.h"

// A tile is fast only if it is inlined whole, with its accumulators in registers. Inlining is not
// forced in builds for sanitizers and emulation, which would then take many minutes to compile.
#ifdef NDEBUG
#define FORERUN_INLINE_LAMBDA __attribute__((always_inline))
#else
#define FORERUN_INLINE_LAMBDA
#endif
#define FORERUN_INLINE FORERUN_INLINE_LAMBDA inline

namespace forerun {

constexpr int kMaxTokens = 64;  // tokens in one call of `multiply`
constexpr int kPairFrom = 24;
constexpr int kMaxQueries = 24;  // queries in one call of `attend`

// A projection's input. Quantised weights read `blocks`, float weights read `floats`.
struct Activations {
  const float* floats;
  size_t stride;                  // floats from one token to the next
  const ActivationBlock* blocks;  // [token][block]
};

enum class Activation { silu, gelu_tanh, sigmoid, identity, gelu, tanh };

// Root-mean-square norm, or layer norm if `centred`. The bias may be null.
struct NormView {
  const float* weight;
  const float* bias;
  float epsilon;
  bool centred;
};

// One query head of one row. Its keys are positions [0, paged) in the pages, followed by `path`:
// the scratch slots of a guess's ancestors and of the guess itself. It attends from `first` on.
struct Query {
  const float* vector;  // rotated and scaled
  int first;
  int paged;
  const int* path;
  int path_length;
  // Unless null, it sees only the slots whose bits are set: one word for each 16 of them.
  const uint16_t* chosen = nullptr;
  const QueryBlock* blocks = nullptr;  // the vector, as an 8-bit cache needs it
};

// One query's scores in a segment. A little longer than that, so that rows fall in different sets
// of the processor's cache.
using Scores = float[kSegment + kPanel];

// One row's inputs to one head of the delta rule.
struct DeltaRow {
  const float *query, *key, *value;
  float decay, beta;
  float* out;  // may be null
};

// One KV head of one layer, as one sequence sees it.
struct HeadCache {
  const uint8_t* pages;    // this head in page 0
  const uint8_t* scratch;  // this head in scratch page 0
  size_t page_stride;      // in bytes
  const int* table;        // the sequence's pages in order
  int head_dim;
};

// A partial is softmax attention over some of the keys, not yet normalised. It has a header of
// [maximum, sum, padding], and then the weighted sum of the values.
constexpr int kPartialHeader = kPanel;
static constexpr size_t partial_floats(int head_dim) {
  return kPartialHeader + round_up(head_dim, kPanel);
}

// Attention over one format of the cache.
struct AttentionKernels {
  // Writes a partial for each query, over the keys that it sees in one segment.
  // A `cap` of zero leaves the scores as they are.
  void (*attend)(const HeadCache& cache, const Query* queries, int count, int segment, float cap,
                 float* partials);
  // Folds the next segment's partial into the running one.
  void (*merge)(float* running, const float* next, int head_dim);
  // Only the dot products of one row's queries with the keys that it sees in one segment.
  void (*score)(const HeadCache& cache, const Query* queries, int count, int segment,
                Scores* scores);
};

// One block of sixteen rows that GPTQ is rounding to four bits, from its last column to its first.
struct RoundingBlock {
  float weights[kBlock][kPanel];
  float targets[kBlock][kPanel];   // the weights, moved to cancel the errors of other blocks
  float feedback[kBlock][kBlock];  // [i][j]: how much of the error in column i > j goes to j
  float importance[kBlock];
};

// Float arrays are padded to a multiple of 16 unless a kernel takes an exact `count`.
struct Kernels {
  const char* name;

  // out[token][16] = one panel of the matrix times each token.
  void (*multiply)(const Matrix& matrix, int panel, const Activations& input, int tokens,
                   float* out);
  // out[2][token][16], for that panel and the next. It pays from kPairFrom tokens.
  void (*multiply_pair)(const Matrix& matrix, int panel, const Activations& input, int tokens,
                        float* out);
  void (*quantize)(const float* x, int blocks, ActivationBlock* out);
  void (*normalize)(const float* x, const NormView& norm, int count, float* out);
  // x = activation(x), times `factor` unless that is null.
  void (*activate)(Activation activation, float* x, const float* factor, int padded);
  // x = cap * tanh(x / cap)
  void (*soft_cap)(float* x, int padded, float cap);
  // Saturates, so that a large key or value never becomes infinite.
  void (*to_half)(const float* x, int padded, Half* out);

  // With q8, scores and the partials' maxima are multiplied by log2(e).
  AttentionKernels f16, q8;
  // For the 8-bit cache. `room` is for one head, padded to whole blocks.
  void (*round_query)(const float* query, int head_dim, float* room, QueryBlock* out);
  void (*write_q8)(const float* key, const float* value, int head_dim, float* room, uint8_t* head,
                   int slot);

  // sums += x * weights. Only `sums` is padded.
  void (*multiply_add)(const float* x, const float* weights, int count, float* sums);
  // Takes one head's state, [value_dim / 16][key_dim][16], through the rows in order.
  void (*delta_rule)(float* state, int key_dim, int value_dim, const DeltaRow* rows, int count);

  float (*maximum)(const float* x, int count);
  // The sum of exp((x - shift) * scale) where x >= floor.
  double (*exp_sum)(const float* x, int count, float shift, float scale, float floor);
  // out[token] = (x[token] - shift) * scale + gumbel_bound(noise_hash(key, token))
  void (*add_noise_bound)(const float* x, int count, float shift, float scale, uint64_t key,
                          float* out);
  // Lists the indexes where x >= floor, in order, and returns how many there are.
  int (*select)(const float* x, int count, float floor, int* indexes);
  // Rounds with a scale for each row, and gives each row's weighted sum of squared errors.
  void (*round_block)(const RoundingBlock& block, const float* scales, float (*integers)[kPanel],
                      float* costs);
  // Reads every byte as fast as memory allows; for measuring bandwidth.
  float (*read_all)(const float* x, size_t padded);
};

// Whether the portable kernels fuse a multiply with an add, and so have the bits of all the others.
// It would be very slow on the x86-64 processors that need them.
#if defined(__aarch64__)
constexpr bool kPortableFuses = true;
#else
constexpr bool kPortableFuses = false;
#endif

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvxVnniKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace forerun
