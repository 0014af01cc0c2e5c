// The memory behind one group of the KV cache. Who uses which page is decided in Python.
#pragma once

#include <span>

#include "kernels.h"
#include "support.h"
#include "system.h"

namespace forerun {

enum class KvFormat { f16, q8 };

class KvCache {
 public:
  // Reserves address space only: a page takes memory when it is first written. A page has at least
  // the size that `least_page_bytes` gives. A window of zero means that rows see all positions.
  KvCache(int layers, int heads, int head_dim, int window, int pages, size_t page_bytes,
          KvFormat format = KvFormat::f16);

  static size_t least_page_bytes(int layers, int heads, int head_dim,
                                 KvFormat format = KvFormat::f16);

  const int layers, heads, head_dim, window, pages;
  const KvFormat format;

  const AttentionKernels& attention(const Kernels& kernels) const {
    return format == KvFormat::q8 ? kernels.q8 : kernels.f16;
  }

  // The earliest slot that the row in this slot sees.
  int first_seen(int slot) const { return window ? greater(0, slot + 1 - window) : 0; }

  void reserve_scratch(int slots);
  // Must come before a page is read or written: see Reservation.
  void commit_page(int page) { memory_.commit(page); }
  void copy_page(int from, int to);
  // Gives the page's memory back to the system. It may be used again.
  void discard_page(int page);
  // All the pages, one after another, whether committed or not.
  std::span<uint8_t> memory() { return {memory_.slot(0), pages * stride_}; }

  // Where one row's keys and values are, for all layers and heads.
  struct Cell {
    uint8_t* page;
    int index;
  };
  Cell paged(const int* table, int slot) {
    return {memory_.slot(table[slot / kPage]), slot % kPage};
  }
  Cell scratch(int slot) { return {scratch_.data() + slot / kPage * stride_, slot % kPage}; }

  // Rounds one head's key and value into the cache. `room` has `room_floats()`.
  void write(const Kernels& kernels, Cell cell, int layer, int head, const float* key,
             const float* value, float* room);
  size_t room_floats() const { return round_up(head_dim, kBlock); }
  // How many QueryBlocks one head of a query needs.
  int query_blocks() const { return format == KvFormat::q8 ? ceil_div(head_dim, kBlock) : 0; }

  void copy(Cell from, Cell to, int layer);
  HeadCache head(int layer, int head, const int* table) const;

 private:
  size_t head_offset(int layer, int head) const {
    return (size_t(layer) * heads + head) * head_bytes_;
  }

  const size_t head_bytes_;
  const size_t stride_;  // bytes from one page to the next
  Reservation memory_;
  Buffer<uint8_t> scratch_;  // pages for draft rows, since siblings share a slot
};

}  // namespace forerun
