// AVX2 with the 256-bit dot products of AVX-VNNI.
#include <immintrin.h>

#include "kernels.h"

namespace forerun {
namespace {

#include "isa/avx2_floats.h"

constexpr int kBlockTile = 4;
constexpr int kUnpackFrom = 12;

using Sums = Ints;
constexpr auto add_dots = [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
  return Sums(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(four)));
};
inline Floats to_floats(Sums sums) { return _mm256_cvtepi32_ps(__m256i(sums)); }

constexpr int kByteBias = 128;
constexpr auto add_byte_dots = [](Ints sums, Ints weights, Ints four) FORERUN_INLINE_LAMBDA {
  return add_dots(sums, weights ^ 0x80808080, four);
};

// clang-format off
#include "simd/vec.h"
#include "simd/dots.h"
#include "simd/cache_dots.h"
#include "kernels/all.h"
// clang-format on

}  // namespace

const Kernels kAvxVnniKernels = kernel_table("avxvnni");

}  // namespace forerun
