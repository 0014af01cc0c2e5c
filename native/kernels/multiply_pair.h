// Two panels at once, for an instruction set whose registers hold a whole panel each. One panel
// alone needs a load for every dot product, and loads then set the pace. A pair shares each
// broadcast, and keeps its float sums in registers over a run. The bits are those of `multiply`.

constexpr int kPairTile = 6;  // 12 integer and 12 float sums, of 32 registers

template <class Codes>
FORERUN_INLINE auto unsigned_codes(const Codes& codes) {
  return unpack(codes);
}
FORERUN_INLINE auto unsigned_codes(const Codes8& codes) {
  Unpacked<kByteBias> out;
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    out.codes[group][0] = load_as<Ints>(codes.values[group]) ^ 0x80808080;
  }
  return out;
}

template <int Tokens, int Part, class Block>
FORERUN_INLINE void add_pair_part(const Block (&pair)[2], const ActivationBlock* x, size_t stride,
                                  Vec (&sums)[Tokens][2]) {
  constexpr int kFirst = Part * 4, kLast = kFirst + 8 / decltype(Block::factors)::kCount;
  Sums dots[Tokens][2];
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    dots[t][0] = dots[t][1] =
        offset_of<kFirst, kLast>(x[t * stride]) * (decltype(Block::codes)::kCentre / 8);
  }
  const auto codes = [&](int group, int i)
                         FORERUN_INLINE_LAMBDA { return pair[i].codes.codes[group][0]; };
  accumulate<Tokens, kFirst, kLast>(dots, codes, add_dots, x, stride);
#pragma GCC unroll 32
  for (int at = 0; at < 2 * Tokens; ++at) {
    const int t = at / 2, i = at % 2;
    const Vec dot{to_floats(dots[t][i])};
    sums[t][i] = add_scaled<Part>(dot, pair[i].factors, x[t * stride], sums[t][i]);
  }
}

// All tokens over a run of unpacked pairs. `next` has each panel's next run.
template <class Block>
__attribute__((noinline)) void multiply_pair_run(const Block (*run)[2], int length,
                                                 const ActivationBlock* x, int blocks, int tokens,
                                                 const uintptr_t (&next)[2], size_t next_bytes,
                                                 float* __restrict out) {
  const size_t step = next_bytes / (ceil_div(tokens, kPairTile) * length) + 1;
  size_t ahead = 0;
  for_each_tile<kPairTile>(tokens, [&](auto size, int first) FORERUN_INLINE_LAMBDA {
    constexpr int kTokens = decltype(size)::value;
    const ActivationBlock* tile = x + size_t(first) * blocks;
    const auto place = [&](int at) FORERUN_INLINE_LAMBDA {
      return out + (at % 2 * tokens + first + at / 2) * kPanel;
    };
    Vec sums[kTokens][2];
#pragma GCC unroll 32
    for (int at = 0; at < 2 * kTokens; ++at) sums[at / 2][at % 2] = load(place(at));
    for (int b = 0; b < length; ++b, ahead += step) {
      for (uintptr_t from : next) prefetch(reinterpret_cast<const void*>(from), ahead, 128);
      add_pair_part<kTokens, 0>(run[b], tile + b, blocks, sums);
      if constexpr (decltype(Block::factors)::kCount == 2) {
        add_pair_part<kTokens, 1>(run[b], tile + b, blocks, sums);
      }
    }
#pragma GCC unroll 32
    for (int at = 0; at < 2 * kTokens; ++at) store(place(at), sums[at / 2][at % 2]);
  });
}

template <class Unit>
__attribute__((noinline)) void multiply_pair_units(const Unit* panels, int blocks,
                                                   const ActivationBlock* x, int tokens,
                                                   float* out) {
  constexpr size_t kBlockBytes = sizeof(Unit) / Unit::kBlocks;
  const int units = ceil_div(blocks, Unit::kBlocks);
  for (int t = 0; t < 2 * tokens; ++t) store(out + t * kPanel, splat(0.0f));
  UnpackedBlock<decltype(unsigned_codes(panels->blocks[0].codes)), decltype(factors_of(*panels, 0))>
      run[kRun][2];
  for (int start = 0; start < blocks; start += kRun) {
    const int length = lesser(kRun, blocks - start);
    uintptr_t next[2];
    for (int i = 0; i < 2; ++i) {
      const Unit* first = panels + i * units + start / Unit::kBlocks;
      for (int b = 0; b < length; ++b) {
        const Unit& unit = first[b / Unit::kBlocks];
        run[b][i].codes = unsigned_codes(unit.blocks[b % Unit::kBlocks].codes);
        copy_factors(factors_of(unit, b % Unit::kBlocks), run[b][i].factors);
      }
      // After the last run come the first runs of the next pair.
      next[i] = start + kRun < blocks ? uintptr_t(first) + kRun * kBlockBytes
                                      : uintptr_t(panels) + (2 + i) * units * sizeof(Unit);
    }
    multiply_pair_run(run, length, x + start, blocks, tokens, next, kRun * kBlockBytes, out);
  }
}

void multiply_pair(const Matrix& matrix, int panel, const Activations& input, int tokens,
                   float* out) {
  static_assert(kParts == 1 && !kPairedSums && kByteBias == 128);
  if (!is_quantized(matrix.format)) return multiply_in_turn(matrix, panel, input, tokens, out);
  const void* data = matrix.data + panel * panel_bytes(matrix.format, matrix.columns);
  with_unit(matrix.format, [&]<class Unit>(Unit*) {
    multiply_pair_units(static_cast<const Unit*>(data), ceil_div(matrix.columns, kBlock),
                        input.blocks, tokens, out);
  });
}
