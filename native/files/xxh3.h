// The 64-bit XXH3 hash with no seed, which shard indexes hold. Python's xxhash computes it when they are written; this
// checks reads without the GIL, and without a call into Python for each field.
#pragma once

#include "base.h"

namespace tensorway {

u64 xxh3(const u8* data, u64 size);

}  // namespace tensorway
