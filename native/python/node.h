// The bindings of the node's side, and what they share with the client's.
#pragma once

#include "python/common.h"
#include "wire/remote_memory.h"

namespace tensorway {

inline std::shared_ptr<RemoteMemory> to_remote(const nb::capsule& capsule) {
  return *static_cast<std::shared_ptr<RemoteMemory>*>(capsule.data(RemoteMemory::kCapsule));
}

void bind_node(nb::module_& m);

}  // namespace tensorway
