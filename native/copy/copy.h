// Copies a batch of scattered values, with their checksums, on as many threads as its size pays for.
#pragma once

#include <span>

#include "base.h"

namespace tensorway {

// Both lists hold the same items in the same order, with the same total for each and no empty span.
// sums[item] is extended with that item's bytes.
void copy_spans(std::span<const Span> to, std::span<const Span> from, std::span<u32> sums);

// Copies on this thread between small scattered pieces and one buffer that stays in its cache. Where there are sums,
// those of the spans that have an item are extended.
void join_pieces(u8* to, std::span<const Span> from, std::span<u32> sums);
void split_into_pieces(std::span<const Span> to, const u8* from, std::span<u32> sums);

// The C library's copy, in equal shares. Benchmarks compare with it.
void memcpy_on_threads(u8* to, const u8* from, u64 size, u32 threads);

}  // namespace tensorway
