// The bindings for sync's folders and for reading shards.
#pragma once

#include "python/common.h"

namespace tensorway {

void bind_files(nb::module_& m);

}  // namespace tensorway
