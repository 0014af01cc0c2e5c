// Matrix kernels. Whatever the tile, an output is one chain of multiply-adds in column order:
//   float weights       sum = fma(weight, x, sum)
//   quantised weights   sum = fma(exact integer dot of a block, weight scale * x scale, sum),
//                       and then, if the block has a floor, sum = fma(its shift, total of x, sum)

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

// sums[t] += sum over k of panel[k] * x[t][k]. Prefetches `ahead` bytes further on.
template <class Weights, int Tokens>
FORERUN_INLINE void float_tile(const typename Weights::Stored* panel, int depth,
                               const float* const* x, Vec* sums, size_t ahead) {
#pragma GCC unroll 2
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

// How a block's integers become weights.
struct PlainFactors {
  Vec scale;
};
struct Q4KFactors {
  Vec scale, shift;
};
struct Q6KFactors {
  Vec scales[2];
};

template <class Codes>
inline PlainFactors factors_of(const PlainUnit<Codes>& unit, int) {
  return {load_half(unit.scales)};
}
template <class Codes>
inline Q4KFactors factors_of(const Q4KSuperBlock<Codes>& unit, int block) {
  const Vec scale = load_half(unit.scales) * load_bytes(unit.blocks[block].steps);
  const Vec floor = load_half(unit.floor_scales) * load_bytes(unit.blocks[block].floors);
  return {scale, scale * splat(Codes::kCentre) - floor};
}
inline Q6KFactors factors_of(const Q6KSuperBlock& unit, int block) {
  const auto& steps = unit.blocks[block].half_steps;
  const Vec scale = load_half(unit.scales);
  return {{scale * load_bytes(steps[0]), scale * load_bytes(steps[1])}};
}

// Adds groups [First, Last) of a block to the sums of tokens whose blocks are `stride` apart.
template <int Tokens, int First, int Last, class Codes>
FORERUN_INLINE void add_groups(const Codes& codes, const Vec& scale, const Vec* shift,
                               const ActivationBlock* x, size_t stride, float* out) {
  Vec dots[Tokens];
  block_dots<Tokens, First, Last>(codes, x, stride, dots);
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    Vec sum = fma(dots[t], scale * splat(x[t * stride].scale), load(out + t * kPanel));
    if (shift) sum = fma(*shift, splat(x[t * stride].total), sum);
    store(out + t * kPanel, sum);
  }
}

template <int Tokens, class Codes, class Factors>
FORERUN_INLINE void add_block(const Codes& codes, const Factors& factors, const ActivationBlock* x,
                              size_t stride, float* out) {
  if constexpr (requires { factors.scales; }) {
    add_groups<Tokens, 0, 4>(codes, factors.scales[0], nullptr, x, stride, out);
    add_groups<Tokens, 4, 8>(codes, factors.scales[1], nullptr, x, stride, out);
  } else if constexpr (requires { factors.shift; }) {
    add_groups<Tokens, 0, 8>(codes, factors.scale, &factors.shift, x, stride, out);
  } else {
    add_groups<Tokens, 0, 8>(codes, factors.scale, nullptr, x, stride, out);
  }
}

// What to prefetch while working on block b: `bytes` at `from` + b * `bytes`.
struct Fetch {
  const void* from;
  size_t bytes;
};

// One tile of tokens over a whole panel, with each block used up as it streams in.
template <int Tokens, class Unit>
__attribute__((noinline)) void multiply_streaming(const Unit* panel, int blocks,
                                                  const ActivationBlock* x, Fetch fetch,
                                                  float* __restrict out) {
  constexpr size_t kBlockBytes = sizeof(Unit) / Unit::kBlocks,
                   kHalf = round_up(kBlockBytes / 2, 64);
  for (unsigned b = 0; b < unsigned(blocks); ++b) {
    const Unit& unit = panel[b / Unit::kBlocks];
    prefetch(fetch.from, b * fetch.bytes, kHalf);
    if (fetch.bytes > kHalf) prefetch(fetch.from, b * fetch.bytes + kHalf, kBlockBytes - kHalf);
    add_block<Tokens>(unit.blocks[b % Unit::kBlocks].codes, factors_of(unit, b % Unit::kBlocks),
                      x + b, blocks, out);
  }
}

