// Stands in for the compiler's header, so that x86 kernels build for a processor that lacks them.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// The conversions that older releases of SIMDe lack, from their 256-bit halves or lane by lane.
namespace shim {

template <class Wide, class Narrow>
Wide join(Narrow low, Narrow high) {
  const Narrow halves[2] = {low, high};
  Wide wide;
  __builtin_memcpy(&wide, halves, sizeof wide);
  return wide;
}

template <class Narrow, class Wide>
Narrow half(Wide wide, int which) {
  Narrow halves[2];
  __builtin_memcpy(halves, &wide, sizeof wide);
  return halves[which];
}

template <class From, class To, class Out, class In>
Out lanes(In in) {
  From from[16];
  To to[16];
  __builtin_memcpy(from, &in, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = To(from[i]);
  Out out;
  __builtin_memcpy(&out, to, sizeof out);
  return out;
}

// SIMDe's own rounds twice.
template <class Vector>
Vector fused(Vector a, Vector b, Vector c) {
  for (unsigned i = 0; i < sizeof a / sizeof(float); ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

}  // namespace shim

#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm256_dpbusd_avx_epi32
#define _mm512_cvtph_ps(x)                                       \
  shim::join<__m512>(_mm256_cvtph_ps(shim::half<__m128i>(x, 0)), \
                     _mm256_cvtph_ps(shim::half<__m128i>(x, 1)))
#define _mm512_cvtps_ph(x, mode)                                       \
  shim::join<__m256i>(_mm256_cvtps_ph(shim::half<__m256>(x, 0), mode), \
                      _mm256_cvtps_ph(shim::half<__m256>(x, 1), mode))
#define _mm512_cvtps_epi32(x)                                       \
  shim::join<__m512i>(_mm256_cvtps_epi32(shim::half<__m256>(x, 0)), \
                      _mm256_cvtps_epi32(shim::half<__m256>(x, 1)))
#define _mm512_cvtepu16_epi32 shim::lanes<uint16_t, int32_t, __m512i>
#define _mm512_cvtepu8_epi32 shim::lanes<uint8_t, int32_t, __m512i>
#define _mm512_cvtepi8_epi32 shim::lanes<int8_t, int32_t, __m512i>
#define _mm512_cvtepi32_ps shim::lanes<int32_t, float, __m512>
#define _mm256_fmadd_ps shim::fused<__m256>
#define _mm512_fmadd_ps shim::fused<__m512>
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#ifndef _MM_FROUND_TO_NEAREST_INT
#define _MM_FROUND_TO_NEAREST_INT SIMDE_MM_FROUND_TO_NEAREST_INT
#endif
