// One row of a unit on its own: how it goes into a panel, comes out again, and becomes floats.
#pragma once

#include <array>
#include <cmath>
#include <cstring>

#include "half.h"

namespace forerun {

// One row of one unit, with the meanings given in layout.h. A unit uses only what it has.
struct UnitRow {
  Half scale, floor_scale;  // the second is also the minimum of Q4_1 and Q5_1
  float factor;
  uint8_t exponent;
  int8_t steps[16], floors[16];  // by block, or by half block
  int8_t integers[8 * kBlock];   // or indexes, where the unit's codes have a table
};

template <class Word>
inline Word read_word(const void* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

template <class Unit>
using CodesOf = decltype(Unit{}.blocks[0].codes);

// The inverse of integer_at, four columns at a time.
template <class Codes>
void place_integers(const int8_t* integers, int lane, Codes& codes) {
  const auto group = [integers](int g) { return read_word<uint32_t>(integers + 4 * g); };
  const auto set = [](void* to, uint32_t four) { std::memcpy(to, &four, 4); };
  if constexpr (requires { codes.values; }) {
    for (int g = 0; g < 8; ++g) set(codes.values[g][lane], group(g));
  } else if constexpr (requires { codes.planes; }) {
    constexpr int kBits = Codes::kBits, kEach = 8 / kBits;
    uint32_t planes[kBits] = {};
    for (int g = 0; g < kBits * kEach; ++g) planes[g / kEach] |= group(g) << (g % kEach * kBits);
    if constexpr (kBits == 3) {
      for (int g = 6; g < 8; ++g) {
        planes[g - 6] |= (group(g) & 0x03030303) << 6;
        planes[2] |= (group(g) & 0x04040404) << (g - 2);
      }
    }
    for (int i = 0; i < kBits; ++i) set(codes.planes[i][lane], planes[i]);
  } else {
    uint32_t low[4] = {}, high[2] = {};
    for (int g = 0; g < 8; ++g) {
      // In two's complement, adding half the range is flipping the top bit of the range.
      const uint32_t four =
          (group(g) ^ Codes::kCentre * 0x01010101) & (2 * Codes::kCentre - 1) * 0x01010101;
      const uint32_t top = four >> 4 & 0x03030303;
      low[g / 2] |= (four & 0x0f0f0f0f) << (g % 2 * 4);
      if constexpr (Codes::kCentre == 16) high[0] |= top << g;
      if constexpr (Codes::kCentre == 32) high[g / 4] |= top << (g % 4 * 2);
    }
    for (int i = 0; i < 4; ++i) set(codes.low[i][lane], low[i]);
    if constexpr (Codes::kCentre == 16) set(codes.high[lane], high[0]);
    if constexpr (Codes::kCentre == 32) {
      for (int i = 0; i < 2; ++i) set(codes.high[i][lane], high[i]);
    }
  }
}

template <class Codes>
void take_integers(const Codes& codes, int lane, int8_t* integers) {
  if constexpr (requires { codes.planes; }) {
    const auto plane = [&](int which) { return read_word<uint32_t>(codes.planes[which][lane]); };
    for (int g = 0; g < 8; ++g) {
      const uint32_t four = indexes_at<Codes::kBits>(plane, g);
      std::memcpy(integers + 4 * g, &four, 4);
    }
  } else {
    for (int i = 0; i < kBlock; ++i) integers[i] = int8_t(integer_at(codes, lane, i));
  }
}

// Calls pair(the row's, the unit's) for each of the numbers that scale a lane's integers.
template <class Row, class Unit, class Pair>
void for_each_scale(Row& row, Unit& unit, int lane, Pair pair) {
  if constexpr (requires { unit.scales; }) pair(row.scale, unit.scales[lane]);
  if constexpr (requires { unit.floor_scales; }) pair(row.floor_scale, unit.floor_scales[lane]);
  if constexpr (requires { unit.minimums; }) pair(row.floor_scale, unit.minimums[lane]);
  if constexpr (requires { unit.factors; }) pair(row.factor, unit.factors[lane]);
  if constexpr (requires { unit.exponents; }) pair(row.exponent, unit.exponents[lane]);
  if constexpr (requires { Unit::kSteps; }) {
    for (int i = 0; i < Unit::kBlocks * Unit::kSteps; ++i) {
      auto& block = unit.blocks[i / Unit::kSteps];
      pair(row.steps[i], block.steps[i % Unit::kSteps][lane]);
      if constexpr (requires { block.floors; }) {
        pair(row.floors[i], block.floors[i % Unit::kSteps][lane]);
      }
    }
  }
}

template <class Unit>
void place(const UnitRow& row, int lane, Unit& unit) {
  for_each_scale(row, unit, lane, [](auto from, auto& to) { to = from; });
  for (int b = 0; b < Unit::kBlocks; ++b) {
    place_integers(row.integers + b * kBlock, lane, unit.blocks[b].codes);
  }
}

template <class Unit>
void take(const Unit& unit, int lane, UnitRow& row) {
  for_each_scale(row, unit, lane, [](auto& to, auto from) { to = from; });
  for (int b = 0; b < Unit::kBlocks; ++b) {
    take_integers(unit.blocks[b].codes, lane, row.integers + b * kBlock);
  }
}

inline bool is_finite(Half half) { return (half & 0x7c00) != 0x7c00; }

// Whether every weight that the row's scales allow is finite.
template <class Unit>
bool is_finite(const UnitRow& row) {
  if constexpr (requires { &Unit::exponents; }) {
    return row.exponent <= 252;  // 6 * 2^125 is the last that a float holds
  } else if constexpr (requires { &Unit::factors; }) {
    return std::isfinite(row.factor * 480 * 6);
  } else if constexpr (requires { &Unit::floor_scales; } || requires { &Unit::minimums; }) {
    return is_finite(row.scale) && is_finite(row.floor_scale);
  } else {
    return is_finite(row.scale);
  }
}

template <class Codes>
constexpr auto kFloatTable = [] {
  std::array<float, 16> table{};
  for (int i = 0; i < 16; ++i) table[i] = Codes::kTable[i];
  return table;
}();

// Writes the unit's columns, rounding where ggml does.
template <class Unit>
void to_weights(const UnitRow& row, float* __restrict out) {
  using Codes = CodesOf<Unit>;
  constexpr int kColumns = Unit::kBlocks * kBlock;
  constexpr bool kFloored = requires { &Unit::floor_scales; };
  constexpr bool kHasMinimum = requires { &Unit::minimums; };
  for (int i = 0; i < kColumns; ++i) {
    if constexpr (requires { Codes::kTable; }) {
      out[i] = kFloatTable<Codes>[uint8_t(row.integers[i])];
    } else if constexpr (kFloored || kHasMinimum) {
      out[i] = float(row.integers[i] + Codes::kCentre);
    } else {
      out[i] = row.integers[i];
    }
  }
  if constexpr (requires { Unit::kSteps; }) {
    constexpr int kRun = kBlock / Unit::kSteps;
    for (int s = 0; s < kColumns / kRun; ++s, out += kRun) {
      if constexpr (kFloored) {
        const float scale = half_to_float(row.scale) * row.steps[s];
        const float floor = half_to_float(row.floor_scale) * row.floors[s];
        for (int i = 0; i < kRun; ++i) out[i] = scale * out[i] - floor;
      } else if constexpr (requires { &Unit::factors; }) {
        // In a half's place, the bits of an E4M3 float are worth 1/256 as much.
        const float step = half_to_float(Half(row.steps[s] << 7)) * 128;
        for (int i = 0; i < kRun; ++i) out[i] = step * out[i] * row.factor;
      } else {
        const float scale = half_to_float(row.scale) / Unit::kDivisor * row.steps[s];
        for (int i = 0; i < kRun; ++i) out[i] *= scale;
      }
    }
  } else if constexpr (kHasMinimum) {
    const float scale = half_to_float(row.scale), minimum = half_to_float(row.floor_scale);
    for (int i = 0; i < kColumns; ++i) out[i] = scale * out[i] + minimum;
  } else if constexpr (requires { &Unit::exponents; }) {
    const uint32_t e = row.exponent;
    const float scale = std::bit_cast<float>(e < 2 ? 1u << (21 + e) : (e - 1) << 23);
    for (int i = 0; i < kColumns; ++i) out[i] *= scale;
  } else {
    const float scale = half_to_float(row.scale);
    for (int i = 0; i < kColumns; ++i) out[i] *= scale;
  }
}

}  // namespace forerun
