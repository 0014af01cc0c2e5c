// Turns rows of weights, as files hold them, into panels; and reads a row back out.
#pragma once

#include <span>

#include "layout.h"
#include "pool.h"

namespace forerun {

// Row-major element types. The quantised ones are GGML's blocks of 32.
enum class Source { f32, f16, bf16, q4_0, q8_0 };

size_t packed_bytes(Format format, int rows, int columns);

// Quantised rows that fit the format are copied exactly; anything else is rounded to nearest.
// Returns false if a weight is not finite, or too large for the format.
bool pack(Pool& pool, std::span<const uint8_t> rows_in, Source source, int rows, int columns,
          Format format, std::span<uint8_t> out);

// Writes `matrix.columns` floats.
void unpack_row(const Matrix& matrix, int row, float* out);

}  // namespace forerun
