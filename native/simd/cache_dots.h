// Exact integer dots for the 8-bit KV cache, from the operations that simd/dots.h lists. The ranges
// in q8_layout.h keep every pair of products, and every 16-bit lane's final sum, within 16 bits.

// Such an instruction set multiplies signed by signed bytes, and the others unsigned by signed.
constexpr bool kSignedDots = !kPairedSums && kByteBias == 0;

// What takes the keys' bias out of a dot, given the sums of a query block's two halves.
FORERUN_INLINE uint32_t key_offset(int first_half, int second_half) {
  const uint32_t low = uint32_t(-kKeyBias * first_half), high = uint32_t(-kKeyBias * second_half);
  return kSignedDots ? 0 : kPairedSums ? (low & 0xffff) | high << 16 : low + high;
}

// dots[q] = start(q) + the sum over groups of add(0, the panel's group, four bytes of bytes(q))
// As many bytes are prefetched, a line at a time: a burst of prefetches would stall.
template <int Queries, class Panel, class Start, class Bytes, class Add>
FORERUN_INLINE void panel_dots(const Panel& panel, Start start, Bytes bytes, Add add, Vec* dots,
                               const uint8_t* fetch) {
  Sums sums[Queries][kParts];
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) {
#pragma GCC unroll 4
    for (int p = 0; p < kParts; ++p) sums[q][p] = Sums(start(q));
  }
#pragma GCC unroll 8
  for (int group = 0; group < 8; ++group) {
    __builtin_prefetch(fetch + group * sizeof panel.codes[0]);
    Ints held[kParts];
#pragma GCC unroll 4
    for (int p = 0; p < kParts; ++p) held[p] = load_as<Ints>(panel.codes[group][p * kLanes]);
#pragma GCC unroll 16
    for (int q = 0; q < Queries; ++q) {
      const Ints four = broadcast_four(bytes(q) + 4 * group);
#pragma GCC unroll 4
      for (int p = 0; p < kParts; ++p) sums[q][p] = add(sums[q][p], held[p], four);
    }
  }
#pragma GCC unroll 16
  for (int q = 0; q < Queries; ++q) {
    dots[q] = each([&](int p) FORERUN_INLINE_LAMBDA { return to_floats(sums[q][p]); });
  }
}

template <int Queries>
FORERUN_INLINE void key_dots(const KeyPanel& keys, const QueryBlock* const* queries, int block,
                             Vec* dots, const uint8_t* fetch) {
  panel_dots<Queries>(
      keys, [&](int q) FORERUN_INLINE_LAMBDA { return broadcast_four(&queries[q][block].offset); },
      [&](int q) FORERUN_INLINE_LAMBDA { return queries[q][block].values; },
      [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
        return add_dots(sums, kSignedDots ? codes ^ 0x80808080 : codes, four);
      },
      dots, fetch);
}

template <int Queries>
FORERUN_INLINE void value_dots(const ValuePanel& values, const PageWeights* weights, Vec* dots,
                               const uint8_t* fetch) {
  panel_dots<Queries>(
      values, [](int) FORERUN_INLINE_LAMBDA { return Ints{}; },
      [&](int q) FORERUN_INLINE_LAMBDA { return weights[q].codes; },
      [](Sums sums, Ints codes, Ints four) FORERUN_INLINE_LAMBDA {
        if (!kSignedDots) return add_dots(sums, four, codes);
        const Ints half = four >> 1 & 0x7f7f7f7f;  // a weight is then two signed bytes
        return add_dots(add_dots(sums, half, codes), four - half, codes);
      },
      dots, fetch);
}
