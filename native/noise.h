// The randomness behind a draw: a pure function of (noise seed, output position, token).
//
// The per-token part multiplies 32-bit values by constants below 2^31, so that tensor runtimes
// can do the same in signed 64-bit integers.
#pragma once

#include <cstdint>

#include "scalar_math.h"

namespace forerun {

// SplitMix64's output for this position.
static inline uint64_t noise_key(uint64_t noise_seed, uint64_t position) {
  uint64_t x = noise_seed + (position + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

static inline uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

static inline uint32_t noise_hash(uint64_t key, int token) {
  return scramble(scramble(uint32_t(token) ^ uint32_t(key)) ^ uint32_t(key >> 32));
}

static inline float gumbel(uint32_t hash) {
  const float uniform = (float(hash >> 9) + 0.5f) * 0x1p-23f;
  return -float(log_of(-float(log_of(uniform))));
}

// A little more than gumbel(hash), in a few operations that vectorise: -log(-log u) is below
// -log(1 - u), and a float's bits, read as a number, are just below its base-2 logarithm.
static inline float gumbel_bound(uint32_t hash) {
  const float rest = float(int32_t(~hash >> 9)) + 0.5f;  // (1 - u) * 2^23
  return float((150 << 23) - __builtin_bit_cast(int32_t, rest)) * (0.6932f * 0x1p-23f) + 0.001f;
}

}  // namespace forerun
