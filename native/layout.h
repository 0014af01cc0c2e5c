// How weights, activations and the KV cache lie in memory. The same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace forerun {

using Half = uint16_t;  // the bits of an IEEE binary16

constexpr int kPanel = 16;     // matrix rows stored side by side: one lane each
constexpr int kBlock = 32;     // columns that share a quantisation scale
constexpr int kPage = 32;      // positions in a page of the KV cache
constexpr int kSegment = 256;  // positions in one softmax block, counted from position 0

// Static, so that no copy built for a wider instruction set is shared at link time.
static constexpr int ceil_div(int n, int unit) { return (n + unit - 1) / unit; }
static constexpr int round_up(int n, int unit) { return ceil_div(n, unit) * unit; }
static constexpr int lesser(int a, int b) { return a < b ? a : b; }
static constexpr int greater(int a, int b) { return a > b ? a : b; }

// clang-format off
enum class Format {
  q2, q4, q5, q8, q4_1, q5_1, q2k, q3k, q4k, q5k, q6k,
  iq1_s, iq1_m, iq2_xxs, iq2, iq3_xxs, iq3_s, iq4_nl, iq4_xs, mxfp4, nvfp4,
  f16, bf16, f32
};
// clang-format on

static constexpr bool is_quantized(Format format) { return format < Format::f16; }

// The integers of one block: 16 rows by 32 columns, in eight groups of four columns. A run of
// 64 bytes is [row][column in group]. Below 8 bits, integer = unsigned code - kCentre.
struct Codes4 {
  static constexpr int kCentre = 8;
  uint8_t low[4][kPanel][4];  // groups 2i and 2i + 1, in the low and the high nibble
};
struct Codes5 {
  static constexpr int kCentre = 16;
  uint8_t low[4][kPanel][4];
  uint8_t high[kPanel][4];  // bit g is for group g
};
struct Codes6 {
  static constexpr int kCentre = 32;
  uint8_t low[4][kPanel][4];
  uint8_t high[2][kPanel][4];  // two bits for each of four groups
};
struct Codes8 {
  int8_t values[8][kPanel][4];
};

// Codes that are indexes into a table of integers. There is a plane of bytes for each bit.
template <int Bits, int... Integers>
struct TableCodes {
  static constexpr int kBits = Bits;
  static constexpr int8_t kTable[16] = {Integers...};
  uint8_t planes[Bits][kPanel][4];
};
using Q2Codes = TableCodes<2, -1, 0, 1, 2>;
using Q2KCodes = TableCodes<2, 0, 1, 2, 3>;
using Q3KCodes = TableCodes<3, -4, -3, -2, -1, 0, 1, 2, 3>;
using Iq1SCodes = TableCodes<2, -7, 1, 9>;
using Iq1MCodes = TableCodes<3, -7, 1, 9, 0, -9, -1, 7>;
using Iq2Codes = TableCodes<3, 8, 25, 43, 0, -8, -25, -43>;
using Iq3XxsCodes =
    TableCodes<4, 2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31>;
using Iq3SCodes = TableCodes<4, 1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15>;
using Iq4Codes =
    TableCodes<4, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;
// Twice the values of a 4-bit float, E2M1.
using Fp4Codes = TableCodes<4, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

// A group's indexes, one in each byte of what plane(i) gives. Each byte holds as many whole indexes
// as fit, from its low end. With three bits, groups 6 and 7 are made of the bits left over.
template <int Bits, class Plane>
__attribute__((always_inline)) static constexpr auto indexes_at(Plane plane, int group) {
  constexpr int kEach = 8 / Bits;
  if constexpr (Bits == 3) {
    if (group >= 6) {
      return (plane(group - 6) >> 6 & 0x03030303) | (plane(2) >> (group - 2) & 0x04040404);
    }
  }
  return plane(group / kEach) >> (group % kEach * Bits) & ((1 << Bits) - 1) * 0x01010101;
}

template <class Codes>
static constexpr int integer_at(const Codes& codes, int row, int column) {
  const int group = column / 4, i = column % 4;
  if constexpr (requires { codes.values; }) {
    return codes.values[group][row][i];
  } else if constexpr (requires { codes.planes; }) {
    const auto plane = [&](int which) { return uint32_t(codes.planes[which][row][i]); };
    return Codes::kTable[indexes_at<Codes::kBits>(plane, group)];
  } else {
    int code = codes.low[group / 2][row][i] >> (group % 2 * 4) & 15;
    if constexpr (Codes::kCentre == 16) code |= (codes.high[row][i] >> group & 1) << 4;
    if constexpr (Codes::kCentre == 32) {
      code |= (codes.high[group / 4][row][i] >> (group % 4 * 2) & 3) << 4;
    }
    return code - Codes::kCentre;
  }
}

// A quantised panel is a run of units. A unit is one GGUF block or super-block for each of the
// panel's 16 rows, and has one of these shapes.

// weight = scale * integer
template <class Codes, int Blocks = 1>
struct PlainUnit {
  static constexpr int kBlocks = Blocks;
  Half scales[kPanel];
  struct {
    Codes codes;
  } blocks[kBlocks];
};

// Q4_1 and Q5_1: weight = scale * code + minimum
template <class Codes>
struct MinimumUnit {
  static constexpr int kBlocks = 1;
  Half scales[kPanel], minimums[kPanel];
  struct {
    Codes codes;
  } blocks[kBlocks];
};

// weight = scale / Divisor * step * integer, with a step for each block or for each half of one
template <class Codes, int Steps, int Divisor = 1>
struct SteppedSuperBlock {
  static constexpr int kBlocks = 8, kSteps = Steps, kDivisor = Divisor;
  Half scales[kPanel];
  struct {
    int8_t steps[Steps][kPanel];
    Codes codes;
  } blocks[kBlocks];
};

