#include "kv_cache.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace forerun {

#ifdef __APPLE__
constexpr int kGiveBack = MADV_FREE;
#else
constexpr int kGiveBack = MADV_DONTNEED;
#endif

size_t KvCache::least_page_bytes(int layers, int heads, int head_dim) {
  require(layers > 0 && heads > 0 && head_dim > 0, "bad cache shape");
  return size_t(layers) * heads * head_halves(head_dim) * sizeof(Half);
}

KvCache::KvCache(int layers, int heads, int head_dim, int window, int pages, size_t page_bytes)
    : layers(layers),
      heads(heads),
      head_dim(head_dim),
      window(window),
      pages(pages),
      stride_(page_bytes / sizeof(Half)) {
  require(page_bytes >= least_page_bytes(layers, heads, head_dim) && page_bytes % 64 == 0,
          "bad page size");
  require(window >= 0, "bad window");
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

void KvCache::discard_page(int page) {
  require(0 <= page && page < pages, "page out of range");
#ifdef MADV_NOHUGEPAGE
  // Linux would otherwise fill the holes again, as it gathers pages into huge ones.
  if (!std::exchange(has_holes_, true)) {
    madvise(memory_, pages * stride_ * sizeof(Half), MADV_NOHUGEPAGE);
  }
#endif
  // Only whole pages of the system's can go, and those at the ends may hold a neighbour's keys.
  const uintptr_t unit = sysconf(_SC_PAGESIZE), start = uintptr_t(memory_ + page * stride_);
  const uintptr_t from = (start + unit - 1) / unit * unit;
  const uintptr_t to = (start + stride_ * sizeof(Half)) / unit * unit;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, kGiveBack);
}

void KvCache::write(Cell cell, int layer, int head, const Half* key, const Half* value) {
  Half* to = cell.page + head_offset(layer, head);
  Half* keys = to + key_index(head_dim, cell.index, 0);
  for (int d = 0; d < head_dim; ++d) keys[d * kPanel] = key[d];
  for (int d = 0; d < head_dim; d += kPanel) {
    std::copy_n(value + d, kPanel, to + value_index(head_dim, cell.index, d));
  }
}

void KvCache::copy(Cell from, Cell to, int layer) {
  for (int head = 0; head < heads; ++head) {
    const Half* source = from.page + head_offset(layer, head);
    Half* target = to.page + head_offset(layer, head);
    const Half* key = source + key_index(head_dim, from.index, 0);
    Half* keys = target + key_index(head_dim, to.index, 0);
    for (int d = 0; d < head_dim; ++d) keys[d * kPanel] = key[d * kPanel];
    for (int d = 0; d < head_dim; d += kPanel) {
      std::copy_n(source + value_index(head_dim, from.index, d), kPanel,
                  target + value_index(head_dim, to.index, d));
    }
  }
}

HeadCache KvCache::head(int layer, int head, const int* table) const {
  const size_t offset = head_offset(layer, head);
  const Half* scratch = scratch_.empty() ? nullptr : scratch_.data() + offset;
  return {memory_ + offset, scratch, stride_, table, head_dim};
}

}  // namespace forerun
