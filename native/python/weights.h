// The bindings for the weights' checksums and deltas.
#pragma once

#include "python/common.h"

namespace tensorway {

void bind_weights(nb::module_& m);

}  // namespace tensorway
