// The memory behind the KV cache. Who uses which page is decided in Python.
#pragma once

#include "kernels.h"
#include "support.h"

namespace forerun {

class KvCache {
 public:
  // Reserves address space only: a page takes memory when it is first written.
  KvCache(int layers, int heads, int head_dim, int pages);
  ~KvCache();
  KvCache(const KvCache&) = delete;

  static size_t page_bytes(int layers, int heads, int head_dim);

  const int layers, heads, head_dim, pages;

  void reserve_scratch(int slots);
  void copy_page(int from, int to);

  // One position's place, for all layers and heads.
  struct Slot {
    Half* page;
    int index;
  };
  Slot paged(const int* table, int position) {
    return {memory_ + table[position / kPage] * stride_, position % kPage};
  }
  Slot scratch(int slot) { return {scratch_.data() + slot / kPage * stride_, slot % kPage}; }

  void write(Slot slot, int layer, int head, const Half* key, const Half* value);
  void copy(Slot from, Slot to);
  HeadCache head(int layer, int head, const int* table) const;

 private:
  size_t head_offset(int layer, int head) const {
    return (size_t(layer) * heads + head) * head_halves(head_dim);
  }

  const size_t stride_;  // halves from one page to the next
  Half* memory_;
  Buffer<Half> scratch_;  // pages for draft rows, which may share a position
};

}  // namespace forerun
