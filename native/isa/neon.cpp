// Arm NEON with the dot-product extension.
#include <arm_neon.h>

#include "kernels.h"

namespace forerun {
namespace {

using Floats = float __attribute__((vector_size(16)));
using Ints = uint32_t __attribute__((vector_size(16)));

constexpr int kFloatTile = 6;
constexpr int kBlockTile = 4;
constexpr int kUnpackFrom = 12;

inline Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
// As on x86, these give `b` for a NaN or for two zeros, which fmax and fmin do not.
inline Floats larger(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
inline Floats smaller(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
inline Floats from_half(const Half* at) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(at))); }
inline Floats from_bf16(const uint16_t* at) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(at), 16));
}
inline Floats from_bytes(const int8_t* at) {
  int32_t four;
  __builtin_memcpy(&four, at, sizeof four);
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(four))))));
}
inline void into_half(Half* out, Floats x) { vst1_u16(out, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
inline void into_bytes(int8_t* out, Floats x) {
  const int16x4_t words = vqmovn_s32(vcvtnq_s32_f32(x));
  const int8x8_t bytes = vqmovn_s16(vcombine_s16(words, words));
  __builtin_memcpy(out, &bytes, 4);
}
inline uint32_t at_least(Floats a, Floats b) {
  return vaddvq_u32(vandq_u32(vcgeq_f32(a, b), uint32x4_t{1, 2, 4, 8}));
}
inline Ints widen_bytes(const uint8_t* at) {
  uint32_t four;
  __builtin_memcpy(&four, at, sizeof four);
  return vmovl_u16(vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(four)))));
}
inline Ints look_up(Ints table, Ints indexes) {
  return Ints(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indexes)));
}

// sdot multiplies signed by signed bytes, which suits codes of up to 6 bits and whole bytes alike.
using Sums = Ints;
constexpr auto add_dots = [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
  return Sums(vdotq_s32(int32x4_t(sums), int8x16_t(codes), int8x16_t(four)));
};
inline Floats to_floats(Sums sums) { return vcvtq_f32_s32(int32x4_t(sums)); }

constexpr int kByteBias = 0;
constexpr auto add_byte_dots = add_dots;

// clang-format off
#include "simd/vec.h"
#include "simd/dots.h"
#include "simd/cache_dots.h"
#include "kernels/all.h"
// clang-format on

}  // namespace

const Kernels kNeonKernels = kernel_table("neon");

}  // namespace forerun
