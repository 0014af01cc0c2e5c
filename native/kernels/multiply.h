// Matrix kernels. Whatever the tile, an output is one chain of multiply-adds in column order:
//   float weights       sum = fma(weight, x, sum)
//   quantised weights   sum = fma(exact integer dot of a block, weight scale * x scale, sum)

struct F32Weights {
  using Stored = float;
  static Vec read(const float* at) { return load(at); }
};
struct F16Weights {
  using Stored = Half;
  static Vec read(const Half* at) { return load_half(at); }
};
struct Bf16Weights {
  using Stored = uint16_t;
  static Vec read(const uint16_t* at) { return load_bf16(at); }
};

// sums[t] += sum over k of panel[k] * x[t][k], asking for the memory `ahead` bytes further on.
template <class Weights, int Tokens>
inline void float_tile(const typename Weights::Stored* panel, int depth, const float* const* x,
                       Vec* sums, size_t ahead) {
  for (int k = 0; k < depth; ++k, panel += kPanel) {
    prefetch(panel, ahead, 1);
    const Vec weights = Weights::read(panel);
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) sums[t] = fma(weights, splat(x[t][k]), sums[t]);
  }
}

template <class Weights>
void multiply_floats(const void* panel, int columns, const Activations& input, int tokens,
                     float* out) {
  for_each_tile<kFloatTile>(tokens, [&](auto size, int first) {
    constexpr int kTokens = decltype(size)::value;
    const float* x[kTokens];
    Vec sums[kTokens];
    for (int t = 0; t < kTokens; ++t) {
      x[t] = input.floats + (first + t) * input.stride;
      sums[t] = splat(0.0f);
    }
    float_tile<Weights, kTokens>(static_cast<const typename Weights::Stored*>(panel), columns, x,
                                 sums, kPrefetchBytes);
    for (int t = 0; t < kTokens; ++t) store(out + (first + t) * kPanel, sums[t]);
  });
}

// Adds one block to the sums of `Tokens` tokens, whose activation blocks are `stride` apart.
template <int Tokens, class Block>
inline void add_block(const Block& block, const ActivationBlock* x, size_t stride, float* out) {
  Vec dots[Tokens];
  block_dots<Tokens>(block, x, stride, dots);
  const Vec scales = load_half(block.scales);
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    float* sum = out + t * kPanel;
    store(sum, fma(dots[t], scales * splat(x[t * stride].scale), load(sum)));
  }
}

// Few tokens: memory is the limit, so each block is used up as it streams in.
template <class Block>
void multiply_streaming(const Block* panel, int blocks, const ActivationBlock* x, int tokens,
                        float* __restrict out) {
  for (int b = 0; b < blocks; ++b) {
    prefetch(panel + b, kPrefetchBytes, sizeof(Block));
    for_each_tile<kBlockTile>(tokens, [&](auto size, int first) {
      add_block<decltype(size)::value>(panel[b], x + size_t(first) * blocks + b, blocks,
                                       out + first * kPanel);
    });
  }
}

// Many tokens: arithmetic is the limit, so a run of blocks is unpacked once, into the L1 cache.
template <class Block>
void multiply_unpacked(const Block* panel, int blocks, const ActivationBlock* x, int tokens,
                       float* __restrict out) {
  using Unpacked = decltype(unpack(*panel));
  constexpr int kRun = 9000 / sizeof(Unpacked);
  Unpacked run[kRun];
  for (int start = 0; start < blocks; start += kRun) {
    const int length = lesser(kRun, blocks - start);
    for (int b = 0; b < length; ++b) run[b] = unpack(panel[start + b]);
    for_each_tile<kBlockTile>(tokens, [&](auto size, int first) {
      const ActivationBlock* tile = x + size_t(first) * blocks + start;
      for (int b = 0; b < length; ++b) {
        if (first == 0) prefetch(panel + start + b, length * sizeof(Block), sizeof(Block));
        add_block<decltype(size)::value>(run[b], tile + b, blocks, out + first * kPanel);
      }
    });
  }
}

template <class Block>
void multiply_blocks(const void* data, int columns, const Activations& input, int tokens,
                     float* out) {
  const auto* panel = static_cast<const Block*>(data);
  const int blocks = ceil_div(columns, kBlock);
  for (int t = 0; t < tokens; ++t) store(out + t * kPanel, splat(0.0f));
  if constexpr (requires { unpack(*panel); }) {
    if (tokens >= kUnpackFrom) return multiply_unpacked(panel, blocks, input.blocks, tokens, out);
  }
  // With the count a constant, one token's sums stay in registers.
  if (tokens == 1) return multiply_streaming(panel, blocks, input.blocks, 1, out);
  multiply_streaming(panel, blocks, input.blocks, tokens, out);
}

void multiply(const Matrix& matrix, int panel, const Activations& input, int tokens, float* out) {
  const int columns = matrix.columns;
  const void* data = matrix.data + panel * panel_bytes(matrix.format, columns);
  switch (matrix.format) {
    case Format::q4:
      return multiply_blocks<Q4Block>(data, columns, input, tokens, out);
    case Format::q8:
      return multiply_blocks<Q8Block>(data, columns, input, tokens, out);
    case Format::f16:
      return multiply_floats<F16Weights>(data, columns, input, tokens, out);
    case Format::bf16:
      return multiply_floats<Bf16Weights>(data, columns, input, tokens, out);
    case Format::f32:
      return multiply_floats<F32Weights>(data, columns, input, tokens, out);
  }
}
