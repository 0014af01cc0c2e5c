// AVX2's dots of 8-bit weights with many tokens. The instruction that moves a weight's sign onto an
// activation competes with the multiplications for their ports, and an exclusive or does not. That
// turns x into -x - 1, so each sum starts with the sizes of its negative weights.

struct SplitBytes {
  static constexpr int kPaysFrom = 24;  // tokens
  Ints sizes[8][kParts];
  Ints signs[8][kParts];  // all ones in the byte of a negative weight
  Ints start[kParts];
};

inline SplitBytes unpack(const Codes8&) { return {}; }  // only names the type

FORERUN_INLINE void unpack_into(const Codes8& codes, SplitBytes& out) {
#pragma GCC unroll 2
  for (int p = 0; p < kParts; ++p) {
    Sums negatives{};
#pragma GCC unroll 2
    for (int group = 0; group < 8; ++group) {
      const auto weights = load_as<__m256i>(codes.values[group][p * kLanes]);
      const __m256i sizes = _mm256_abs_epi8(weights), signs = _mm256_cmpgt_epi8(__m256i{}, weights);
      out.sizes[group][p] = Ints(sizes);
      out.signs[group][p] = Ints(signs);
      negatives -= Sums(_mm256_maddubs_epi16(sizes, signs));
    }
    out.start[p] = Ints(widen(__m256i(negatives)));
  }
}

template <int Tokens, int First, int Last>
FORERUN_INLINE void block_dots(const SplitBytes& codes, const ActivationBlock* x, size_t stride,
                               Vec* dots) {
  static_assert(First == 0 && Last == 8);
  Ints sums[Tokens][kParts];
#pragma GCC unroll 16
  for (int i = 0; i < Tokens * kParts; ++i) sums[i / kParts][i % kParts] = codes.start[i % kParts];
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = broadcast_four(x[t * stride].values + 4 * group);
#pragma GCC unroll 2
      for (int p = 0; p < kParts; ++p) {
        // At the extreme, 2 * 128 * -128 still fits 16 bits.
        const __m256i pairs = _mm256_maddubs_epi16(__m256i(codes.sizes[group][p]),
                                                   __m256i(four ^ codes.signs[group][p]));
        sums[t][p] = pinned(sums[t][p] + Ints(widen(pairs)));
      }
    }
  }
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    dots[t] = each([&](int p) FORERUN_INLINE_LAMBDA {
      return Floats(_mm256_cvtepi32_ps(__m256i(sums[t][p])));
    });
  }
}
