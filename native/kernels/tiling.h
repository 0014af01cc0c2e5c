// Helpers for walking tiles and memory.

constexpr float kInfinity = __builtin_inff();
constexpr int kPrefetchBytes = 3072;  // how far ahead to prefetch weights

template <int N>
struct Size {
  static constexpr int value = N;
};

// Covers `count` items with calls of body(Size<n>, first item), widest tiles first.
template <int Widest, class Body>
FORERUN_INLINE void for_each_tile(int count, Body body, int first = 0) {
  for (; count - first >= Widest; first += Widest) body(Size<Widest>{}, first);
  if constexpr (Widest > 1) {
    if (first < count) for_each_tile<Widest - 1>(count, body, first);
  }
}

// The address may lie outside any object: a prefetch never faults.
FORERUN_INLINE void prefetch(const void* base, size_t ahead, size_t bytes) {
  for (size_t line = 0; line < bytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(base) + ahead + line));
  }
}
