// Matrix kernels. Whatever the tile, an output is one chain of multiply-adds in column order:
//   float weights       sum = fma(weight, x, sum)
//   quantised weights   sum = fma(exact integer dot of a block, weight scale * x scale, sum),
//                       and then, if the block has a floor, sum = fma(its shift, total of x, sum)
// Where each half of a block has a scale of its own, the halves are added in turn.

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

// How a block's integers become weights: scale * integer + shift, for the block or for each half.
template <int Parts>
struct Factors {
  static constexpr int kCount = Parts;
  Vec scales[Parts];
};
template <int Parts>
struct ShiftedFactors {
  static constexpr int kCount = Parts;
  Vec scales[Parts], shifts[Parts];
};

template <class Codes, int Blocks>
FORERUN_INLINE Factors<1> factors_of(const PlainUnit<Codes, Blocks>& unit, int) {
  return {{load_half(unit.scales)}};
}
template <class Codes>
FORERUN_INLINE ShiftedFactors<1> factors_of(const MinimumUnit<Codes>& unit, int) {
  const Vec scale = load_half(unit.scales);
  return {{scale}, {scale * splat(Codes::kCentre) + load_half(unit.minimums)}};
}
template <class Codes, int Steps, int Divisor>
FORERUN_INLINE Factors<Steps> factors_of(const SteppedSuperBlock<Codes, Steps, Divisor>& unit,
                                         int block) {
  const auto& steps = unit.blocks[block].steps;
  Vec scale = load_half(unit.scales);
  if constexpr (Divisor > 1) scale = scale * splat(1.0f / Divisor);
  if constexpr (Steps == 1) {
    return {{scale * load_bytes(steps[0])}};
  } else {
    return {{scale * load_bytes(steps[0]), scale * load_bytes(steps[1])}};
  }
}
template <class Codes>
FORERUN_INLINE ShiftedFactors<1> factors_of(const FlooredSuperBlock<Codes, 1>& unit, int block) {
  const Vec scale = load_half(unit.scales) * load_bytes(unit.blocks[block].steps[0]);
  const Vec shift = splat(0.0f) - load_half(unit.floor_scales);
  return {{scale},
          {fma(scale, splat(Codes::kCentre), shift * load_bytes(unit.blocks[block].floors[0]))}};
}
FORERUN_INLINE ShiftedFactors<2> factors_of(const FlooredSuperBlock<Q2KCodes, 2>& unit, int block) {
  const auto& [steps, floors, codes] = unit.blocks[block];
  const Vec scale = load_half(unit.scales), shift = splat(0.0f) - load_half(unit.floor_scales);
  return {{scale * load_bytes(steps[0]), scale * load_bytes(steps[1])},
          {shift * load_bytes(floors[0]), shift * load_bytes(floors[1])}};
}
// An exponent of 0 comes out as zero, for weights that are below 4e-38.
FORERUN_INLINE Factors<1> factors_of(const Mxfp4Unit& unit, int) {
  return {{load_shifted<23>(unit.exponents) * splat(0.5f)}};
}
// In a float's place, the bits of an E4M3 float are worth 2^-120 as much.
FORERUN_INLINE Factors<2> factors_of(const Nvfp4Unit& unit, int block) {
  const auto& steps = unit.blocks[block].steps;
  const Vec factor = load(unit.factors), rebias = splat(0x1p119f);
  return {
      {load_shifted<20>(steps[0]) * rebias * factor, load_shifted<20>(steps[1]) * rebias * factor}};
}

// Adds the integer dots of a block, or of one half of it, to a token's sum.
template <int Part, class Scaling>
FORERUN_INLINE Vec add_scaled(Vec dots, const Scaling& factors, const ActivationBlock& block,
                              Vec sum) {
  sum = fma(dots, factors.scales[Part] * splat(block.scale), sum);
  if constexpr (requires { factors.shifts; } && Scaling::kCount == 1) {
    return fma(factors.shifts[Part], splat(block.total), sum);
  } else if constexpr (requires { factors.shifts; }) {
    const Vec total = group_sums<Part * 4, Part * 4 + 4>(block) * splat(block.scale);
    return fma(factors.shifts[Part], total, sum);
  } else {
    return sum;
  }
}

// Adds a block, or one half of it, to the sums of tokens whose blocks are `stride` apart.
template <int Tokens, int Part, class Codes, class Scaling>
FORERUN_INLINE void add_part(const Codes& codes, const Scaling& factors, const ActivationBlock* x,
                             size_t stride, float* out) {
  constexpr int kFirst = Part * 4, kLast = kFirst + 8 / Scaling::kCount;
  Vec dots[Tokens];
  block_dots<Tokens, kFirst, kLast>(codes, x, stride, dots);
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    float* sum = out + t * kPanel;
    store(sum, add_scaled<Part>(dots[t], factors, x[t * stride], load(sum)));
  }
}

template <int Tokens, class Codes, class Scaling>
FORERUN_INLINE void add_block(const Codes& codes, const Scaling& factors, const ActivationBlock* x,
                              size_t stride, float* out) {
  add_part<Tokens, 0>(codes, factors, x, stride, out);
  if constexpr (Scaling::kCount == 2) add_part<Tokens, 1>(codes, factors, x, stride, out);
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
  size_t ahead = 0;
  // With two loops, a unit's own scales are widened once for all its blocks.
  for (int first = 0; first < blocks; first += Unit::kBlocks, ++panel) {
    const int count = lesser(Unit::kBlocks, blocks - first);
#pragma GCC unroll 1
    for (int b = 0; b < count; ++b, ++x, ahead += fetch.bytes) {
      prefetch(fetch.from, ahead, kHalf);
      if (fetch.bytes > kHalf) prefetch(fetch.from, ahead + kHalf, kBlockBytes - kHalf);
      add_block<Tokens>(panel->blocks[b].codes, factors_of(*panel, b), x, blocks, out);
    }
  }
}

