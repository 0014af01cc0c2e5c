#include "pack.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "half.h"
#include "support.h"

namespace forerun {
namespace {

// 32 weights of one row: weight = scale * value.
struct RowBlock {
  Half scale;
  int8_t values[kBlock];
};

bool is_quantized(Source source) { return source == Source::q4_0 || source == Source::q8_0; }

size_t row_bytes(Source source, size_t columns) {
  if (source == Source::q4_0) return columns / kBlock * (2 + kBlock / 2);
  if (source == Source::q8_0) return columns / kBlock * (2 + kBlock);
  return columns * (source == Source::f32 ? 4 : 2);
}

bool is_finite(Half half) { return (half & 0x7c00) != 0x7c00; }

RowBlock read_block(const uint8_t* at, Source source) {
  RowBlock block;
  std::memcpy(&block.scale, at, 2);
  if (source == Source::q8_0) {
    std::memcpy(block.values, at + 2, kBlock);
  } else {
    for (int i = 0; i < kBlock / 2; ++i) {
      block.values[i] = int8_t((at[2 + i] & 15) - 8);
      block.values[i + kBlock / 2] = int8_t((at[2 + i] >> 4) - 8);
    }
  }
  return block;
}

// Reads `count` <= 32 weights and pads them with zeros. Returns whether all are finite.
bool read_floats(const uint8_t* at, Source source, int count, float (&out)[kBlock]) {
  uint16_t narrow[kBlock] = {};
  if (is_quantized(source)) {
    const RowBlock block = read_block(at, source);
    for (int i = 0; i < kBlock; ++i) out[i] = half_to_float(block.scale) * block.values[i];
  } else if (source == Source::f32) {
    std::fill_n(out, kBlock, 0.0f);
    std::memcpy(out, at, count * sizeof(float));
  } else if (std::memcpy(narrow, at, count * 2); source == Source::f16) {
    for (int i = 0; i < kBlock; ++i) out[i] = half_to_float(narrow[i]);
  } else {
    for (int i = 0; i < kBlock; ++i) out[i] = bf16_to_float(narrow[i]);
  }
  int bad = 0;
  for (float weight : out) bad |= (std::bit_cast<uint32_t>(weight) & 0x7f800000) == 0x7f800000;
  return !bad;
}

RowBlock round_block(const float (&weights)[kBlock], Format format) {
  int32_t largest = 0;  // the bits of finite magnitudes order like the numbers
  for (float weight : weights)
    largest = std::max(largest, std::bit_cast<int32_t>(std::abs(weight)));
  const float size = std::bit_cast<float>(largest);
  float scale = size / 127;
  if (format == Format::q4) {
    // Nibbles reach -8 but only +7, so the largest weight takes -8 whatever its sign.
    scale = *std::ranges::find_if(weights, [&](float w) { return std::abs(w) == size; }) / -8;
  }
  RowBlock block{float_to_half(scale), {}};
  scale = half_to_float(block.scale);
  const float inverse = scale != 0 ? 1 / scale : 0;
  const int lowest = format == Format::q4 ? -8 : -127, highest = format == Format::q4 ? 7 : 127;
  for (int i = 0; i < kBlock; ++i) {
    const int nearest = int(weights[i] * inverse + 0x1.8p23f - 0x1.8p23f);
    block.values[i] = int8_t(std::min(std::max(nearest, lowest), highest));
  }
  return block;
}

void place(const RowBlock& from, int row, Q4Block& to) {
  to.scales[row] = from.scale;
  for (int group = 0; group < 4; ++group) {
    const int8_t* values = from.values + 8 * group;
    for (int i = 0; i < 4; ++i) {
      to.nibbles[group][row][i] = uint8_t((values[i] + 8) | (values[4 + i] + 8) << 4);
    }
  }
}

void place(const RowBlock& from, int row, Q8Block& to) {
  to.scales[row] = from.scale;
  for (int group = 0; group < 8; ++group) {
    std::memcpy(to.values[group][row], from.values + 4 * group, 4);
  }
}

bool pack_quantized_row(const uint8_t* in, Source source, int columns, Format format, int row,
                        uint8_t* panel) {
  const bool fits = source == Source::q4_0 || (source == Source::q8_0 && format == Format::q8);
  for (int column = 0; column < columns; column += kBlock, in += row_bytes(source, kBlock)) {
    float weights[kBlock];
    if (!fits && !read_floats(in, source, lesser(kBlock, columns - column), weights)) return false;
    const RowBlock block = fits ? read_block(in, source) : round_block(weights, format);
    if (!is_finite(block.scale)) return false;
    if (format == Format::q4) {
      place(block, row, reinterpret_cast<Q4Block*>(panel)[column / kBlock]);
    } else {
      place(block, row, reinterpret_cast<Q8Block*>(panel)[column / kBlock]);
    }
  }
  return true;
}

bool pack_float_row(const uint8_t* in, Source source, int columns, Format format, int row,
                    uint8_t* panel) {
  for (int column = 0; column < columns; column += kBlock, in += row_bytes(source, kBlock)) {
    float weights[kBlock];
    const int count = lesser(kBlock, columns - column);
    if (!read_floats(in, source, count, weights)) return false;
    for (int i = 0; i < count; ++i) {
      const size_t index = size_t(column + i) * kPanel + row;
      if (format == Format::f32) {
        std::memcpy(panel + 4 * index, weights + i, 4);
      } else {
        std::memcpy(panel + 2 * index, in + 2 * i, 2);
      }
    }
  }
  return true;
}

template <class Block>
void unpack_blocks(const uint8_t* panel, int row, int columns, float* out) {
  for (int column = 0; column < columns; ++column) {
    const Block& block = reinterpret_cast<const Block*>(panel)[column / kBlock];
    out[column] = half_to_float(block.scales[row]) * float(weight_at(block, row, column % kBlock));
  }
}

}  // namespace

size_t packed_bytes(Format format, int rows, int columns) {
  require(rows > 0 && columns > 0 && rows < 1 << 28 && columns < 1 << 28, "bad matrix shape");
  return ceil_div(rows, kPanel) * panel_bytes(format, columns);
}

bool pack(Pool& pool, std::span<const uint8_t> rows_in, Source source, int rows, int columns,
          Format format, std::span<uint8_t> out) {
  require(out.size() == packed_bytes(format, rows, columns), "wrong size for the packed matrix");
  require(uintptr_t(out.data()) % 4 == 0, "the packed matrix is not aligned");
  require(!is_quantized(source) || columns % kBlock == 0, "rows must be whole blocks");
  require(rows_in.size() == rows * row_bytes(source, columns), "wrong size for the source rows");
  require(format != Format::f16 || source == Source::f16, "only f16 packs to f16");
  require(format != Format::bf16 || source == Source::bf16, "only bf16 packs to bf16");

  const auto pack_row = is_quantized(format) ? pack_quantized_row : pack_float_row;
  const size_t bytes = panel_bytes(format, columns);
  std::atomic<bool> finite = true;
  pool.run(ceil_div(rows, kPanel), [&](int panel, int) {
    uint8_t* to = out.data() + panel * bytes;
    std::memset(to, 0, bytes);
    for (int row = panel * kPanel; row < lesser(rows, (panel + 1) * kPanel); ++row) {
      const uint8_t* in = rows_in.data() + row * row_bytes(source, columns);
      if (!pack_row(in, source, columns, format, row % kPanel, to)) finite = false;
    }
  });
  return finite;
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  const int columns = matrix.columns, lane = row % kPanel;
  const uint8_t* panel = matrix.data + row / kPanel * panel_bytes(matrix.format, columns);
  if (matrix.format == Format::q4) return unpack_blocks<Q4Block>(panel, lane, columns, out);
  if (matrix.format == Format::q8) return unpack_blocks<Q8Block>(panel, lane, columns, out);
  for (int column = 0; column < columns; ++column) {
    const size_t index = size_t(column) * kPanel + lane;
    if (matrix.format == Format::f32) {
      out[column] = reinterpret_cast<const float*>(panel)[index];
    } else {
      const uint16_t bits = reinterpret_cast<const uint16_t*>(panel)[index];
      out[column] = matrix.format == Format::f16 ? half_to_float(bits) : bf16_to_float(bits);
    }
  }
}

}  // namespace forerun
