// AVX2 with FMA and F16C. Only this file is compiled with those instructions.
#include <immintrin.h>

#include "kernels.h"

namespace forerun {
namespace {

constexpr int kFloatTile = 6;
constexpr int kBlockTile = 4;
constexpr int kUnpackFrom = 24;

struct Vec {
  __m256 low, high;
};

using Ints = __m256i;

inline Ints load_ints(const void* at) { return _mm256_loadu_si256(static_cast<const Ints*>(at)); }
inline __m128i load_eight(const uint16_t* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

inline Vec splat(float x) { return {_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
inline Vec load(const float* x) { return {_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
inline Vec load_half(const Half* x) {
  return {_mm256_cvtph_ps(load_eight(x)), _mm256_cvtph_ps(load_eight(x + 8))};
}
inline Vec load_bf16(const uint16_t* x) {
  const auto widen = [](const uint16_t* at) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_eight(at)), 16));
  };
  return {widen(x), widen(x + 8)};
}

inline Vec operator+(Vec a, Vec b) { return {a.low + b.low, a.high + b.high}; }
inline Vec operator-(Vec a, Vec b) { return {a.low - b.low, a.high - b.high}; }
inline Vec operator*(Vec a, Vec b) { return {a.low * b.low, a.high * b.high}; }
inline Vec operator/(Vec a, Vec b) { return {a.low / b.low, a.high / b.high}; }
inline Vec fma(Vec a, Vec b, Vec c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
inline Vec max(Vec a, Vec b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}
inline Vec min(Vec a, Vec b) {
  return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)};
}
inline Vec abs(Vec a) {
  const __m256 sign = _mm256_set1_ps(-0.0f);
  return {_mm256_andnot_ps(sign, a.low), _mm256_andnot_ps(sign, a.high)};
}
inline Vec nearest(Vec a) {
  constexpr int kMode = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  return {_mm256_round_ps(a.low, kMode), _mm256_round_ps(a.high, kMode)};
}
inline Vec power_of_two(Vec n) {
  const auto half = [](__m256 x) {
    const Ints exponent = _mm256_add_epi32(_mm256_cvtps_epi32(x), _mm256_set1_epi32(127));
    return _mm256_castsi256_ps(_mm256_slli_epi32(exponent, 23));
  };
  return {half(n.low), half(n.high)};
}
inline Vec zero_where_less(Vec value, Vec a, Vec b) {
  return {_mm256_andnot_ps(_mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ), value.low),
          _mm256_andnot_ps(_mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ), value.high)};
}
inline uint32_t lanes_at_least(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a.low, b.low, _CMP_GE_OQ)) |
         _mm256_movemask_ps(_mm256_cmp_ps(a.high, b.high, _CMP_GE_OQ)) << 8;
}

template <class Combine>
inline float fold_lanes(__m256 eight, Combine combine) {
  const __m128 four = combine(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = combine(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(combine(two, _mm_movehdup_ps(two)));
}
inline float sum_lanes(Vec a) {
  return fold_lanes(a.low + a.high, [](__m128 x, __m128 y) { return x + y; });
}
inline float max_lane(Vec a) {
  return fold_lanes(_mm256_max_ps(a.low, a.high),
                    [](__m128 x, __m128 y) { return _mm_max_ps(x, y); });
}

inline void store(float* out, Vec a) {
  _mm256_storeu_ps(out, a.low);
  _mm256_storeu_ps(out + 8, a.high);
}
inline void store_half(Half* out, Vec a) {
  auto* halves = reinterpret_cast<__m128i*>(out);
  _mm_storeu_si128(halves, _mm256_cvtps_ph(a.low, _MM_FROUND_TO_NEAREST_INT));
  _mm_storeu_si128(halves + 1, _mm256_cvtps_ph(a.high, _MM_FROUND_TO_NEAREST_INT));
}
inline void store_bytes(int8_t* out, Vec first, Vec second) {
  const auto words = [](Vec a) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(a.low), _mm256_cvtps_epi32(a.high));
  };
  const Ints bytes = _mm256_packs_epi16(words(first), words(second));
  const Ints order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);  // packing works per 128 bits
  _mm256_storeu_si256(reinterpret_cast<Ints*>(out), _mm256_permutevar8x32_epi32(bytes, order));
}

