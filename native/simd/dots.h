// Exact integer dots of a quantised block. Each 32-bit lane is one matrix row and holds four
// columns; the matching four activations are broadcast. The instruction set has defined:
//   Sums, add_dots(sums, codes, four), to_floats(sums)
//     For unsigned codes of up to 6 bits, or of 8 if there is a kByteBias. Sums has 32-bit lanes,
//     or 16-bit lanes whose partial sums may wrap around.
//   add_byte_dots(sums, weights, four), kByteBias
//     For signed bytes, into 32-bit lanes. The dots come out as if kByteBias had been added to
//     each weight.
//   look_up(table, indexes)
//     For each byte. The table's 16 bytes repeat over the vector.
//   widen_bytes(at)
//     An unsigned byte for each lane.

constexpr bool kPairedSums = sizeof(Sums{}[0]) == 2;

FORERUN_INLINE void set_offsets(ActivationBlock& block, Vec first, Vec second) {
  const auto offset = [](Vec values) FORERUN_INLINE_LAMBDA {
    const Four sums = fold_to_four(values, kAdd) * -8.0f;
    const auto whole = [](float sum) { return sum == sum ? uint32_t(int(sum)) : 0; };
    // Paired: columns 0 and 1 of each group meet in one 16-bit lane, 2 and 3 in the other.
    const uint32_t low = whole(sums[0] + sums[1]), high = whole(sums[2] + sums[3]);
    return kPairedSums ? (low & 0xffff) | high << 16 : low + high;
  };
  block.offset = offset(first + second);
  block.first_offset = offset(first);
}

FORERUN_INLINE Ints broadcast_four(const void* at) { return load_as<uint32_t>(at) + Ints{}; }

// The floats whose bits are these bytes, moved up.
template <int Shift>
FORERUN_INLINE Vec load_shifted(const uint8_t* at) {
  return each([&](int p)
                  FORERUN_INLINE_LAMBDA { return Floats(widen_bytes(at + p * kLanes) << Shift); });
}

// -8 * the sum of the activations in groups [First, Last), in each row's lane.
template <int First, int Last>
FORERUN_INLINE Sums offset_of(const ActivationBlock& block) {
  const Sums offset = Sums(broadcast_four(Last == 8 ? &block.offset : &block.first_offset));
  return First == 4 ? offset - Sums(broadcast_four(&block.first_offset)) : offset;
}

// The sum of the block's integers in groups [First, Last).
template <int First, int Last>
FORERUN_INLINE Vec group_sums(const ActivationBlock& block) {
  const Floats sum = to_floats(offset_of<First, Last>(block)) * -0.125f;
  return each([&](int) FORERUN_INLINE_LAMBDA { return sum; });
}

// What codes_at adds to each integer. A table with large integers gives whole bytes, which are
// signed, with a centre of 0, unless the instruction set wants them biased.
template <class Codes>
constexpr int centre_of() {
  if constexpr (requires { Codes::kTable; }) {
    int largest = 0;
    for (int integer : Codes::kTable) largest = greater(largest, greater(integer, -integer));
    return largest <= 16 ? 16 : largest <= 32 ? 32 : kByteBias;
  } else {
    return Codes::kCentre;
  }
}

struct RepeatedTable {
  alignas(Ints) uint8_t bytes[sizeof(Ints)];
};
template <class Codes>
constexpr RepeatedTable kTableOf = [] {
  RepeatedTable table{};
  for (size_t i = 0; i < sizeof(Ints); ++i) {
    table.bytes[i] = uint8_t(Codes::kTable[i % 16] + centre_of<Codes>());
  }
  return table;
}();

template <int Bits, int... Integers>
FORERUN_INLINE Ints codes_at(const TableCodes<Bits, Integers...>& codes, int group, int part) {
  const auto plane = [&](int which) FORERUN_INLINE_LAMBDA {
    return load_as<Ints>(codes.planes[which][part * kLanes]);
  };
  return look_up(load_as<Ints>(kTableOf<TableCodes<Bits, Integers...>>.bytes),
                 indexes_at<Bits>(plane, group));
}

template <class Codes>
FORERUN_INLINE Ints codes_at(const Codes& codes, int group, int part) {
  const int row = part * kLanes;
  const Ints low = load_as<Ints>(codes.low[group / 2][row]) >> (group % 2 * 4) & 0x0f0f0f0f;
  const auto to_bit_4 = [](Ints bits, int from) FORERUN_INLINE_LAMBDA {
    return from > 4 ? bits >> (from - 4) : bits << (4 - from);
  };
  if constexpr (Codes::kCentre == 16) {
    return low | (to_bit_4(load_as<Ints>(codes.high[row]), group) & 0x10101010);
  } else if constexpr (Codes::kCentre == 32) {
    return low | (to_bit_4(load_as<Ints>(codes.high[group / 4][row]), group % 4 * 2) & 0x30303030);
  } else {
    return low;
  }
}

