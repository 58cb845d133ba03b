// Copies out of mapped files, and survives one that is cut or lost meanwhile.
#pragma once

#include <initializer_list>
#include <span>

#include "base.h"

namespace tensorway {

struct Range {
  const void* from;
  void* to;
  u64 size;
};

// False if a page could not be read. While this runs, the process's SIGBUS handler is one of its own, which leaves
// the faults of other threads to the handler that was there.
bool gather(std::initializer_list<std::span<const Range>> lists);

}  // namespace tensorway
