#include "kv_cache.h"

#include <algorithm>

namespace forerun {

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

int checked_pages(int pages, size_t page_bytes, size_t least_page_bytes) {
  require(page_bytes >= least_page_bytes && page_bytes % 64 == 0, "bad page size");
  require(pages > 0 && size_t(pages) < SIZE_MAX / 2 / page_bytes, "bad number of pages");
  return pages;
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
      stride_(page_bytes),
      memory_(checked_pages(pages, page_bytes, least_page_bytes(layers, heads, head_dim, format)),
              page_bytes) {
  require(window >= 0, "bad window");
}

void KvCache::reserve_scratch(int slots) { grow(scratch_, ceil_div(slots, kPage) * stride_); }

void KvCache::copy_page(int from, int to) {
  require(0 <= from && from < pages && 0 <= to && to < pages, "page out of range");
  commit_page(from);
  commit_page(to);
  if (from != to) std::copy_n(memory_.slot(from), stride_, memory_.slot(to));
}

void KvCache::discard_page(int page) {
  require(0 <= page && page < pages, "page out of range");
  memory_.release(page);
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
  return {memory_.slot(0) + offset, scratch, stride_, table, head_dim};
}

}  // namespace forerun
