// The threads that help a caller through a large copy. They sleep between copies, and a fork leaves none.
#pragma once

#include <functional>

#include "base.h"

namespace tensorway {

// How many threads may work on one copy, counting its caller.
void set_copy_threads(u32 threads);
u32 copy_threads();

// Runs task(0) to task(count - 1) on the caller and up to `helpers` others, and returns when all have ended.
// The caller takes whatever a helper is late for, and works alone while another caller has the helpers.
void share_tasks(u64 count, u64 helpers, const std::function<void(u64)>& task);

}  // namespace tensorway
