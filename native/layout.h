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

enum class Format { q4, q5, q8, q4k, q5k, q6k, f16, bf16, f32 };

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

template <class Codes>
static constexpr int integer_at(const Codes& codes, int row, int column) {
  const int group = column / 4, i = column % 4;
  if constexpr (requires { codes.values; }) {
    return codes.values[group][row][i];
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
// panel's 16 rows, and has one of three shapes.

// weight = scale * integer
template <class Codes>
struct PlainUnit {
  static constexpr int kBlocks = 1;
  Half scales[kPanel];
  struct {
    Codes codes;
  } blocks[kBlocks];
};

// Q4_K and Q5_K: weight = scale * step * code - floor scale * floor
// ggml calls these d, scales, dmin and mins.
template <class Codes>
struct Q4KSuperBlock {
  static constexpr int kBlocks = 8;
  Half scales[kPanel], floor_scales[kPanel];
  struct {
    int8_t steps[kPanel], floors[kPanel];
    Codes codes;
  } blocks[kBlocks];
};

// Q6_K: weight = scale * step * integer, with a step for each half of a block
struct Q6KSuperBlock {
  static constexpr int kBlocks = 8;
  Half scales[kPanel];
  struct {
    int8_t half_steps[2][kPanel];
    Codes6 codes;
  } blocks[kBlocks];
};

// Calls visit with a null pointer to the unit of a quantised format.
template <class Visit>
static constexpr auto with_unit(Format format, Visit visit) {
  switch (format) {
    case Format::q4:
      return visit(static_cast<PlainUnit<Codes4>*>(nullptr));
    case Format::q5:
      return visit(static_cast<PlainUnit<Codes5>*>(nullptr));
    case Format::q4k:
      return visit(static_cast<Q4KSuperBlock<Codes4>*>(nullptr));
    case Format::q5k:
      return visit(static_cast<Q4KSuperBlock<Codes5>*>(nullptr));
    case Format::q6k:
      return visit(static_cast<Q6KSuperBlock*>(nullptr));
    default:
      return visit(static_cast<PlainUnit<Codes8>*>(nullptr));
  }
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

// One KV head's share of a page:
//   keys   [kPage / 16][head_dim][16 positions]
//   values [padded head_dim / 16][kPage][16 dimensions]
// Both are float panels, so attention is the float matrix kernel twice over.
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
