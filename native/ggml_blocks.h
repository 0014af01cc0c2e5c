// Reads GGUF's block types. One GGUF block or super-block is one row of a unit (see layout.h).
#pragma once

#include <cstring>

#include "ggml_grids.h"
#include "source.h"
#include "unit_row.h"

namespace forerun {

constexpr uint64_t kEachByte = 0x0101010101010101;

// Bit i of `bits` as byte i, of 0 or 1.
inline uint64_t spread_bits(uint8_t bits) {
  return ((bits * kEachByte & 0x8040201008040201) + 0x7f * kEachByte) >> 7 & kEachByte;
}

inline void set_eight(UnitRow& row, int eighth, uint64_t bytes) {
  std::memcpy(row.integers + 8 * eighth, &bytes, 8);
}

// `Bytes` of nibbles. The low ones are the first half of the columns.
template <int Bytes>
inline void read_nibbles(const uint8_t* __restrict in, int8_t* __restrict out, int centre = 0) {
  for (int i = 0; i < Bytes; ++i) {
    out[i] = int8_t((in[i] & 15) - centre);
    out[Bytes + i] = int8_t((in[i] >> 4) - centre);
  }
}

// `blocks` blocks of two-bit codes, with four blocks in each 32 bytes, from block `first` on.
inline void read_pairs(const uint8_t* in, int first, int blocks, UnitRow& row) {
  for (int i = 0; i < 4 * blocks; ++i) {
    const int b = first + i / 4;
    const uint64_t bytes = read_word<uint64_t>(in + b / 4 * 32 + i % 4 * 8);
    set_eight(row, i, bytes >> (b % 4 * 2) & 3 * kEachByte);
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1, after their scale and minimum: 32 fifth bits (Q5 only), then nibbles.
inline void read_plain(const uint8_t* in, bool five_bits, UnitRow& row) {
  read_nibbles<16>(in + (five_bits ? 4 : 0), row.integers, five_bits ? 0 : 8);
  for (int i = 0; five_bits && i < 4; ++i) {
    // Where the fifth bit is clear, subtracting 16 sets the high nibble.
    set_eight(row, i, read_word<uint64_t>(row.integers + 8 * i) | spread_bits(~in[i]) * 0xf0);
  }
}

// Q2_K: 16 bytes of a step and a floor each, 64 of two-bit codes, and the two scales.
inline void read_q2k(const uint8_t* in, UnitRow& row) {
  for (int i = 0; i < 16; ++i) row.steps[i] = in[i] & 15, row.floors[i] = in[i] >> 4;
  read_pairs(in + 16, 0, 8, row);
  row.scale = read_word<Half>(in + 80);
  row.floor_scale = read_word<Half>(in + 82);
}

// Q3_K: 32 bytes of third bits, where bit b is for block b; 64 of two-bit codes; sixteen 6-bit
// steps, as 8 bytes of nibbles and 4 of high pairs; and the scale.
inline void read_q3k(const uint8_t* in, UnitRow& row) {
  read_pairs(in + 32, 0, 8, row);
  for (int i = 0; i < 32; ++i) {
    const uint64_t third = read_word<uint64_t>(in + i % 4 * 8) >> (i / 4) & kEachByte;
    set_eight(row, i, read_word<uint64_t>(row.integers + 8 * i) | third << 2);
  }
  read_nibbles<8>(in + 96, row.steps, 32);
  for (int i = 0; i < 16; ++i) row.steps[i] += (in[104 + i % 4] >> (i / 4 * 2) & 3) << 4;
  row.scale = read_word<Half>(in + 108);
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

// The IQ1 types are grid points of -1, 0 and 1, plus or minus an eighth.

// IQ1_S: a scale; 32 low bytes of grid indexes; and for each block, 16 bits: three more for each
// index, three for the step, and the eighth's sign. A minus is a plus with all else negated.
inline void read_iq1_s(const uint8_t* in, UnitRow& row) {
  for (int b = 0; b < 8; ++b) {
    const unsigned bits = read_word<uint16_t>(in + 34 + 2 * b), minus = bits >> 15;
    row.steps[b] = int8_t(int(2 * (bits >> 12 & 7) + 1) * (minus ? -1 : 1));
    for (int i = 0; i < 4; ++i) {
      const uint64_t point = kIq1Grid[in[2 + 4 * b + i] | (bits >> 3 * i & 7) << 8];
      set_eight(row, 4 * b + i, minus ? 2 * kEachByte - point : point);
    }
  }
}

// IQ1_M: 32 low bytes of grid indexes; a nibble for each, of three more bits and the eighth's sign;
// and four 16-bit words, each of four 3-bit steps and a nibble of the scale.
inline void read_iq1_m(const uint8_t* in, UnitRow& row) {
  for (int i = 0; i < 32; ++i) {
    const unsigned nibble = in[32 + i / 2] >> (i % 2 * 4) & 15;
    set_eight(row, i, kIq1Grid[in[i] | (nibble & 7) << 8] | (nibble >> 3) * 4 * kEachByte);
  }
  row.scale = 0;
  for (int w = 0; w < 4; ++w) {
    const unsigned word = read_word<uint16_t>(in + 48 + 2 * w);
    for (int i = 0; i < 4; ++i) row.steps[4 * w + i] = int8_t(2 * (word >> 3 * i & 7) + 1);
    row.scale |= word >> 12 << 4 * w;
  }
}

// The IQ2 and IQ3 types start with a scale, and are grid points of magnitudes, with signs apart.

// Of eight signs, some types store seven. The count of minuses is even.
inline uint64_t even_signs(unsigned seven) {
  const uint8_t bits = seven & 127;
  return spread_bits(uint8_t(bits | __builtin_parity(bits) << 7));
}

// A nibble n stands for the step 2n + 1.
inline void read_odd_steps(const uint8_t* in, int count, UnitRow& row) {
  for (int i = 0; i < count; ++i) row.steps[i] = int8_t(2 * (in[i / 2] >> (i % 2 * 4) & 15) + 1);
}

// IQ2_XXS: for each block, four grid indexes, and 32 bits: four times seven signs, and the step.
inline void read_iq2_xxs(const uint8_t* in, UnitRow& row) {
  for (int b = 0; b < 8; ++b) {
    const uint32_t bits = read_word<uint32_t>(in + 6 + 8 * b);
    row.steps[b] = int8_t(2 * (bits >> 28) + 1);
    for (int i = 0; i < 4; ++i) {
      set_eight(row, 4 * b + i, kIq2XxsGrid[in[2 + 8 * b + i]] | even_signs(bits >> 7 * i) << 2);
    }
  }
}

// IQ2_XS: 32 words of a 9-bit grid index and seven signs, and then 16 steps.
inline void read_iq2_xs(const uint8_t* in, UnitRow& row) {
  for (int i = 0; i < 32; ++i) {
    const unsigned word = read_word<uint16_t>(in + 2 + 2 * i);
    set_eight(row, i, kIq2XsGrid[word & 511] | even_signs(word >> 9) << 2);
  }
  read_odd_steps(in + 66, 16, row);
}

// IQ2_S: 32 low bytes of grid indexes, 32 bytes of signs, two more bits for each index, 16 steps.
inline void read_iq2_s(const uint8_t* in, UnitRow& row) {
  for (int i = 0; i < 32; ++i) {
    const int high = in[66 + i / 4] >> (i % 4 * 2) & 3;
    set_eight(row, i, kIq2SGrid[in[2 + i] | high << 8] | spread_bits(in[34 + i]) << 2);
  }
  read_odd_steps(in + 74, 16, row);
}

// IQ3_XXS: 64 grid indexes, for four columns each; then 32 bits for each block, as in IQ2_XXS.
inline void read_iq3_xxs(const uint8_t* in, UnitRow& row) {
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = read_word<uint32_t>(in + 66 + i / 4 * 4);
    const uint64_t first = kIq3XxsGrid[in[2 + 2 * i]], second = kIq3XxsGrid[in[3 + 2 * i]];
    set_eight(row, i, first | second << 32 | even_signs(bits >> (i % 4 * 7)) << 3);
    row.steps[i / 4] = int8_t(2 * (bits >> 28) + 1);
  }
}

// IQ3_S: 64 low bytes of grid indexes, a ninth bit for each, 32 bytes of signs, and 8 steps.
inline void read_iq3_s(const uint8_t* in, UnitRow& row) {
  const auto point = [in](int i) -> uint64_t {
    return kIq3SGrid[in[2 + i] | (in[66 + i / 8] >> i % 8 & 1) << 8];
  };
  for (int i = 0; i < 32; ++i) {
    set_eight(row, i, point(2 * i) | point(2 * i + 1) << 32 | spread_bits(in[74 + i]) << 3);
  }
  read_odd_steps(in + 106, 8, row);
}

// IQ4_XS: a scale; eight 6-bit steps, as 2 bytes of high pairs and 4 of nibbles; then nibbles.
inline void read_iq4_xs(const uint8_t* in, UnitRow& row) {
  for (int b = 0; b < 8; ++b) {
    const int high = in[2 + b / 4] >> (b % 4 * 2) & 3, low = in[4 + b / 2] >> (b % 2 * 4) & 15;
    row.steps[b] = int8_t(high * 16 + low - 32);
    read_nibbles<16>(in + 8 + 16 * b, row.integers + b * kBlock);
  }
}

// TQ1_0: runs of 32, 16 and 4 bytes, and the scale. A byte is a fraction with five digits in base 3
// (four in the last run), and a run gives all its first digits, then all its second, and so on.
inline void read_tq1(const uint8_t* in, int first_column, UnitRow& row) {
  constexpr uint8_t kPowers[] = {1, 3, 9, 27, 81};
  for (int i = 0; i < 2 * kBlock; i += 4) {
    const int column = first_column + i, start = column < 160 ? 0 : column < 240 ? 160 : 240;
    const int shift = column < 160 ? 5 : column < 240 ? 4 : 2, at = column - start;
    const uint8_t *bytes = in + start / 5 + (at & ((1 << shift) - 1)), power = kPowers[at >> shift];
    for (int j = 0; j < 4; ++j) row.integers[i + j] = int8_t(uint8_t(bytes[j] * power) * 3 >> 8);
  }
  row.scale = read_word<Half>(in + 52);
}

// NVFP4: four steps, then 8 bytes of nibbles for each. ggml reads the step that is NaN as zero.
inline void read_nvfp4(const uint8_t* in, float factor, UnitRow& row) {
  row.factor = factor;
  for (int i = 0; i < 4; ++i) {
    row.steps[i] = in[i] == 0x7f ? 0 : in[i] & 0x7f;
    read_nibbles<8>(in + 4 + 8 * i, row.integers + 16 * i);
  }
}

// Reads the unit that starts at `column` of the block. That is 0 unless a block is several units.
inline void read_unit(const uint8_t* in, Source source, int column, UnitRow& row) {
  row.scale = read_word<Half>(in);
  switch (source) {
    case Source::q1_0:  // a scale, and a bit for each column: -1 or 1
      for (int i = 0; i < 8; ++i) set_eight(row, i, spread_bits(in[2 + column / 8 + i]) * 2);
      return;
    case Source::q2_0:  // a scale, and four neighbours in each byte
      for (int i = 0; i < 2 * kBlock; ++i) row.integers[i] = in[2 + i / 4] >> (i % 4 * 2) & 3;
      return;
    case Source::q4_0:
    case Source::q5_0:
      return read_plain(in + 2, source == Source::q5_0, row);
    case Source::q4_1:
    case Source::q5_1:
      row.floor_scale = read_word<Half>(in + 2);
      return read_plain(in + 4, source == Source::q5_1, row);
    case Source::q4_k:
      return read_q4k(in, false, row);
    case Source::q5_k:
      return read_q4k(in, true, row);
    case Source::q2_k:
      return read_q2k(in, row);
    case Source::q3_k:
      return read_q3k(in, row);
    case Source::q6_k:
      return read_q6k(in, row);
    case Source::iq1_s:
      return read_iq1_s(in, row);
    case Source::iq1_m:
      return read_iq1_m(in, row);
    case Source::iq2_xxs:
      return read_iq2_xxs(in, row);
    case Source::iq2_xs:
      return read_iq2_xs(in, row);
    case Source::iq2_s:
      return read_iq2_s(in, row);
    case Source::iq3_xxs:
      return read_iq3_xxs(in, row);
    case Source::iq3_s:
      return read_iq3_s(in, row);
    case Source::iq4_xs:
      return read_iq4_xs(in, row);
    case Source::iq4_nl:
      return read_nibbles<16>(in + 2, row.integers);
    case Source::tq1_0:
      return read_tq1(in, column, row);
    case Source::tq2_0:
      row.scale = read_word<Half>(in + 64);
      return read_pairs(in, column / kBlock, 2, row);
    case Source::mxfp4:
      row.exponent = in[0];
      return read_nibbles<16>(in + 1, row.integers);
    case Source::nvfp4:
      return read_nvfp4(in, 1, row);
    case Source::nvfp4_scaled:
      return read_nvfp4(in + 4, read_word<float>(in), row);
    default:
      std::memcpy(row.integers, in + 2, kBlock);
  }
}

}  // namespace forerun
