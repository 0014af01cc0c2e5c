// Scalar conversions between float and the 16-bit formats.
#pragma once

#include <bit>

#include "layout.h"

namespace forerun {

static inline float half_to_float(Half half) {
  const uint32_t magnitude = uint32_t(half & 0x7fff) << 13;
  // Scaling by 2^112 rebiases the exponent and normalises subnormals in one go.
  uint32_t bits = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) * 0x1p112f);
  bits |= magnitude >= 0x0f800000 ? 0x7f800000 : 0;  // infinity or NaN
  return std::bit_cast<float>(bits | uint32_t(half & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
static inline Half float_to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = (bits >> 16) & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return Half(sign | 0x7e00);
  if (magnitude >= 0x47800000) return Half(sign | 0x7c00);
  if (magnitude < 0x38800000) {
    // Floats near 0.5 are spaced like subnormal halves, so this addition does the rounding.
    return Half(sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) & 0x7ff));
  }
  return Half(sign | (magnitude - 0x38000000 + 0xfff + ((magnitude >> 13) & 1)) >> 13);
}

static inline float bf16_to_float(uint16_t bits) {
  return std::bit_cast<float>(uint32_t(bits) << 16);
}

}  // namespace forerun
