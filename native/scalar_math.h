// exp and log in plain arithmetic, so that their bits do not depend on the system's maths library.
#pragma once

#include <bit>
#include <cstdint>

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

}  // namespace forerun
