#include "pack.h"

#include <algorithm>
#include <cmath>

#include "ggml_blocks.h"
#include "support.h"

namespace forerun {
namespace {

// Reads `count` <= 32 floats and pads them with zeros. Returns whether all are finite.
bool read_floats(const uint8_t* at, Source source, int count, float (&out)[kBlock]) {
  if (source == Source::f32) {
    std::fill_n(out, kBlock, 0.0f);
    std::memcpy(out, at, count * sizeof(float));
  } else {
    uint16_t narrow[kBlock] = {};
    std::memcpy(narrow, at, count * 2);
    const bool is_half = source == Source::f16;
    for (int i = 0; i < kBlock; ++i) {
      out[i] = is_half ? half_to_float(narrow[i]) : bf16_to_float(narrow[i]);
    }
  }
  int bad = 0;
  for (float weight : out) bad |= (std::bit_cast<uint32_t>(weight) & 0x7f800000) == 0x7f800000;
  return !bad;
}

void round_block(const float (&weights)[kBlock], Format format, UnitRow& row) {
  int32_t largest = 0;  // the bits of finite magnitudes order like the numbers
  for (float weight : weights)
    largest = std::max(largest, std::bit_cast<int32_t>(std::abs(weight)));
  const float size = std::bit_cast<float>(largest);
  float scale = size / 127;
  if (format == Format::q4) {
    // Nibbles reach -8 but only +7, so the largest weight takes -8 whatever its sign.
    scale = *std::ranges::find_if(weights, [&](float w) { return std::abs(w) == size; }) / -8;
  }
  row.scale = float_to_half(scale);
  scale = half_to_float(row.scale);
  const float inverse = scale != 0 ? 1 / scale : 0;
  const int lowest = format == Format::q4 ? -8 : -127, highest = format == Format::q4 ? 7 : 127;
  int nearest[kBlock];
  for (int i = 0; i < kBlock; ++i) nearest[i] = int(weights[i] * inverse + 0x1.8p23f - 0x1.8p23f);
  for (int i = 0; i < kBlock; ++i) {
    row.integers[i] = int8_t(std::min(std::max(nearest[i], lowest), highest));
  }
}

// Calls visit(row, column) for each unit of a row that is quantised in its file.
template <class Unit, class Visit>
void read_units(const uint8_t* in, Source source, int columns, Visit visit) {
  const SourceShape shape = shape_of(source);
  UnitRow row{};
  for (int column = 0; column < columns; column += shape.elements, in += shape.bytes) {
    for (int within = 0; within < shape.elements; within += Unit::kBlocks * kBlock) {
      read_unit(in, source, within, row);
      visit(row, column + within);
    }
  }
}

bool pack_quantized_row(const uint8_t* in, Source source, int columns, Format format, int lane,
                        uint8_t* panel) {
  return with_unit(format, [&]<class Unit>(Unit*) {
    bool finite = true;
    read_units<Unit>(in, source, columns, [&](const UnitRow& row, int column) {
      finite &= is_finite<Unit>(row);
      place(row, lane, reinterpret_cast<Unit*>(panel)[column / (Unit::kBlocks * kBlock)]);
    });
    return finite;
  });
}

bool pack_rounded_row(const uint8_t* in, Source source, int columns, Format format, int lane,
                      uint8_t* panel) {
  for (int b = 0; b * kBlock < columns; ++b, in += kBlock * shape_of(source).bytes) {
    float weights[kBlock];
    if (!read_floats(in, source, lesser(kBlock, columns - b * kBlock), weights)) return false;
    UnitRow row;
    round_block(weights, format, row);
    if (!is_finite(row.scale)) return false;
    if (format == Format::q4) {
      place(row, lane, reinterpret_cast<PlainUnit<Codes4>*>(panel)[b]);
    } else {
      place(row, lane, reinterpret_cast<PlainUnit<Codes8>*>(panel)[b]);
    }
  }
  return true;
}

bool pack_float_row(const uint8_t* in, Source source, int columns, Format format, int lane,
                    uint8_t* panel) {
  const size_t size = shape_of(source).bytes;
  for (int column = 0; column < columns; column += kBlock, in += kBlock * size) {
    float weights[kBlock];
    const int count = lesser(kBlock, columns - column);
    if (!read_floats(in, source, count, weights)) return false;
    for (int i = 0; i < count; ++i) {
      const size_t index = size_t(column + i) * kPanel + lane;
      if (format == Format::f32) {
        std::memcpy(panel + 4 * index, weights + i, 4);
      } else if (source == Source::f32) {
        const Half half = float_to_half(weights[i]);
        if (!is_finite(half)) return false;
        std::memcpy(panel + 2 * index, &half, 2);
      } else {
        std::memcpy(panel + 2 * index, in + 2 * i, 2);
      }
    }
  }
  return true;
}

}  // namespace

bool can_pack(Source source, Format format) {
  const Format exact = shape_of(source).exact;
  if (format == exact || (source == Source::f32 && format == Format::f16)) return true;
  if (is_quantized(exact))
    return format == Format::q8 && (exact == Format::q4 || exact == Format::q5);
  return format == Format::q4 || format == Format::q8 || format == Format::f32;
}

size_t packed_bytes(Format format, int rows, int columns) {
  require(rows > 0 && columns > 0 && rows < 1 << 28 && columns < 1 << 28, "bad matrix shape");
  return ceil_div(rows, kPanel) * panel_bytes(format, columns);
}

bool pack(Team& team, std::span<const uint8_t> rows_in, Source source, int rows, int columns,
          Format format, std::span<uint8_t> out) {
  const SourceShape shape = shape_of(source);
  const size_t row_bytes = size_t(columns / shape.elements) * shape.bytes;
  require(can_pack(source, format), "this source does not pack to this format");
  require(out.size() == packed_bytes(format, rows, columns), "wrong size for the packed matrix");
  require(uintptr_t(out.data()) % 4 == 0, "the packed matrix is not aligned");
  require(columns % shape.elements == 0, "rows must be whole blocks");
  require(rows_in.size() == rows * row_bytes, "wrong size for the source rows");

  const auto pack_row = is_quantized(shape.exact) ? pack_quantized_row
                        : is_quantized(format)    ? pack_rounded_row
                                                  : pack_float_row;
  const size_t bytes = panel_bytes(format, columns);
  std::atomic<bool> finite = true;
  team.run(ceil_div(rows, kPanel), [&](int panel, int) {
    uint8_t* to = out.data() + panel * bytes;
    std::memset(to, 0, bytes);
    for (int row = panel * kPanel; row < lesser(rows, (panel + 1) * kPanel); ++row) {
      const uint8_t* in = rows_in.data() + row * row_bytes;
      if (!pack_row(in, source, columns, format, row % kPanel, to)) finite = false;
    }
  });
  return finite;
}

void decode_row(const uint8_t* in, Source source, int columns, float* out) {
  const SourceShape shape = shape_of(source);
  if (!is_quantized(shape.exact)) {
    for (int column = 0; column < columns; column += kBlock, in += kBlock * shape.bytes) {
      float weights[kBlock];
      read_floats(in, source, lesser(kBlock, columns - column), weights);
      std::copy_n(weights, lesser(kBlock, columns - column), out + column);
    }
    return;
  }
  with_unit(shape.exact, [&]<class Unit>(Unit*) {
    read_units<Unit>(in, source, columns,
                     [&](const UnitRow& row, int column) { to_weights<Unit>(row, out + column); });
  });
}

void unpack_row(const Matrix& matrix, int row, float* out) {
  const int columns = matrix.columns, lane = row % kPanel;
  const uint8_t* panel = matrix.data + row / kPanel * panel_bytes(matrix.format, columns);
  if (is_quantized(matrix.format)) {
    return with_unit(matrix.format, [&]<class Unit>(Unit*) {
      constexpr int kColumns = Unit::kBlocks * kBlock;
      const auto* units = reinterpret_cast<const Unit*>(panel);
      for (int column = 0; column < columns; column += kColumns) {
        UnitRow taken;
        float weights[kColumns];
        take(units[column / kColumns], lane, taken);
        to_weights<Unit>(taken, weights);
        std::copy_n(weights, lesser(kColumns, columns - column), out + column);
      }
    });
  }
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
