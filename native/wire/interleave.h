// Runs several conversations on one thread, each on a stack of its own: while one waits for its socket, the others go
// on. For a small batch, waking a thread for each node would cost more than the transfers.
#pragma once

#include <exception>
#include <functional>
#include <vector>

#include "base.h"

namespace tensorway {

// Runs task(0) to task(count - 1), and returns what each threw. They must not call Python, or wait inside a handler.
// `interrupt` is called during long waits; if it throws, the tasks are ended first.
std::vector<std::exception_ptr> interleave(u64 count, const std::function<void(u64)>& task, void (*interrupt)());

// Whether the caller is one of those tasks.
bool is_interleaved();

// Whether the socket became ready in time. If not, it calls `interrupt`, which may be null.
bool await_socket(int fd, short event, u64 ns, void (*interrupt)());

}  // namespace tensorway
