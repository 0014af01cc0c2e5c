// How the 8-bit KV cache lies in memory, and the ranges of its integers.
//
// Dots are taken 32 bytes at a time. AVX2 adds each half of those, 16 products, in a 16-bit lane.
// The scales are chosen so that this never overflows, so every instruction set gives exact sums.
#pragma once

#include "layout.h"

namespace forerun {

// Keys and queries: the halves of a block are dimensions 0 and 1 of each four, and 2 and 3. Before
// rounding, a half is at most this long. Rounding adds at most 2, and 181 * 181 < 2^15.
constexpr float kLongestHalf = 178.99f;
// Keys are unsigned. Two neighbours in a query add up to at most 128, and 255 * 128 < 2^15.
constexpr int kKeyBias = 128;
// Softmax weights: the halves are a page's first and last 16 slots. Before rounding, a half adds up
// to at most this. Rounding adds at most 8, and 258 * 127 < 2^15.
constexpr float kHeaviestHalf = 250;

// 32 dimensions of 16 rotated keys: key = scale * (code - kKeyBias)
struct KeyPanel {
  uint8_t codes[8][kPanel][4];  // [dimension / 4][slot][dimension % 4]
};

// 16 dimensions of a page's values: value = scale * code
struct ValuePanel {
  int8_t codes[8][kPanel][4];  // [slot % 8][dimension][slot / 8]
};

// 32 dimensions of a rotated query: query = scale * value
struct QueryBlock {
  int8_t values[kBlock];
  float scale;
  uint32_t offset;  // cancels kKeyBias, in the layout of the instruction set's accumulators
};

// One query's softmax weights for a page, times the values' scales: weight = scale * code
struct PageWeights {
  uint8_t codes[kPage];  // [slot % 8][slot / 8]
  float scale;
};

// Where things are in one KV head's share of a page, in bytes:
//   float      key scales[kPage], value scales[kPage]
//   KeyPanel   [kPage / 16][padded head_dim / 32]
//   ValuePanel [padded head_dim / 16]
constexpr size_t kValueScalesAt = kPage * sizeof(float);
static constexpr size_t keys_at(int head_dim, int slot) {
  return 2 * kValueScalesAt + slot / kPanel * ceil_div(head_dim, kBlock) * sizeof(KeyPanel);
}
static constexpr size_t values_at(int head_dim) { return keys_at(head_dim, kPage); }
static constexpr size_t q8_head_bytes(int head_dim) {
  return values_at(head_dim) + ceil_div(head_dim, kPanel) * sizeof(ValuePanel);
}
// From the start of a head's ValuePanels.
static constexpr size_t value_code_at(int slot, int dimension) {
  return dimension / kPanel * sizeof(ValuePanel) + (slot % 8 * kPanel + dimension % kPanel) * 4 +
         slot / 8;
}
// From the start of the slot's KeyPanels: the four dimensions from this one.
static constexpr size_t key_codes_at(int slot, int dimension) {
  return size_t(dimension) * kPanel + slot % kPanel * 4;
}

}  // namespace forerun
