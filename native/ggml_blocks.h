// Reads GGUF's block types. One GGUF block or super-block is one row of a unit (see layout.h).
#pragma once

#include <cstring>

#include "layout.h"

namespace forerun {

// Row-major element types.
enum class Source { f32, f16, bf16, q4_0, q5_0, q8_0, q4_k, q5_k, q6_k };

struct SourceShape {
  int elements, bytes;
  Format exact;  // the format that holds it without loss
};

constexpr SourceShape shape_of(Source source) {
  constexpr SourceShape kShapes[] = {
      {1, 4, Format::f32},     {1, 2, Format::f16},     {1, 2, Format::bf16},
      {32, 18, Format::q4},    {32, 22, Format::q5},    {32, 34, Format::q8},
      {256, 144, Format::q4k}, {256, 176, Format::q5k}, {256, 210, Format::q6k}};
  return kShapes[int(source)];
}

// One row of one unit, with the meanings given in layout.h. A plain unit uses only its first block.
struct UnitRow {
  Half scale, floor_scale;
  int8_t steps[16];  // by block, or by half block
  int8_t floors[8];
  int8_t integers[8 * kBlock];
};

// Q4_0, Q5_0: a scale, 32 fifth bits (Q5_0 only), then 16 bytes of nibbles. The low nibbles are the
// first 16 columns.
inline void read_plain(const uint8_t* in, bool five_bits, UnitRow& row) {
  uint32_t fifth = 0;
  if (five_bits) std::memcpy(&fifth, in + 2, 4);
  const uint8_t* nibbles = in + (five_bits ? 6 : 2);
  for (int i = 0; i < 16; ++i) {
    row.integers[i] = int8_t((nibbles[i] & 15) - 8);
    row.integers[16 + i] = int8_t((nibbles[i] >> 4) - 8);
  }
  for (int i = 0; five_bits && i < kBlock; ++i) row.integers[i] += fifth >> i & 1 ? 8 : -8;
}

// Q4_K, Q5_K: two scales; eight 6-bit steps and floors in 12 bytes; 32 bytes of fifth bits (Q5_K
// only), where bit b is for block b; then nibbles, with two blocks in each 32 bytes.
inline void read_q4k(const uint8_t* in, bool five_bits, UnitRow& row) {
  std::memcpy(&row.floor_scale, in + 2, 2);
  const uint8_t *six = in + 4, *fifth = in + 16, *nibbles = in + (five_bits ? 48 : 16);
  for (int b = 0; b < 4; ++b) {
    row.steps[b] = six[b] & 63;
    row.floors[b] = six[4 + b] & 63;
    row.steps[4 + b] = int8_t((six[8 + b] & 15) | six[b] >> 6 << 4);
    row.floors[4 + b] = int8_t(six[8 + b] >> 4 | six[4 + b] >> 6 << 4);
  }
  for (int b = 0; b < 8; ++b) {
    for (int i = 0; i < kBlock; ++i) {
      const int low = nibbles[b / 2 * kBlock + i] >> (b % 2 * 4) & 15;
      row.integers[b * kBlock + i] =
          int8_t(five_bits ? low + (fifth[i] >> b & 1) * 16 - 16 : low - 8);
    }
  }
}

// Q6_K: 128 bytes of nibbles, 64 of high bit pairs, 16 steps, and the scale.
inline void read_q6k(const uint8_t* in, UnitRow& row) {
  std::memcpy(row.steps, in + 192, 16);
  std::memcpy(&row.scale, in + 208, 2);
  for (int b = 0; b < 8; ++b) {
    const uint8_t *nibbles = in + b / 4 * 64 + b % 2 * 32, *pairs = in + 128 + b / 4 * 32;
    for (int i = 0; i < kBlock; ++i) {
      const int low = nibbles[i] >> (b % 4 / 2 * 4) & 15, high = pairs[i] >> (b % 4 * 2) & 3;
      row.integers[b * kBlock + i] = int8_t(low + high * 16 - 32);
    }
  }
}

inline void read_unit(const uint8_t* in, Source source, UnitRow& row) {
  std::memcpy(&row.scale, in, 2);
  row.floor_scale = 0;
  switch (source) {
    case Source::q4_0:
      return read_plain(in, false, row);
    case Source::q5_0:
      return read_plain(in, true, row);
    case Source::q4_k:
      return read_q4k(in, false, row);
    case Source::q5_k:
      return read_q4k(in, true, row);
    case Source::q6_k:
      return read_q6k(in, row);
    default:
      std::memcpy(row.integers, in + 2, kBlock);
  }
}

}  // namespace forerun
