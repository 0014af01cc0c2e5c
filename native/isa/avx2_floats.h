// 256-bit operations on floats and bytes, for both instruction sets of that width.

using Floats = float __attribute__((vector_size(32)));
using Ints = uint32_t __attribute__((vector_size(32)));

constexpr int kFloatTile = 6;

inline __m128i load_eight(const uint16_t* at) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(at));
}

inline Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats smaller(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats from_half(const Half* at) { return _mm256_cvtph_ps(load_eight(at)); }
inline Floats from_bf16(const uint16_t* at) {
  return Floats(Ints(_mm256_cvtepu16_epi32(load_eight(at))) << 16);
}
inline Floats from_bytes(const int8_t* at) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(at));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}
inline void into_half(Half* out, Floats x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void into_bytes(int8_t* out, Floats x) {
  const __m256i ints = _mm256_cvtps_epi32(x);
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(ints), _mm256_extracti128_si256(ints, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), _mm_packs_epi16(words, words));
}
inline uint32_t at_least(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
}
inline Ints widen_bytes(const uint8_t* at) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(at))));
}
inline Ints look_up(Ints table, Ints indexes) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indexes)));
}
