// Both loops stream through far more than the CPU's caches hold, and its own prefetcher stops at the end of each page.
#pragma once

#include "base.h"

namespace tensorway {

// Asks for the line one page on. That may lie past the end, which a prefetch allows.
inline void prefetch_ahead(const u8* data) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(data) + 4 * kKiB), 0, 2);
}

}  // namespace tensorway
