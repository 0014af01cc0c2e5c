// AVX-512 with VNNI: a panel is one register.
#include <immintrin.h>

#include "kernels.h"

namespace forerun {
namespace {

using Floats = float __attribute__((vector_size(64)));
using Ints = uint32_t __attribute__((vector_size(64)));

constexpr int kFloatTile = 12;
constexpr int kBlockTile = 8;
constexpr int kUnpackFrom = 32;

inline __m256i load_sixteen(const uint16_t* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

inline Floats fused(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats from_half(const Half* at) { return _mm512_cvtph_ps(load_sixteen(at)); }
inline Floats from_bf16(const uint16_t* at) {
  return Floats(Ints(_mm512_cvtepu16_epi32(load_sixteen(at))) << 16);
}
inline Floats from_bytes(const int8_t* at) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(bytes));
}
inline void into_half(Half* out, Floats x) {
  const __m256i halves = _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(out), halves);
}
inline void into_bytes(int8_t* out, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}
inline uint32_t at_least(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }
inline Ints widen_bytes(const uint8_t* at) {
  return Ints(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at))));
}
inline Ints look_up(Ints table, Ints indexes) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indexes)));
}

using Sums = Ints;
constexpr auto add_dots = [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
  return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(four)));
};
inline Floats to_floats(Sums sums) { return _mm512_cvtepi32_ps(__m512i(sums)); }

constexpr int kByteBias = 128;
constexpr auto add_byte_dots = [](Ints sums, Ints weights, Ints four) FORERUN_INLINE_LAMBDA {
  return add_dots(sums, weights ^ 0x80808080, four);
};

// clang-format off
#include "simd/vec.h"
#include "simd/dots.h"
#include "simd/cache_dots.h"
#include "kernels/all.h"
#include "kernels/multiply_pair.h"
// clang-format on

}  // namespace

const Kernels kAvx512Kernels = [] {
  Kernels kernels = kernel_table("avx512");
  kernels.multiply_pair = multiply_pair;
  return kernels;
}();

}  // namespace forerun
