// One call to several nodes from one thread: it sends every request, and then takes the replies as they come.
#pragma once

#include "client/connection.h"

namespace tensorway {

constexpr int kUnfinished = -1;

// Makes the call with each reader, on its part. For each: 0 if it is done, an errno, or kUnfinished if the part has
// keys left and its reader is still good. `duration_ns` is a TTL or a lease.
std::vector<int> scatter(Op op, std::span<Reader* const> readers, std::span<Batch* const> parts, u64 duration_ns);

}  // namespace tensorway
