// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "kernels.h"

namespace forerun {
namespace {

#include "isa/avx2_floats.h"

constexpr int kBlockTile = 4;
constexpr int kUnpackFrom = 9;

// Without this the compiler regroups integer additions, and runs out of registers.
template <class Vector>
FORERUN_INLINE Vector pinned(Vector sum) {
  asm("" : "+x"(sum));
  return sum;
}

inline __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Once centred, a lane's sum fits 16 bits: at most 16 * 16 * 127, or 8 * 32 * 127 for half a block.
using Sums = uint16_t __attribute__((vector_size(32)));
constexpr auto add_dots = [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
  return pinned(sums + Sums(_mm256_maddubs_epi16(__m256i(codes), __m256i(four))));
};
inline Floats to_floats(Sums sums) { return _mm256_cvtepi32_ps(widen(__m256i(sums))); }

// Weights biased to unsigned would saturate maddubs, so their signs move onto the activations.
constexpr int kByteBias = 0;
constexpr auto add_byte_dots = [](Ints sums, Ints weights, Ints four) FORERUN_INLINE_LAMBDA {
  const __m256i sizes = _mm256_abs_epi8(__m256i(weights));
  const __m256i signed_four = _mm256_sign_epi8(__m256i(four), __m256i(weights));
  return pinned(sums + Ints(widen(_mm256_maddubs_epi16(sizes, signed_four))));
};

// clang-format off
#include "simd/vec.h"
#include "simd/dots.h"
#include "isa/avx2_bytes.h"
#include "simd/cache_dots.h"
#include "kernels/all.h"
// clang-format on

}  // namespace

const Kernels kAvx2Kernels = kernel_table("avx2");

}  // namespace forerun
