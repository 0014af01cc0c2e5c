// The core's elementary functions against the system's, in double.
#include <limits>

#include "check.h"
#include "scalar_math.h"

namespace forerun {
namespace {

double last_place(double value) { return std::ldexp(1, std::ilogb(value) - 23); }

void test_turns() {
  for (float angle = 0x1p-30f; angle < 0x1p27f; angle *= 1.001f) {
    for (const float each : {angle, -angle}) {
      const double cosine = std::cos(double(each)), sine = std::sin(double(each));
      CHECK_NEAR(turn_of(each).cosine, cosine, 0.57 * last_place(cosine));
      CHECK_NEAR(turn_of(each).sine, sine, 0.57 * last_place(sine));
    }
  }
  CHECK(turn_of(0).cosine == 1 && turn_of(0).sine == 0);
}

void test_logarithms() {
  for (double x = 1e-46; x < 1e40; x *= 1.007) {
    CHECK_NEAR(log_of(x), std::log(x), 1e-15 * std::abs(std::log(x)));
  }
  for (const double x : {1.0, 1 - 0x1p-24, 1 + 0x1p-23}) {
    CHECK_NEAR(log_of(x), std::log(x), 1e-15 * std::abs(x - 1));
  }
  CHECK(log_of(0) == -std::numeric_limits<double>::infinity());
  CHECK(std::isnan(log_of(std::numeric_limits<double>::quiet_NaN())));
}

}  // namespace

void test_arithmetic() {
  test_turns();
  test_logarithms();
  for (double x = -30; x < 30; x += 0.01) CHECK_NEAR(tanh_of(x), std::tanh(x), 1e-12);
}

}  // namespace forerun
