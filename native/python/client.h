// The bindings of the cache's client.
#pragma once

#include "python/common.h"

namespace tensorway {

void bind_client(nb::module_& m);

}  // namespace tensorway