// Many tokens are compute-bound, so a run of blocks is unpacked once, into the L1 cache.
template <class Unit>
__attribute__((noinline)) void multiply_unpacked(const Unit* panel, int blocks,
                                                 const ActivationBlock* x, int tokens,
                                                 float* __restrict out) {
  constexpr int kRun = 16;
  constexpr size_t kBlockBytes = sizeof(Unit) / Unit::kBlocks;
  struct {
    decltype(unpack(panel->blocks[0].codes)) codes;
    decltype(factors_of(*panel, 0)) factors;
  } run[kRun];
  for (int start = 0; start < blocks; start += kRun) {
    const int length = lesser(kRun, blocks - start);
    const Unit* units = panel + start / Unit::kBlocks;
    for (int b = 0; b < length; ++b) {
      const Unit& unit = units[b / Unit::kBlocks];
      run[b].codes = unpack(unit.blocks[b % Unit::kBlocks].codes);
      run[b].factors = factors_of(unit, b % Unit::kBlocks);
    }
    // The next run is prefetched in small pieces, spread over the work on this one.
    const size_t step = kRun * kBlockBytes / (ceil_div(tokens, kBlockTile) * length) + 1;
    size_t ahead = length * kBlockBytes;
    for_each_tile<kBlockTile>(tokens, [&](auto size, int first) FORERUN_INLINE_LAMBDA {
      const ActivationBlock* tile = x + size_t(first) * blocks + start;
      for (int b = 0; b < length; ++b, ahead += step) {
        prefetch(units, ahead, 128);
        add_block<decltype(size)::value>(run[b].codes, run[b].factors, tile + b, blocks,
                                         out + first * kPanel);
      }
    });
  }
}

template <class Unit>
void multiply_units(const Unit* panel, int columns, const ActivationBlock* x, int tokens,
                    float* out) {
  const int blocks = ceil_div(columns, kBlock);
  for (int t = 0; t < tokens; ++t) store(out + t * kPanel, splat(0.0f));
  if constexpr (requires { unpack(panel->blocks[0].codes); }) {
    if (tokens >= kUnpackFrom) return multiply_unpacked(panel, blocks, x, tokens, out);
  }
  // With several tiles, each prefetches its share of the next panel, to keep memory busy.
  const int tiles = ceil_div(tokens, kBlockTile);
  const size_t block_bytes = sizeof(Unit) / Unit::kBlocks, share = block_bytes / tiles;
  uintptr_t from = uintptr_t(panel) + (tiles == 1 ? kPrefetchBytes : blocks * block_bytes);
  for (int tile = 0, first = 0; tile < tiles; ++tile, from += blocks * share) {
    const int count = (tokens - first) / (tiles - tile);
    const Fetch fetch{reinterpret_cast<const void*>(from), share};
    for_each_tile<kBlockTile>(count, [&](auto size, int) {
      multiply_streaming<decltype(size)::value>(panel, blocks, x + size_t(first) * blocks, fetch,
                                                out + first * kPanel);
    });
    first += count;
  }
}

void multiply(const Matrix& matrix, int panel, const Activations& input, int tokens, float* out) {
  const int columns = matrix.columns;
  const void* data = matrix.data + panel * panel_bytes(matrix.format, columns);
  switch (matrix.format) {
    case Format::f16:
      return multiply_floats<F16Weights>(data, columns, input, tokens, out);
    case Format::bf16:
      return multiply_floats<Bf16Weights>(data, columns, input, tokens, out);
    case Format::f32:
      return multiply_floats<F32Weights>(data, columns, input, tokens, out);
    default:
      return with_unit(matrix.format, [&]<class Unit>(Unit*) {
        multiply_units(static_cast<const Unit*>(data), columns, input.blocks, tokens, out);
      });
  }
}