template <class Codes, class Scaling>
struct UnpackedBlock {
  Codes codes;
  Scaling factors;
};

template <class Codes, class Out>
FORERUN_INLINE void unpack_into(const Codes& codes, Out& out) {
  out = unpack(codes);
}

// For a plain assignment, GCC takes the vectors apart on the stack.
template <class Scaling>
FORERUN_INLINE void copy_factors(const Scaling& from, Scaling& to) {
#pragma GCC unroll 2
  for (int i = 0; i < Scaling::kCount; ++i) {
    store(reinterpret_cast<float*>(to.scales + i), from.scales[i]);
    if constexpr (requires { from.shifts; }) {
      store(reinterpret_cast<float*>(to.shifts + i), from.shifts[i]);
    }
  }
}

// All tokens over a run of unpacked blocks. Formats that unpack alike share this function.
template <class Block>
__attribute__((noinline)) void multiply_run(const Block* run, int length, const ActivationBlock* x,
                                            int blocks, int tokens, const void* next,
                                            size_t next_bytes, float* __restrict out) {
  // The next run is prefetched in small pieces, spread over the work on this one.
  const size_t step = next_bytes / (ceil_div(tokens, kBlockTile) * length) + 1;
  size_t ahead = 0;
  for_each_tile<kBlockTile>(tokens, [&](auto size, int first) FORERUN_INLINE_LAMBDA {
    const ActivationBlock* tile = x + size_t(first) * blocks;
    for (int b = 0; b < length; ++b, ahead += step) {
      prefetch(next, ahead, 128);
      if (step > 128) [[unlikely]]
        prefetch(next, ahead + 128, step - 128);
      add_block<decltype(size)::value>(run[b].codes, run[b].factors, tile + b, blocks,
                                       out + first * kPanel);
    }
  });
}

// Many tokens are compute-bound, so a run of blocks is unpacked once, into the L1 cache.
constexpr int kRun = 16;

template <class Unit>
__attribute__((noinline)) void multiply_unpacked(const Unit* panel, int blocks,
                                                 const ActivationBlock* x, int tokens, float* out) {
  constexpr size_t kBlockBytes = sizeof(Unit) / Unit::kBlocks;
  UnpackedBlock<decltype(unpack(panel->blocks[0].codes)), decltype(factors_of(*panel, 0))>
      run[kRun];
  for (int start = 0; start < blocks; start += kRun) {
    const int length = lesser(kRun, blocks - start);
    const Unit* units = panel + start / Unit::kBlocks;
    for (int b = 0; b < length; ++b) {
      const Unit& unit = units[b / Unit::kBlocks];
      unpack_into(unit.blocks[b % Unit::kBlocks].codes, run[b].codes);
      copy_factors(factors_of(unit, b % Unit::kBlocks), run[b].factors);
    }
    multiply_run(run, length, x + start, blocks, tokens, units + length / Unit::kBlocks,
                 kRun * kBlockBytes, out);
  }
}

// The widest tile that streams. Each width is a function to compile, so the rarer formats stream
// only one or two tokens, and unpack for more.
template <class Unit>
constexpr int kStreamTile = lesser(2, kBlockTile);
template <class Codes>
constexpr int kStreamTile<PlainUnit<Codes>> = kBlockTile;
template <class Codes>
constexpr int kStreamTile<FlooredSuperBlock<Codes, 1>> = kBlockTile;
template <>
constexpr int kStreamTile<SteppedSuperBlock<Codes6, 2>> = kBlockTile;
template <>
constexpr int kStreamTile<SteppedSuperBlock<Iq4Codes, 1>> = kBlockTile;
template <>
constexpr int kStreamTile<Mxfp4Unit> = kBlockTile;

template <class Unit>
void multiply_units(const Unit* panel, int columns, const ActivationBlock* x, int tokens,
                    float* out) {
  constexpr int kTile = kStreamTile<Unit>;
  const int blocks = ceil_div(columns, kBlock);
  for (int t = 0; t < tokens; ++t) store(out + t * kPanel, splat(0.0f));
  if constexpr (requires { unpack(panel->blocks[0].codes); }) {
    using Codes = decltype(unpack(panel->blocks[0].codes));
    int least = kTile == kBlockTile ? kUnpackFrom : kTile + 1;
    if constexpr (requires { Codes::kPaysFrom; }) least = Codes::kPaysFrom;
    if (tokens >= least) return multiply_unpacked(panel, blocks, x, tokens, out);
  }
  // With several tiles, each prefetches its share of the next panel, to keep memory busy.
  const int tiles = ceil_div(tokens, kTile);
  const size_t block_bytes = sizeof(Unit) / Unit::kBlocks, share = block_bytes / tiles;
  uintptr_t from = uintptr_t(panel) + (tiles == 1 ? kPrefetchBytes : blocks * block_bytes);
  for (int tile = 0, first = 0; tile < tiles; ++tile, from += blocks * share) {
    const int count = (tokens - first) / (tiles - tile);
    const Fetch fetch{reinterpret_cast<const void*>(from), share};
    for_each_tile<kTile>(count, [&](auto size, int) {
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

void multiply_in_turn(const Matrix& matrix, int panel, const Activations& input, int tokens,
                      float* out) {
  for (int i = 0; i < 2; ++i) multiply(matrix, panel + i, input, tokens, out + i * tokens * kPanel);
}
