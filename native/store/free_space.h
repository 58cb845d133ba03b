// The holes in the arena, or in the disk file. A request that fits no single hole is gathered from several, so that
// room can be made by evicting the least recently used values wherever they lie, whatever their sizes.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "store/layout.h"

namespace tensorway {

class FreeSpace {
 public:
  explicit FreeSpace(u64 arena_bytes) { add({0, arena_bytes}); }

  u64 bytes() const { return bytes_ + unsettled_.length; }
  // Whether take(bytes) can use one hole, or can gather several and still leave `slack`.
  bool has_room(u64 bytes, u64 slack);
  // Extents whose lengths add up to `bytes`. Each but the last is followed by a line for its link.
  std::vector<Extent> take(u64 bytes);
  // Takes exactly this extent, if all of it is free.
  bool claim(Extent extent);
  void give(Extent extent);

 private:
  using Holes = std::map<u64, u64>;
  void add(Extent hole);
  Extent remove(Holes::iterator hole);
  void settle();

  Holes by_offset_;
  std::set<std::pair<u64, u64>> by_length_;
  u64 bytes_ = 0;
  // Values that were put together are mostly freed together: they are merged here before the trees see them.
  Extent unsettled_{};
};

}  // namespace tensorway
