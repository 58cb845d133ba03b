// Room for one element for each slot.
#pragma once

#include <sys/mman.h>

#include <vector>

#include "base.h"

namespace tensorway {

// Reserved, not touched: growing it later would hold every client up for the copy. Slots are visited in no order, so
// past its first few mebibytes, which are all that a small node uses, it asks for huge pages.
template <class T>
void reserve_huge(std::vector<T>& vector, u64 count) {
  vector.reserve(count);
  u64 begin = round_up(u64(vector.data()) + 8 * kMiB, 2 * kMiB), end = u64(vector.data() + count);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

}  // namespace tensorway
