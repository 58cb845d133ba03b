#include "store/free_space.h"

#include <utility>

namespace tensorway {

bool FreeSpace::has_room(u64 bytes, u64 slack) {
  settle();
  if (!by_length_.empty() && by_length_.rbegin()->first >= bytes) return true;
  return bytes_ - by_offset_.size() * kLineBytes >= bytes + slack;
}

std::vector<Extent> FreeSpace::take(u64 bytes) {
  settle();
  std::vector<Extent> extents;
  // Largest first: small holes are left to merge with their neighbours, which keeps extents from shrinking.
  while (by_length_.rbegin()->first < bytes) {
    Extent hole = remove(by_offset_.find(by_length_.rbegin()->second));
    extents.push_back({hole.offset, hole.length - kLineBytes});
    bytes -= extents.back().length;
  }
  extents.push_back({by_length_.lower_bound({bytes, 0})->second, bytes});
  claim(extents.back());
  return extents;
}

bool FreeSpace::claim(Extent extent) {
  settle();
  auto after = by_offset_.upper_bound(extent.offset);
  if (after == by_offset_.begin()) return false;
  auto around = std::prev(after);
  if (extent.end() < extent.offset || around->first + around->second < extent.end()) return false;
  Extent hole = remove(around);
  add({hole.offset, extent.offset - hole.offset});
  add({extent.end(), hole.end() - extent.end()});
  return true;
}

void FreeSpace::give(Extent extent) {
  if (extent.length == 0) return;
  if (extent.end() != unsettled_.offset && extent.offset != unsettled_.end()) settle();
  u64 offset = unsettled_.length ? std::min(extent.offset, unsettled_.offset) : extent.offset;
  unsettled_ = {offset, unsettled_.length + extent.length};
}

void FreeSpace::settle() {
  if (unsettled_.length == 0) return;
  Extent hole = std::exchange(unsettled_, {});
  auto after = by_offset_.lower_bound(hole.offset);
  if (after != by_offset_.begin()) {
    auto before = std::prev(after);
    if (before->first + before->second == hole.offset) {
      hole = {before->first, before->second + hole.length};
      remove(before);
    }
  }
  if (after != by_offset_.end() && after->first == hole.end()) hole.length += remove(after).length;
  add(hole);
}

void FreeSpace::add(Extent hole) {
  if (hole.length == 0) return;
  by_offset_.emplace(hole.offset, hole.length);
  by_length_.emplace(hole.length, hole.offset);
  bytes_ += hole.length;
}

Extent FreeSpace::remove(Holes::iterator hole) {
  Extent extent{hole->first, hole->second};
  by_length_.erase({extent.length, extent.offset});
  by_offset_.erase(hole);
  bytes_ -= extent.length;
  return extent;
}

}  // namespace tensorway
