// Copies out of mapped files, and survives one that is cut or lost meanwhile.
#pragma once

#include <span>

#include "base.h"

namespace tensorway {

struct Range {
  const u8* from;
  u8* to;
  u64 size;
  u32 checksum;  // the low half of its XXH3
};

// False if a page could not be read, or a copy differs from its checksum. While this runs, the process's SIGBUS handler
// is one of its own, which leaves the faults of other threads to the handler that was there.
bool gather(std::span<const Range> ranges);

}  // namespace tensorway
