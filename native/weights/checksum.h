// A checksum of a tensor's bytes that is the sum of its parts' checksums, however the tensor is cut. So ranks that
// each hold a shard agree on the whole without gathering it.
//
// Each of two lanes is the sum, modulo 2^64, of every 32-bit word times a factor that depends on the word's position.
// One changed word always changes it, and other changes escape with a chance of about 2^-64. The factors are public, so
// it is no defence against a forger. Stored versions hold these sums: the factors must never change.
#pragma once

#include <array>
#include <span>

#include "base.h"

namespace tensorway {

using Checksum = std::array<u64, 2>;

// `data` is runs of equal length, one for each of `positions`, which are their offsets in the whole tensor's bytes.
Checksum tensor_checksum(std::span<const u8> data, std::span<const u64> positions);

}  // namespace tensorway