// Integer dots. Each 32-bit lane is one matrix row, holding four columns of unsigned nibbles; the
// matching four activations are broadcast. A block's sums stay within 16 bits: 16 * 15 * 127.

inline Ints broadcast_four(const void* at) {
  int32_t four;
  __builtin_memcpy(&four, at, sizeof four);
  return _mm256_set1_epi32(four);
}
inline Ints low_nibbles(Ints bytes) { return _mm256_and_si256(bytes, _mm256_set1_epi8(15)); }
inline Ints high_nibbles(Ints bytes) { return low_nibbles(_mm256_srli_epi16(bytes, 4)); }
inline Ints widen(Ints pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// nibbles(group, half) gives four columns of eight rows.
template <int Tokens, class Nibbles>
inline void nibble_dots(Nibbles nibbles, const ActivationBlock* x, size_t stride, Vec* dots) {
  Ints sums[Tokens][2];
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) sums[t][0] = sums[t][1] = broadcast_four(x[t * stride].offset);
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    const Ints weights[2] = {nibbles(group, 0), nibbles(group, 1)};
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = broadcast_four(x[t * stride].values + 4 * group);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Ints sum = _mm256_add_epi16(sums[t][half], _mm256_maddubs_epi16(weights[half], four));
        asm("" : "+x"(sum));  // or the compiler regroups the additions and runs out of registers
        sums[t][half] = sum;
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    dots[t] = {_mm256_cvtepi32_ps(widen(sums[t][0])), _mm256_cvtepi32_ps(widen(sums[t][1]))};
  }
}

inline Ints nibbles_of(const Q4Block& block, int group, int half) {
  const Ints bytes = load_ints(block.nibbles[group / 2][8 * half]);
  return group % 2 ? high_nibbles(bytes) : low_nibbles(bytes);
}

struct UnpackedQ4 {
  Half scales[kPanel];
  Ints nibbles[8][2];
};

inline UnpackedQ4 unpack(const Q4Block& block) {
  UnpackedQ4 out;
  __builtin_memcpy(out.scales, block.scales, sizeof out.scales);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) out.nibbles[i / 2][i % 2] = nibbles_of(block, i / 2, i % 2);
  return out;
}

template <int Tokens>
inline void block_dots(const Q4Block& block, const ActivationBlock* x, size_t stride, Vec* dots) {
  nibble_dots<Tokens>([&](int group, int half) { return nibbles_of(block, group, half); }, x,
                      stride, dots);
}

template <int Tokens>
inline void block_dots(const UnpackedQ4& block, const ActivationBlock* x, size_t stride,
                       Vec* dots) {
  nibble_dots<Tokens>([&](int group, int half) { return block.nibbles[group][half]; }, x, stride,
                      dots);
}

// Full bytes would saturate maddubs, so the weight's sign moves onto the activation.
template <int Tokens>
inline void block_dots(const Q8Block& block, const ActivationBlock* x, size_t stride, Vec* dots) {
  Ints sums[Tokens][2] = {};
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    const Ints weights[2] = {load_ints(block.values[group][0]), load_ints(block.values[group][8])};
    const Ints sizes[2] = {_mm256_abs_epi8(weights[0]), _mm256_abs_epi8(weights[1])};
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = broadcast_four(x[t * stride].values + 4 * group);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        const Ints pairs = _mm256_maddubs_epi16(sizes[half], _mm256_sign_epi8(four, weights[half]));
        Ints sum = _mm256_add_epi32(sums[t][half], widen(pairs));
        asm("" : "+x"(sum));
        sums[t][half] = sum;
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    dots[t] = {_mm256_cvtepi32_ps(sums[t][0]), _mm256_cvtepi32_ps(sums[t][1])};
  }
}

#include "kernels/all.h"

}  // namespace

const Kernels kAvx2Kernels = kernel_table("avx2");

}  // namespace forerun
