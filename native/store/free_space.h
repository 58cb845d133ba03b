// The holes in the arena, or in the disk file. A request that fits no single hole is gathered from several, so that
// room can be made by evicting the least recently used values wherever they lie, whatever their sizes.
#pragma once

#include <map>
#include <set>
#include <span>
#include <vector>

#include "store/layout.h"

namespace tensorway {

class FreeSpace {
 public:
  explicit FreeSpace(u64 arena_bytes) { add({0, arena_bytes}); }

  u64 bytes() const { return bytes_ + unsettled_bytes_; }
  // Whether take(bytes) can use one hole, or can gather several and still leave `slack`.
  bool has_room(u64 bytes, u64 slack);
  // Extents whose lengths add up to `bytes`. Each but the last is followed by a line for its link.
  std::vector<Extent> take(u64 bytes);
  // Takes exactly this extent, if all of it is free.
  bool claim(Extent extent);
  void give(Extent extent);
  // Merges what was given. Any other call does that too, so this only chooses who pays.
  void settle();
  // Adds the free parts of `range` to `holes`, joining the first to the last one there if they touch.
  void find_holes(Extent range, std::vector<Extent>& holes);

  // A recovery claims millions of extents at once. In no order, each would split a hole and walk two large trees.
  struct Claim {
    Extent extent;
    u32 owner;
  };
  // Sorts the claims, and marks the owners of those that overlap or are not free.
  void check_claims(std::vector<Claim>& claims, std::vector<bool>& refused);
  void take_claims(std::span<const Claim> claims, const std::vector<bool>& refused);

 private:
  using Holes = std::map<u64, u64>;
  void add(Extent hole);
  Extent remove(Holes::iterator hole);
  void merge(Extent hole);
  Holes::iterator hole_around(Extent extent);

  Holes by_offset_;
  std::set<std::pair<u64, u64>> by_length_;
  u64 bytes_ = 0;
  // Values that were put together are mostly freed together: they are merged here before the trees see them.
  std::vector<Extent> unsettled_;
  u64 unsettled_bytes_ = 0;
};

}  // namespace tensorway
