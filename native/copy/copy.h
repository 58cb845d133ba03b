// Copies a batch of scattered values, with their checksums, on as many threads as its size pays for.
#pragma once

#include <span>

#include "base.h"

namespace tensorway {

// Both lists hold the same items in the same order, with the same total for each and no empty span.
// sums[item] is extended with that item's bytes.
void copy_spans(std::span<const Span> to, std::span<const Span> from, std::span<u32> sums);

}  // namespace tensorway
