// Vec, sixteen float lanes, built from an instruction set's own vectors. The including file has
// defined the compiler vector types Floats and Ints (32-bit lanes), and these operations on them:
//   fused, larger, smaller, from_half, from_bf16, from_bytes, into_half, into_bytes, at_least

constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kParts = kPanel / kLanes;

struct Vec {
  Floats part[kParts];
};

template <class Part>
FORERUN_INLINE Vec each(Part part) {
  Vec out;
#pragma GCC unroll 4
  for (int p = 0; p < kParts; ++p) out.part[p] = part(p);
  return out;
}

template <class Vector>
FORERUN_INLINE Vector load_as(const void* at) {
  Vector vector;
  __builtin_memcpy(&vector, at, sizeof vector);
  return vector;
}

#define FORERUN_EACH(expression) \
  return each([&]([[maybe_unused]] int p) FORERUN_INLINE_LAMBDA { return expression; })

FORERUN_INLINE Vec splat(float x) { FORERUN_EACH(x - Floats{}); }
FORERUN_INLINE Vec load(const float* x) { FORERUN_EACH(load_as<Floats>(x + p * kLanes)); }
FORERUN_INLINE Vec load_half(const Half* x) { FORERUN_EACH(from_half(x + p * kLanes)); }
FORERUN_INLINE Vec load_bf16(const uint16_t* x) { FORERUN_EACH(from_bf16(x + p * kLanes)); }
FORERUN_INLINE Vec load_bytes(const int8_t* x) { FORERUN_EACH(from_bytes(x + p * kLanes)); }
FORERUN_INLINE Vec operator+(Vec a, Vec b) { FORERUN_EACH(a.part[p] + b.part[p]); }
FORERUN_INLINE Vec operator-(Vec a, Vec b) { FORERUN_EACH(a.part[p] - b.part[p]); }
FORERUN_INLINE Vec operator*(Vec a, Vec b) { FORERUN_EACH(a.part[p] * b.part[p]); }
FORERUN_INLINE Vec operator/(Vec a, Vec b) { FORERUN_EACH(a.part[p] / b.part[p]); }
FORERUN_INLINE Vec fma(Vec a, Vec b, Vec c) {
  FORERUN_EACH(fused(a.part[p], b.part[p], c.part[p]));
}
FORERUN_INLINE Vec max(Vec a, Vec b) { FORERUN_EACH(larger(a.part[p], b.part[p])); }
FORERUN_INLINE Vec min(Vec a, Vec b) { FORERUN_EACH(smaller(a.part[p], b.part[p])); }
FORERUN_INLINE Vec abs(Vec a) { FORERUN_EACH(Floats(Ints(a.part[p]) & 0x7fffffff)); }

// Floats near 1.5 * 2^23 are whole numbers, so adding it rounds, ties to even, and leaves the
// number in the low bits.
constexpr float kRounder = 0x1.8p23f;
FORERUN_INLINE Vec nearest(Vec a) { FORERUN_EACH(a.part[p] + kRounder - kRounder); }
FORERUN_INLINE Ints low_bits(Floats whole) { return Ints(whole + kRounder); }
FORERUN_INLINE Vec power_of_two(Vec n) { FORERUN_EACH(Floats((low_bits(n.part[p]) + 127) << 23)); }

FORERUN_INLINE Vec zero_where_less(Vec value, Vec a, Vec b) {
  FORERUN_EACH(Floats(Ints(value.part[p]) & ~Ints(a.part[p] < b.part[p])));
}

#undef FORERUN_EACH

FORERUN_INLINE uint32_t lanes_at_least(Vec a, Vec b) {
  uint32_t mask = 0;
  for (int p = 0; p < kParts; ++p) mask |= at_least(a.part[p], b.part[p]) << (p * kLanes);
  return mask;
}

FORERUN_INLINE void store(float* out, Vec a) {
  for (int p = 0; p < kParts; ++p) __builtin_memcpy(out + p * kLanes, &a.part[p], sizeof(Floats));
}
FORERUN_INLINE void store_half(Half* out, Vec a) {
  for (int p = 0; p < kParts; ++p) into_half(out + p * kLanes, a.part[p]);
}
FORERUN_INLINE void store_bytes(int8_t* out, Vec first, Vec second) {
  for (int p = 0; p < kParts; ++p) {
    into_bytes(out + p * kLanes, first.part[p]);
    into_bytes(out + kPanel + p * kLanes, second.part[p]);
  }
}

// Folds the lanes in halves down to four: the same tree whatever the width of the vectors.
using Four = float __attribute__((vector_size(16)));
template <class Combine>
FORERUN_INLINE Four fold_to_four(Vec a, Combine combine) {
  const auto four = [&](int i) FORERUN_INLINE_LAMBDA {
    const Floats part = a.part[4 * i / kLanes];
    const int at = 4 * i % kLanes;
    return Four{part[at], part[at + 1], part[at + 2], part[at + 3]};
  };
  return combine(combine(four(0), four(2)), combine(four(1), four(3)));
}
template <class Combine>
FORERUN_INLINE float fold_lanes(Vec a, Combine combine) {
  const Four four = fold_to_four(a, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

constexpr auto kAdd = [](auto a, auto b) FORERUN_INLINE_LAMBDA { return a + b; };
FORERUN_INLINE float sum_lanes(Vec a) { return fold_lanes(a, kAdd); }
FORERUN_INLINE float max_lane(Vec a) {
  return fold_lanes(a, [](auto x, auto y) FORERUN_INLINE_LAMBDA { return x > y ? x : y; });
}
