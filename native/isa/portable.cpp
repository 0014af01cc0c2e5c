// Plain loops for any processor: the reference for every tuned kernel.
#include "half.h"
#include "kernels.h"

namespace forerun {
namespace {

constexpr int kFloatTile = 2;
constexpr int kBlockTile = 1;
constexpr int kUnpackFrom = 1;

struct Vec {
  float lane[kPanel];
};

template <class Lane>
inline Vec each(Lane lane) {
  Vec out;
  for (int i = 0; i < kPanel; ++i) out.lane[i] = lane(i);
  return out;
}

// clang-format off
inline Vec splat(float x) { return each([&](int) { return x; }); }
inline Vec load(const float* x) { return each([&](int i) { return x[i]; }); }
inline Vec load_half(const Half* x) { return each([&](int i) { return half_to_float(x[i]); }); }
inline Vec load_bf16(const uint16_t* x) { return each([&](int i) { return bf16_to_float(x[i]); }); }
inline Vec load_bytes(const int8_t* x) { return each([&](int i) { return float(x[i]); }); }
inline Vec operator+(Vec a, Vec b) { return each([&](int i) { return a.lane[i] + b.lane[i]; }); }
inline Vec operator-(Vec a, Vec b) { return each([&](int i) { return a.lane[i] - b.lane[i]; }); }
inline Vec operator*(Vec a, Vec b) { return each([&](int i) { return a.lane[i] * b.lane[i]; }); }
inline Vec operator/(Vec a, Vec b) { return each([&](int i) { return a.lane[i] / b.lane[i]; }); }
inline Vec abs(Vec a) { return each([&](int i) { return __builtin_fabsf(a.lane[i]); }); }
// clang-format on

inline Vec fma(Vec a, Vec b, Vec c) {
  if constexpr (kPortableFuses) {
    return each([&](int i) { return __builtin_fmaf(a.lane[i], b.lane[i], c.lane[i]); });
  } else {
    return a * b + c;
  }
}

// Both give `b` where either is NaN.
inline Vec max(Vec a, Vec b) {
  return each([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
inline Vec min(Vec a, Vec b) {
  return each([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}

// Floats near 1.5 * 2^23 are whole numbers, so adding it rounds, ties to even.
constexpr float kRounder = 0x1.8p23f;
inline Vec nearest(Vec a) { return a + splat(kRounder) - splat(kRounder); }
inline uint32_t low_bits(float whole) { return std::bit_cast<uint32_t>(whole + kRounder); }

inline Vec power_of_two(Vec n) {
  return each([&](int i) { return std::bit_cast<float>((low_bits(n.lane[i]) + 127) << 23); });
}

inline Vec zero_where_less(Vec value, Vec a, Vec b) {
  return each([&](int i) { return a.lane[i] < b.lane[i] ? 0.0f : value.lane[i]; });
}

inline uint32_t lanes_at_least(Vec a, Vec b) {
  uint32_t mask = 0;
  for (int i = 0; i < kPanel; ++i) mask |= uint32_t(a.lane[i] >= b.lane[i]) << i;
  return mask;
}

inline float sum_lanes(Vec a) {
  for (int width = kPanel / 2; width; width /= 2) {
    for (int i = 0; i < width; ++i) a.lane[i] += a.lane[i + width];
  }
  return a.lane[0];
}

inline float max_lane(Vec a) {
  float best = a.lane[0];
  for (float lane : a.lane) best = best > lane ? best : lane;
  return best;
}

inline void store(float* out, Vec a) {
  for (int i = 0; i < kPanel; ++i) out[i] = a.lane[i];
}

inline void store_half(Half* out, Vec a) {
  for (int i = 0; i < kPanel; ++i) out[i] = float_to_half(a.lane[i]);
}

inline void store_bytes(int8_t* out, Vec first, Vec second) {
  for (int i = 0; i < kPanel; ++i) {
    out[i] = int8_t(low_bits(first.lane[i]));
    out[kPanel + i] = int8_t(low_bits(second.lane[i]));
  }
}

// The dots here are with signed integers, and need no offsets.
inline void set_offsets(ActivationBlock& block, Vec, Vec) { block.offset = block.first_offset = 0; }

template <int Shift>
inline Vec load_shifted(const uint8_t* x) {
  return each([&](int i) { return std::bit_cast<float>(uint32_t(x[i]) << Shift); });
}

template <int First, int Last>
inline Vec group_sums(const ActivationBlock& block) {
  int sum = 0;
  for (int i = 4 * First; i < 4 * Last; ++i) sum += block.values[i];
  return splat(float(sum));
}

struct Integers {
  int16_t at[kPanel][kBlock];
};

template <class Codes>
__attribute__((noinline)) Integers unpack(const Codes& codes) {
  Integers integers;
  for (int row = 0; row < kPanel; ++row) {
#pragma GCC unroll 32
    for (int i = 0; i < kBlock; ++i) integers.at[row][i] = int16_t(integer_at(codes, row, i));
  }
  return integers;
}

// A table for two indexes at once, which are the nibbles of a byte.
struct PairTable {
  int16_t at[256][2];
};
template <class Codes>
constexpr PairTable kPairsOf = [] {
  PairTable table{};
  for (int i = 0; i < 256; ++i) {
    table.at[i][0] = Codes::kTable[i % 16];
    table.at[i][1] = Codes::kTable[i / 16];
  }
  return table;
}();

template <int Bits, int... Table>
__attribute__((noinline)) Integers unpack(const TableCodes<Bits, Table...>& codes) {
  const PairTable& pairs = kPairsOf<TableCodes<Bits, Table...>>;
  Integers integers;
#pragma GCC unroll 1
  for (int row = 0; row < kPanel; ++row) {
    const auto plane = [&](int which) { return std::bit_cast<uint32_t>(codes.planes[which][row]); };
#pragma GCC unroll 8
    for (int group = 0; group < 8; ++group) {
      const uint32_t four = indexes_at<Bits>(plane, group), two = four | four >> 4;
      __builtin_memcpy(&integers.at[row][4 * group], pairs.at[two & 255], 4);
      __builtin_memcpy(&integers.at[row][4 * group + 2], pairs.at[two >> 16 & 255], 4);
    }
  }
  return integers;
}

template <int Tokens, int First, int Last>
inline void block_dots(const Integers& integers, const ActivationBlock* x, size_t stride,
                       Vec* dots) {
  for (int t = 0; t < Tokens; ++t) {
    dots[t] = each([&](int row) {
      int dot = 0;
#pragma GCC unroll 4  // unrolled whole, half a block would not be vectorised
      for (int i = 4 * First; i < 4 * Last; ++i)
        dot += integers.at[row][i] * x[t * stride].values[i];
      return float(dot);
    });
  }
}

template <int Tokens, int First, int Last, class Codes>
inline void block_dots(const Codes& codes, const ActivationBlock* x, size_t stride, Vec* dots) {
  block_dots<Tokens, First, Last>(unpack(codes), x, stride, dots);
}

inline uint32_t key_offset(int, int) { return 0; }

template <int Queries>
inline void key_dots(const KeyPanel& keys, const QueryBlock* const* queries, int block, Vec* dots,
                     const uint8_t*) {
  for (int q = 0; q < Queries; ++q) {
    dots[q] = each([&](int slot) {
      int dot = 0;
      for (int i = 0; i < kBlock; ++i) {
        dot += (keys.codes[i / 4][slot][i % 4] - kKeyBias) * queries[q][block].values[i];
      }
      return float(dot);
    });
  }
}

template <int Queries>
inline void value_dots(const ValuePanel& values, const PageWeights* weights, Vec* dots,
                       const uint8_t*) {
  for (int q = 0; q < Queries; ++q) {
    dots[q] = each([&](int dimension) {
      int dot = 0;
      for (int i = 0; i < kPage; ++i) {
        dot += values.codes[i / 4][dimension][i % 4] * weights[q].codes[i];
      }
      return float(dot);
    });
  }
}

#include "kernels/all.h"

}  // namespace

const Kernels kPortableKernels = kernel_table("portable");

}  // namespace forerun
