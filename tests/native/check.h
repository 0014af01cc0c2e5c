// Just enough of a test harness to cross-compile anywhere.
#pragma once

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <vector>

#include "kernels.h"

namespace forerun {

inline std::atomic<int> checks = 0, failures = 0;
inline std::mt19937 random_bits(7);

#define CHECK(condition)                                                 \
  do {                                                                   \
    ++checks;                                                            \
    if (!(condition) && ++failures < 20) {                               \
      std::printf("FAILED %s:%d: %s\n", __FILE__, __LINE__, #condition); \
    }                                                                    \
  } while (false)
#define CHECK_NEAR(got, expected, tolerance) CHECK(std::abs(noted(got) - (expected)) <= (tolerance))

// A hash of the results so far, which main.cpp compares between instruction sets.
inline uint64_t fingerprint = 0;
inline double noted(double result) {
  fingerprint = (std::rotl(fingerprint, 23) ^ std::bit_cast<uint64_t>(result)) * 0x9e3779b97f4a7c15;
  return result;
}

// Whether the call is refused, as one with a bad shape or index has to be.
template <class Call>
bool refused(const Call& call) {
  try {
    call();
  } catch (const std::invalid_argument&) {
    return true;
  }
  return false;
}

inline std::vector<float> random_floats(size_t count, float deviation = 1) {
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(random_bits);
  return values;
}

void test_arithmetic();
void test_blocks(const Kernels& kernels);
void test_encoder(const Kernels& kernels);
void test_kernels(const Kernels& kernels);
void test_lora(const Kernels& kernels);
void test_q8_cache(const Kernels& kernels);
void test_threads(const Kernels& kernels);

}  // namespace forerun
