// Weighs a pickle by its opcodes, before anything is built. Python hashes a tuple by recursion in C, with no limit on
// the depth, and as often as the pickle names it.
#pragma once

#include <string_view>

namespace tensorway {

// What the first pickle in `data` does that is past a limit or cannot be followed; or nothing.
std::string_view pickle_excess(std::string_view data);

}  // namespace tensorway
