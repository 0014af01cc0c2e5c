// Elementary functions in plain arithmetic. Each system's maths library rounds them in its own way.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace forerun {

constexpr double kLn2 = 0.6931471805599453;

// Within 1e-12 of e^x, relatively. Zero below -700, and it stops growing at 700.
inline double exp_of(double x) {
  if (!(x >= -700)) return x == x ? 0 : x;
  if (x > 700) x = 700;
  const int64_t twos = int64_t(x / kLn2 + (x < 0 ? -0.5 : 0.5));
  const double rest = x - double(twos) * kLn2;
  double sum = 1;
  for (int n = 10; n > 0; --n) sum = 1 + sum * rest * (1.0 / n);
  return sum * std::bit_cast<double>((twos + 1023) << 52);
}

// Within 1e-15 of log x, relatively, for an x that is not negative or subnormal.
inline double log_of(double x) {
  constexpr double kEndless = std::numeric_limits<double>::infinity();
  if (x == 0) return -kEndless;
  if (!(x < kEndless)) return x;
  // x = 2^twos * rest, with rest between the roots of 1/2 and 2.
  const int64_t bits = std::bit_cast<int64_t>(x);
  const int64_t twos = (bits - std::bit_cast<int64_t>(0.7071067811865476)) >> 52;
  const double rest = std::bit_cast<double>(bits - (twos << 52)), ratio = (rest - 1) / (rest + 1);
  double sum = 0;
#pragma GCC unroll 11
  for (int n = 21; n > 0; n -= 2) sum = 1.0 / n + sum * (ratio * ratio);
  return 2 * ratio * sum + double(twos) * kLn2;
}

// log(1 + x), for a finite x >= 0.
inline double log1p_of(double x) {
  int twos = 0;
  for (; x > 0.5; x = (x - 1) / 2) ++twos;
  const double ratio = x / (2 + x);  // log(1 + x) = 2 atanh(ratio), and |ratio| <= 1/5
  double sum = 0;
  for (int n = 15; n > 0; n -= 2) sum = 1.0 / n + sum * ratio * ratio;
  return 2 * ratio * sum + twos * kLn2;
}

inline double sigmoid_of(double x) { return 1 / (1 + exp_of(-x)); }
inline double softplus_of(double x) { return (x > 0 ? x : 0) + log1p_of(exp_of(x > 0 ? -x : x)); }
inline double tanh_of(double x) { return 2 * sigmoid_of(2 * x) - 1; }

struct Turn {
  float cosine, sine;
};

// Within 0.57 units in the last place, for angles below 2^27. The coefficients are those of Arm's
// Optimized Routines, which glibc also has, so a seed gives the text that it gave with glibc.
inline Turn turn_of(float angle) {
  // Doubles near 1.5 * 2^52 are whole numbers, so adding it leaves the count in the low bits.
  const double counted = angle * 0.6366197723675814 + 0x1.8p52, quarters = counted - 0x1.8p52;
  const auto quadrant = uint32_t(std::bit_cast<uint64_t>(counted));
  // pi / 2 in three parts; the first two have few enough bits that their products are exact.
  const double x = angle - quarters * 0x1.921fb5p0 - quarters * 0x1.110b46p-26 -
                   quarters * 0x1.1a62633145c07p-54;
  const double square = x * x;
  double even = 0x1.99343027bf8c3p-16, odd = -0x1.994eb3774cf24p-13;
  even = even * square - 0x1.6c087e89a359dp-10;
  even = even * square + 0x1.55553e1068f19p-5;
  even = even * square - 0x1.ffffffd0c621cp-2;
  odd = odd * square + 0x1.1107605230bc4p-7;
  odd = odd * square - 0x1.555545995a603p-3;
  const auto cosine = float(1 + even * square), sine = float(x + odd * square * x);
  const float sign = quadrant & 2 ? -1 : 1;
  return {sign * (quadrant & 1 ? -sine : cosine), sign * (quadrant & 1 ? cosine : sine)};
}

}  // namespace forerun