template <int Centre>
struct Unpacked {
  static constexpr int kCentre = Centre;
  Ints codes[8][kParts];
};

template <int Centre>
FORERUN_INLINE Ints codes_at(const Unpacked<Centre>& unpacked, int group, int part) {
  return unpacked.codes[group][part];
}

template <class Codes>
  requires(!requires { &Codes::values; })
FORERUN_INLINE auto unpack(const Codes& codes) {
  Unpacked<centre_of<Codes>()> out;
#pragma GCC unroll 32
  for (int i = 0; i < 8 * kParts; ++i) {
    out.codes[i / kParts][i % kParts] = codes_at(codes, i / kParts, i % kParts);
  }
  return out;
}

// sums[t][part] = add(sums[t][part], weights(group, part), activations), for groups [First, Last).
template <int Tokens, int First, int Last, int Parts, class Sum, class Weights, class Add>
FORERUN_INLINE void accumulate(Sum (&sums)[Tokens][Parts], Weights weights, Add add,
                               const ActivationBlock* x, size_t stride) {
#pragma GCC unroll 8
  for (int group = First; group < Last; ++group) {
    Ints held[Parts];
#pragma GCC unroll 4
    for (int p = 0; p < Parts; ++p) held[p] = weights(group, p);
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = broadcast_four(x[t * stride].values + 4 * group);
#pragma GCC unroll 4
      for (int p = 0; p < Parts; ++p) sums[t][p] = add(sums[t][p], held[p], four);
    }
  }
}

// Dots with signed bytes, which `weights` gives as `accumulate` wants them.
template <int Tokens, int First, int Last, class Weights>
FORERUN_INLINE void byte_dots(Weights weights, const ActivationBlock* x, size_t stride, Vec* dots) {
  static_assert(!(kByteBias && kPairedSums));
  using Signed = int32_t __attribute__((vector_size(sizeof(Ints))));
  Ints sums[Tokens][kParts];
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 4
    for (int p = 0; p < kParts; ++p) {
      sums[t][p] = Ints(offset_of<First, Last>(x[t * stride])) * (kByteBias / 8);
    }
  }
  accumulate<Tokens, First, Last>(sums, weights, add_byte_dots, x, stride);
#pragma GCC unroll 16
  for (int t = 0; t < Tokens; ++t) {
    dots[t] = each([&](int p) FORERUN_INLINE_LAMBDA {
      return __builtin_convertvector(Signed(sums[t][p]), Floats);
    });
  }
}

template <int Tokens, int First, int Last, class Codes>
FORERUN_INLINE void block_dots(const Codes& codes, const ActivationBlock* x, size_t stride,
                               Vec* dots) {
  constexpr int kCentre = centre_of<Codes>();
  const auto weights = [&](int group, int p)
                           FORERUN_INLINE_LAMBDA { return codes_at(codes, group, p); };
  if constexpr (kCentre == 0) {
    byte_dots<Tokens, First, Last>(weights, x, stride, dots);
  } else if constexpr (kPairedSums && 2 * (Last - First) * kCentre * 127 > INT16_MAX) {
    // Too much for a 16-bit lane. Both halves, and their sum, are exact as floats.
    Vec second[Tokens];
    block_dots<Tokens, 0, 4>(codes, x, stride, dots);
    block_dots<Tokens, 4, 8>(codes, x, stride, second);
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) dots[t] = dots[t] + second[t];
  } else {
    Sums sums[Tokens][kParts];
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      const Sums offset = offset_of<First, Last>(x[t * stride]);
#pragma GCC unroll 4
      for (int p = 0; p < kParts; ++p) sums[t][p] = offset * uint8_t(kCentre / 8);
    }
    accumulate<Tokens, First, Last>(sums, weights, add_dots, x, stride);
#pragma GCC unroll 16
    for (int t = 0; t < Tokens; ++t) {
      dots[t] = each([&](int p) FORERUN_INLINE_LAMBDA { return to_floats(sums[t][p]); });
    }
  }
}

template <int Tokens, int First, int Last>
FORERUN_INLINE void block_dots(const Codes8& codes, const ActivationBlock* x, size_t stride,
                               Vec* dots) {
  byte_dots<Tokens, First, Last>(
      [&](int group, int p)
          FORERUN_INLINE_LAMBDA { return load_as<Ints>(codes.values[group][p * kLanes]); },
      x, stride, dots);
}
