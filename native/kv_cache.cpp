#include "kv_cache.h"

#include <sys/mman.h>

#include <algorithm>

namespace forerun {

size_t KvCache::page_bytes(int layers, int heads, int head_dim) {
  require(layers > 0 && heads > 0 && head_dim > 0, "bad cache shape");
  // An odd number of heads a page, or one head's pages would all compete for the same cache sets.
  return (size_t(layers) * heads | 1) * head_halves(head_dim) * sizeof(Half);
}

KvCache::KvCache(int layers, int heads, int head_dim, int pages)
    : layers(layers),
      heads(heads),
      head_dim(head_dim),
      pages(pages),
      stride_(page_bytes(layers, heads, head_dim) / sizeof(Half)) {
  require(pages > 0 && size_t(pages) < SIZE_MAX / 2 / stride_, "bad number of pages");
  const size_t bytes = pages * stride_ * sizeof(Half);
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  memory_ = static_cast<Half*>(memory);
}

KvCache::~KvCache() { munmap(memory_, pages * stride_ * sizeof(Half)); }

void KvCache::reserve_scratch(int slots) { grow(scratch_, ceil_div(slots, kPage) * stride_); }

void KvCache::copy_page(int from, int to) {
  require(0 <= from && from < pages && 0 <= to && to < pages, "page out of range");
  if (from != to) std::copy_n(memory_ + from * stride_, stride_, memory_ + to * stride_);
}

void KvCache::write(Slot slot, int layer, int head, const Half* key, const Half* value) {
  Half* to = slot.page + head_offset(layer, head);
  Half* keys = to + key_index(head_dim, slot.index, 0);
  for (int d = 0; d < head_dim; ++d) keys[d * kPanel] = key[d];
  for (int d = 0; d < head_dim; d += kPanel) {
    std::copy_n(value + d, kPanel, to + value_index(head_dim, slot.index, d));
  }
}

void KvCache::copy(Slot from, Slot to) {
  const size_t end = head_offset(layers, 0);
  for (size_t head = 0; head < end; head += head_halves(head_dim)) {
    const Half* key = from.page + head + key_index(head_dim, from.index, 0);
    Half* keys = to.page + head + key_index(head_dim, to.index, 0);
    for (int d = 0; d < head_dim; ++d) keys[d * kPanel] = key[d * kPanel];
    for (int d = 0; d < head_dim; d += kPanel) {
      std::copy_n(from.page + head + value_index(head_dim, from.index, d), kPanel,
                  to.page + head + value_index(head_dim, to.index, d));
    }
  }
}

HeadCache KvCache::head(int layer, int head, const int* table) const {
  const size_t offset = head_offset(layer, head);
  const Half* scratch = scratch_.empty() ? nullptr : scratch_.data() + offset;
  return {memory_ + offset, scratch, stride_, table, head_dim};
}

}  // namespace forerun
