// Rounds keys, values and queries for the 8-bit cache, to the ranges of q8_layout.h.

constexpr int kWidestRotation = 256;
constexpr float kLog2E = 1.44269504f;
constexpr float kNegligible = 1e-30f;  // anything smaller is rounded to zero

struct Signs {
  float at[kWidestRotation / 2];
};
constexpr Signs kSigns = [] {
  Signs signs{};
  uint32_t state = 1;
  for (float& sign : signs.at) sign = (state = state * 1664525 + 1013904223) >> 31 ? -1.0f : 1.0f;
  return signs;
}();

// Multiplies by an orthonormal Hadamard matrix, which spreads an outlier over all dimensions.
// Without the signs, the two dimensions of a rope pair would add up in one half and cancel in the
// other.
template <int Width>
inline void hadamard(float* x) {
  float mixed[Width];
#pragma GCC unroll 1
  for (int done = 1; done < Width; done *= 2) {
    for (int i = 0; i < Width / 2; ++i) {
      const float a = x[2 * i] * 0.70710678f, b = x[2 * i + 1] * (0.70710678f * kSigns.at[i]);
      mixed[i] = a + b;
      mixed[Width / 2 + i] = a - b;
    }
    for (int i = 0; i < Width; i += kPanel) store(x + i, load(mixed + i));
  }
}

// Covers whole blocks with the widest matrices that fit. The last two may overlap.
template <int Width = kWidestRotation>
inline void spread_outliers(float* x, int padded) {
  if constexpr (Width > kBlock) {
    if (padded < Width) return spread_outliers<Width / 2>(x, padded);
  }
  for (int at = 0; at < padded; at += Width) hadamard<Width>(x + lesser(at, padded - Width));
}

// Pads with zeros to whole blocks, and saturates as the 16-bit cache does. Returns NaN if an
// element is NaN, and otherwise zero.
inline float copy_head(const float* x, int head_dim, float* out) {
  Vec zeros = splat(0.0f);
  for (int i = 0; i < round_up(head_dim, kBlock); i += kPanel) {
    const Vec lanes = min(splat(65504.0f), max(splat(-65504.0f), load_within(x, i, head_dim, 0)));
    store(out + i, lanes);
    zeros = zeros + (lanes - lanes);
  }
  return sum_lanes(zeros);
}

inline float larger_of(float a, float b) { return a > b ? a : b; }
inline float inverse_of(float scale) { return scale > kNegligible ? 1 / scale : 0; }

// The least scale at which a block's elements fit bytes, and neither half is too long.
inline float least_scale(const float* x) {
  const Vec low = load(x), high = load(x + kPanel);
  float squares[kPanel], fours[4];
  store(squares, low * low + high * high);
  for (int i = 0; i < 4; ++i) {
    fours[i] = (squares[i] + squares[i + 8]) + (squares[i + 4] + squares[i + 12]);
  }
  const float length = __builtin_sqrtf(larger_of(fours[0] + fours[1], fours[2] + fours[3]));
  return larger_of(length / kLongestHalf, max_lane(max(abs(low), abs(high))) / 127);
}

inline void round_to_bytes(const float* x, float scale, int8_t* out) {
  const Vec inverse = splat(inverse_of(scale));
  store_bytes(out, nearest(load(x) * inverse), nearest(load(x + kPanel) * inverse));
}

void round_query(const float* query, int head_dim, float* room, QueryBlock* out) {
  const int padded = round_up(head_dim, kBlock);
  const float invalid = copy_head(query, head_dim, room);
  spread_outliers(room, padded);
  for (const float* x = room; x < room + padded; x += kBlock, ++out) {
    float pairs[kPanel];
    for (int i = 0; i < kPanel; ++i) pairs[i] = x[2 * i] + x[2 * i + 1];
    const float scale = larger_of(least_scale(x), max_lane(abs(load(pairs))) / 127);
    round_to_bytes(x, scale, out->values);
    int halves[2] = {};
    for (int i = 0; i < kBlock; ++i) halves[i / 2 % 2] += out->values[i];
    out->offset = key_offset(halves[0], halves[1]);
    out->scale = scale * kLog2E + invalid;
  }
}

void write_q8(const float* key, const float* value, int head_dim, float* room, uint8_t* head,
              int slot) {
  const int padded = round_up(head_dim, kBlock);
  int8_t codes[kBlock];

  float invalid = copy_head(value, head_dim, room);
  Vec largest = splat(0.0f);
  for (int i = 0; i < padded; i += kPanel) largest = max(largest, abs(load(room + i)));
  // Masked slots' value scales are multiplied by zero, so a NaN goes into the key's scale instead.
  const float value_scale = invalid == 0 ? max_lane(largest) / 127 : 0;
  for (int first = 0; first < padded; first += kBlock) {
    round_to_bytes(room + first, value_scale, codes);
    for (int panel = first; panel < lesser(first + kBlock, head_dim); panel += kPanel) {
      uint8_t* to = head + values_at(head_dim) + value_code_at(slot, panel);
      for (int i = 0; i < kPanel; ++i) to[value_code_at(0, i)] = uint8_t(codes[panel - first + i]);
    }
  }

  invalid += copy_head(key, head_dim, room);
  spread_outliers(room, padded);
  float key_scale = 0;
  for (int i = 0; i < padded; i += kBlock) key_scale = larger_of(key_scale, least_scale(room + i));
  for (int first = 0; first < padded; first += kBlock) {
    round_to_bytes(room + first, key_scale, codes);
    for (int8_t& code : codes) code = int8_t(code + kKeyBias);
    for (int i = 0; i < kBlock; i += 4) {
      __builtin_memcpy(head + keys_at(head_dim, slot) + key_codes_at(slot, first + i), codes + i,
                       4);
    }
  }
  reinterpret_cast<float*>(head)[slot] = key_scale + invalid;
  reinterpret_cast<float*>(head + kValueScalesAt)[slot] = value_scale;
}
