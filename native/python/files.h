// The bindings for sync's folders and the shards' mappings.
#pragma once

#include "python/common.h"

namespace tensorway {

void bind_files(nb::module_& m);

}  // namespace tensorway
