// The randomness behind a draw: a pure function of (stream, output position, token).
//
// The per-token part multiplies 32-bit values by constants below 2^31, so that tensor runtimes
// can do the same in signed 64-bit integers.
#pragma once

#include <cmath>
#include <cstdint>

namespace forerun {

constexpr float kLargestNoise = 16.7f;  // above gumbel() of any hash

// SplitMix64's output for this position.
inline uint64_t noise_key(uint64_t stream, uint64_t position) {
  uint64_t x = stream + (position + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

inline uint32_t noise_hash(uint64_t key, int token) {
  return scramble(scramble(uint32_t(token) ^ uint32_t(key)) ^ uint32_t(key >> 32));
}

inline float gumbel(uint32_t hash) {
  const float uniform = (float(hash >> 9) + 0.5f) * 0x1p-23f;
  return -std::log(-std::log(uniform));
}

// At least gumbel(hash), without the logarithms: -log(-log u) <= -log(1 - u).
inline float gumbel_ceiling(uint32_t hash) { return 0.7f * float(__builtin_clz(~hash | 1) + 1); }

}  // namespace forerun
