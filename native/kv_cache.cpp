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

namespace {

void copy_f16(const Half* from, int from_slot, Half* to, int to_slot, int head_dim) {
  const Half* key = from + key_index(head_dim, from_slot, 0);
  Half* keys = to + key_index(head_dim, to_slot, 0);
  for (int d = 0; d < head_dim; ++d) keys[d * kPanel] = key[d * kPanel];
  for (int d = 0; d < head_dim; d += kPanel) {
    std::copy_n(from + value_index(head_dim, from_slot, d), kPanel,
                to + value_index(head_dim, to_slot, d));
  }
}

void copy_q8(const uint8_t* from, int from_slot, uint8_t* to, int to_slot, int head_dim) {
  for (size_t scales : {size_t(0), kValueScalesAt}) {
    std::copy_n(from + scales + from_slot * sizeof(float), sizeof(float),
                to + scales + to_slot * sizeof(float));
  }
  for (int d = 0; d < round_up(head_dim, kBlock); d += 4) {
    std::copy_n(from + keys_at(head_dim, from_slot) + key_codes_at(from_slot, d), 4,
                to + keys_at(head_dim, to_slot) + key_codes_at(to_slot, d));
  }
  const size_t values = values_at(head_dim);
  for (int d = 0; d < round_up(head_dim, kPanel); ++d) {
    to[values + value_code_at(to_slot, d)] = from[values + value_code_at(from_slot, d)];
  }
}

}  // namespace

size_t KvCache::least_page_bytes(int layers, int heads, int head_dim, KvFormat format) {
  require(layers > 0 && heads > 0 && head_dim > 0, "bad cache shape");
  return size_t(layers) * heads *
         (format == KvFormat::q8 ? q8_head_bytes(head_dim) : head_halves(head_dim) * sizeof(Half));
}

KvCache::KvCache(int layers, int heads, int head_dim, int window, int pages, size_t page_bytes,
                 KvFormat format)
    : layers(layers),
      heads(heads),
      head_dim(head_dim),
      window(window),
      pages(pages),
      format(format),
      head_bytes_(least_page_bytes(1, 1, head_dim, format)),
      stride_(page_bytes) {
  require(page_bytes >= least_page_bytes(layers, heads, head_dim, format) && page_bytes % 64 == 0,
          "bad page size");
  require(window >= 0, "bad window");
  require(pages > 0 && size_t(pages) < SIZE_MAX / 2 / stride_, "bad number of pages");
  const size_t bytes = pages * stride_;
  void* memory =
      mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  memory_ = static_cast<uint8_t*>(memory);
}

KvCache::~KvCache() { munmap(memory_, pages * stride_); }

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
    madvise(memory_, pages * stride_, MADV_NOHUGEPAGE);
  }
#endif
  // Only whole pages of the system's can go, and those at the ends may hold a neighbour's keys.
  const uintptr_t unit = sysconf(_SC_PAGESIZE), start = uintptr_t(memory_ + page * stride_);
  const uintptr_t from = (start + unit - 1) / unit * unit;
  const uintptr_t to = (start + stride_) / unit * unit;
  if (from < to) madvise(reinterpret_cast<void*>(from), to - from, kGiveBack);
}

void KvCache::write(const Kernels& kernels, Cell cell, int layer, int head, const float* key,
                    const float* value, float* room) {
  uint8_t* share = cell.page + head_offset(layer, head);
  if (format == KvFormat::q8) {
    return kernels.write_q8(key, value, head_dim, room, share, cell.index);
  }
  Half* to = reinterpret_cast<Half*>(share);
  const int padded = round_up(head_dim, kPanel);
  const auto pad = [&](const float* x) -> const float* {
    if (head_dim == padded) return x;
    std::fill(std::copy_n(x, head_dim, room), room + padded, 0.0f);
    return room;
  };
  key = pad(key);
  for (int d = 0; d < head_dim; d += kPanel) {
    Half rounded[kPanel];
    kernels.to_half(key + d, kPanel, rounded);
    Half* keys = to + key_index(head_dim, cell.index, d);
    for (int i = 0; i < lesser(kPanel, head_dim - d); ++i) keys[i * kPanel] = rounded[i];
  }
  value = pad(value);
  for (int d = 0; d < head_dim; d += kPanel) {
    kernels.to_half(value + d, kPanel, to + value_index(head_dim, cell.index, d));
  }
}

void KvCache::copy(Cell from, Cell to, int layer) {
  for (int head = 0; head < heads; ++head) {
    const uint8_t* source = from.page + head_offset(layer, head);
    uint8_t* target = to.page + head_offset(layer, head);
    if (format == KvFormat::q8) {
      copy_q8(source, from.index, target, to.index, head_dim);
    } else {
      copy_f16(reinterpret_cast<const Half*>(source), from.index, reinterpret_cast<Half*>(target),
               to.index, head_dim);
    }
  }
}

HeadCache KvCache::head(int layer, int head, const int* table) const {
  const size_t offset = head_offset(layer, head);
  const uint8_t* scratch = scratch_.empty() ? nullptr : scratch_.data() + offset;
  return {memory_ + offset, scratch, stride_, table, head_dim};
}

}  // namespace forerun
