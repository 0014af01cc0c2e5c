// The memory behind one group of the KV cache. Who uses which page is decided in Python.
#pragma once

#include "kernels.h"
#include "support.h"

namespace forerun {

class KvCache {
 public:
  // Reserves address space only: a page takes memory when it is first written. A page has at least
  // the size that `least_page_bytes` gives. A window of zero means that rows see all positions.
  KvCache(int layers, int heads, int head_dim, int window, int pages, size_t page_bytes);
  ~KvCache();
  KvCache(const KvCache&) = delete;

  static size_t least_page_bytes(int layers, int heads, int head_dim);

  const int layers, heads, head_dim, window, pages;

  // The earliest slot that the row in this slot sees.
  int first_seen(int slot) const { return window ? greater(0, slot + 1 - window) : 0; }

  void reserve_scratch(int slots);
  void copy_page(int from, int to);
  // Gives the page's memory back to the system. It may be written again.
  void discard_page(int page);

  // Where one row's keys and values are, for all layers and heads.
  struct Cell {
    Half* page;
    int index;
  };
  Cell paged(const int* table, int slot) {
    return {memory_ + table[slot / kPage] * stride_, slot % kPage};
  }
  Cell scratch(int slot) { return {scratch_.data() + slot / kPage * stride_, slot % kPage}; }

  void write(Cell cell, int layer, int head, const Half* key, const Half* value);
  void copy(Cell from, Cell to, int layer);
  HeadCache head(int layer, int head, const int* table) const;

 private:
  size_t head_offset(int layer, int head) const {
    return (size_t(layer) * heads + head) * head_halves(head_dim);
  }

  const size_t stride_;  // halves from one page to the next
  Half* memory_;
  [[maybe_unused]] bool has_holes_ = false;
  Buffer<Half> scratch_;  // pages for draft rows, since siblings share a slot
};

}  // namespace forerun
