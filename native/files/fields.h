// Reads the fields of samples out of shards, and holds each against its checksum.
#pragma once

#include <span>

#include "base.h"

namespace tensorway {

struct Field {
  int fd;
  u32 checksum;  // the low half of its XXH3
  u64 offset, size;
  u8* to;
};

// Returns how many leading fields were read whole and right. Neighbours in the list that lie close share a system call.
// With `advise`, the device is first told of them all, so that it can work on them at once. The copy's
// helpers share a large read.
u64 read_fields(std::span<const Field> fields, bool advise);

}  // namespace tensorway