// Q2_K, Q4_K and Q5_K: weight = scale * step * code - floor scale * floor
// ggml calls these d, scales, dmin and mins.
template <class Codes, int Steps>
struct FlooredSuperBlock {
  static constexpr int kBlocks = 8, kSteps = Steps;
  Half scales[kPanel], floor_scales[kPanel];
  struct {
    int8_t steps[Steps][kPanel], floors[Steps][kPanel];
    Codes codes;
  } blocks[kBlocks];
};

// weight = 2^(exponent - 127) * integer / 2
struct Mxfp4Unit {
  static constexpr int kBlocks = 1;
  uint8_t exponents[kPanel];
  struct {
    Fp4Codes codes;
  } blocks[kBlocks];
};

// weight = factor * step * integer / 2, with an unsigned E4M3 float as each half block's step
struct Nvfp4Unit {
  static constexpr int kBlocks = 2, kSteps = 2;
  float factors[kPanel];
  struct {
    uint8_t steps[kSteps][kPanel];
    Fp4Codes codes;
  } blocks[kBlocks];
};

// Calls visit with a null pointer to the unit of a quantised format.
template <class Visit>
static constexpr auto with_unit(Format format, Visit visit) {
  // clang-format off
  switch (format) {
    case Format::q2:      return visit(static_cast<PlainUnit<Q2Codes, 2>*>(nullptr));
    case Format::q4:      return visit(static_cast<PlainUnit<Codes4>*>(nullptr));
    case Format::q5:      return visit(static_cast<PlainUnit<Codes5>*>(nullptr));
    case Format::q4_1:    return visit(static_cast<MinimumUnit<Codes4>*>(nullptr));
    case Format::q5_1:    return visit(static_cast<MinimumUnit<Codes5>*>(nullptr));
    case Format::q2k:     return visit(static_cast<FlooredSuperBlock<Q2KCodes, 2>*>(nullptr));
    case Format::q3k:     return visit(static_cast<SteppedSuperBlock<Q3KCodes, 2>*>(nullptr));
    case Format::q4k:     return visit(static_cast<FlooredSuperBlock<Codes4, 1>*>(nullptr));
    case Format::q5k:     return visit(static_cast<FlooredSuperBlock<Codes5, 1>*>(nullptr));
    case Format::q6k:     return visit(static_cast<SteppedSuperBlock<Codes6, 2>*>(nullptr));
    case Format::iq1_s:   return visit(static_cast<SteppedSuperBlock<Iq1SCodes, 1, 8>*>(nullptr));
    case Format::iq1_m:   return visit(static_cast<SteppedSuperBlock<Iq1MCodes, 2, 8>*>(nullptr));
    case Format::iq2_xxs: return visit(static_cast<SteppedSuperBlock<Iq2Codes, 1, 8>*>(nullptr));
    case Format::iq2:     return visit(static_cast<SteppedSuperBlock<Iq2Codes, 2, 8>*>(nullptr));
    case Format::iq3_xxs: return visit(static_cast<SteppedSuperBlock<Iq3XxsCodes, 1, 2>*>(nullptr));
    case Format::iq3_s:   return visit(static_cast<SteppedSuperBlock<Iq3SCodes, 1>*>(nullptr));
    case Format::iq4_nl:  return visit(static_cast<PlainUnit<Iq4Codes>*>(nullptr));
    case Format::iq4_xs:  return visit(static_cast<SteppedSuperBlock<Iq4Codes, 1>*>(nullptr));
    case Format::mxfp4:   return visit(static_cast<Mxfp4Unit*>(nullptr));
    case Format::nvfp4:   return visit(static_cast<Nvfp4Unit*>(nullptr));
    default:              return visit(static_cast<PlainUnit<Codes8>*>(nullptr));
  }
  // clang-format on
}

// A float panel is [column][row].
static constexpr size_t panel_bytes(Format format, int columns) {
  if (!is_quantized(format)) return size_t(columns) * kPanel * (format == Format::f32 ? 4 : 2);
  return with_unit(format, [columns]<class Unit>(Unit*) {
    return ceil_div(columns, Unit::kBlocks * kBlock) * sizeof(Unit);
  });
}

// A view of packed weights. Rows and columns are padded with zeros to whole panels and blocks.
struct Matrix {
  const uint8_t* data;
  Format format;
  int rows;
  int columns;
};

// 32 activations of one token: activation = scale * value, with values in [-127, 127].
struct ActivationBlock {
  int8_t values[kBlock];
  float scale;
  float total;  // the sum of the activations
  // -8 * the sum of all 32 values, and -8 * the sum of the first 16. These correct a dot product
  // with unsigned codes to one with centred integers. Each instruction set stores them in the
  // layout of its own accumulators.
  uint32_t offset, first_offset;
};

// One KV head's share of a 16-bit page (q8_layout.h has the 8-bit one):
//   keys   [kPage / 16][head_dim][16 positions]
//   values [padded head_dim / 16][kPage][16 dimensions]
// Both are float panels, so attention is two matrix products.
static constexpr size_t key_index(int head_dim, int slot, int dimension) {
  return (size_t(slot / kPanel) * head_dim + dimension) * kPanel + slot % kPanel;
}
static constexpr size_t value_index(int head_dim, int slot, int dimension) {
  return size_t(kPage) * head_dim + (size_t(dimension / kPanel) * kPage + slot) * kPanel +
         dimension % kPanel;
}
static constexpr size_t head_halves(int head_dim) {
  return size_t(kPage) * (head_dim + round_up(head_dim, kPanel));
}

}  // namespace forerun
