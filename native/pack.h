// Turns rows of weights, as files hold them, into panels; and reads a row back out.
#pragma once

#include <span>

#include "pool.h"
#include "source.h"

namespace forerun {

// Floats are rounded to q4, q8 or f16, or kept. Quantised rows pack only to a lossless format.
bool can_pack(Source source, Format format);

size_t packed_bytes(Format format, int rows, int columns);

// Returns false if a weight is not finite, or too large for the format.
bool pack(Team& team, std::span<const uint8_t> rows_in, Source source, int rows, int columns,
          Format format, std::span<uint8_t> out);

// Writes `matrix.columns` floats.
void unpack_row(const Matrix& matrix, int row, float* out);

// The same for a row as its file holds it. `columns` is a whole number of the source's blocks.
void decode_row(const uint8_t* in, Source source, int columns, float* out);

}  // namespace forerun
