// The exact difference between two arrays of one size, of which few elements differ, and those by little.
//
// Elements are unsigned integers of `width` bytes (1, 2 or 4), so a float that moves to its neighbour changes by one.
// A delta is a header, and then for each changed element its distance from the last one and its change, both in
// exponential Golomb codes.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "base.h"

namespace tensorway {

constexpr u64 kMaxDeltaSourceBytes = 1 << 30;

// Gives nothing if the delta would be larger than `most_bytes`.
std::optional<std::string> find_delta(std::span<const u8> before, std::span<const u8> after, u64 width, u64 most_bytes);

// Turns `before` into `after`, or with `undo` the other way. Returns false, perhaps after some changes, if the delta is
// not one of an array of this size. It never touches memory outside the two spans.
bool apply_delta(std::span<u8> data, std::span<const u8> delta, bool undo);

}  // namespace tensorway
