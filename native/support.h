// Argument checks and aligned memory.
#pragma once

#include <cstddef>
#include <new>
#include <stdexcept>
#include <vector>

namespace forerun {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

template <class T>
struct CacheLineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  CacheLineAllocator() = default;
  template <class U>
  CacheLineAllocator(const CacheLineAllocator<U>&) {}
  T* allocate(size_t count) {
    return static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
  }
  void deallocate(T* at, size_t) { ::operator delete(at, kAlignment); }
  bool operator==(const CacheLineAllocator&) const { return true; }
};

template <class T>
using Buffer = std::vector<T, CacheLineAllocator<T>>;

// Makes room without shrinking; new elements are zero.
template <class Vector>
auto* grow(Vector& vector, size_t count) {
  if (vector.size() < count) vector.resize(count);
  return vector.data();
}

}  // namespace forerun
