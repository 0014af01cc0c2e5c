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

enum class Format { q4, q8, f16, bf16, f32 };

static constexpr bool is_quantized(Format format) {
  return format == Format::q4 || format == Format::q8;
}

// weight = scale * (nibble - 8). Byte [g][row][i] holds column 8g+i low and column 8g+4+i high.
struct Q4Block {
  Half scales[kPanel];
  uint8_t nibbles[4][kPanel][4];
};

// weight = scale * value. Byte [g][row][i] holds column 4g+i.
struct Q8Block {
  Half scales[kPanel];
  int8_t values[8][kPanel][4];
};

static constexpr int weight_at(const Q4Block& block, int row, int column) {
  return (block.nibbles[column / 8][row][column % 4] >> (column & 4) & 15) - 8;
}
static constexpr int weight_at(const Q8Block& block, int row, int column) {
  return block.values[column / 4][row][column % 4];
}

// A quantised panel is a run of blocks; a float panel is [column][row].
static constexpr size_t panel_bytes(Format format, int columns) {
  const size_t blocks = ceil_div(columns, kBlock);
  if (format == Format::q4) return blocks * sizeof(Q4Block);
  if (format == Format::q8) return blocks * sizeof(Q8Block);
  return size_t(columns) * kPanel * (format == Format::f32 ? 4 : 2);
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
  int16_t offset[2];  // they add up to -8 * sum(values), which makes unsigned nibbles signed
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
