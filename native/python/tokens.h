// The binding that packs tokens.
#pragma once

#include "python/common.h"

namespace tensorway {

void bind_tokens(nb::module_& m);

}  // namespace tensorway
