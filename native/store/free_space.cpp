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

FreeSpace::Holes::iterator FreeSpace::hole_around(Extent extent) {
  settle();
  auto after = by_offset_.upper_bound(extent.offset);
  if (after == by_offset_.begin() || extent.end() < extent.offset) return by_offset_.end();
  auto around = std::prev(after);
  return around->first + around->second < extent.end() ? by_offset_.end() : around;
}

bool FreeSpace::claim(Extent extent) {
  auto around = hole_around(extent);
  if (around == by_offset_.end()) return false;
  Extent hole{around->first, around->second}, rest{extent.end(), hole.end() - extent.end()};
  if (rest.length == 0) {
    remove(around);
  } else {
    // The trees' nodes are reused, which spares the usual claim any allocation.
    auto sized = by_length_.extract({hole.length, hole.offset});
    auto placed = by_offset_.extract(around++);
    sized.value() = {rest.length, rest.offset}, placed.key() = rest.offset, placed.mapped() = rest.length;
    by_length_.insert(std::move(sized)), by_offset_.insert(around, std::move(placed));
    bytes_ -= hole.length - rest.length;
  }
  add({hole.offset, extent.offset - hole.offset});
  return true;
}

void FreeSpace::check_claims(std::vector<Claim>& claims, std::vector<bool>& refused) {
  std::ranges::sort(claims, {}, [](const Claim& claim) { return claim.extent.offset; });
  Claim furthest{};
  for (const Claim& claim : claims) {
    if (hole_around(claim.extent) == by_offset_.end()) {
      refused[claim.owner] = true;
      continue;
    }
    if (claim.extent.offset < furthest.extent.end()) refused[claim.owner] = refused[furthest.owner] = true;
    if (claim.extent.end() > furthest.extent.end()) furthest = claim;
  }
}

void FreeSpace::take_claims(std::span<const Claim> claims, const std::vector<bool>& refused) {
  Extent run{};
  for (auto [extent, owner] : claims) {
    if (refused[owner]) continue;
    if (extent.offset != run.end()) {
      if (run.length) claim(run);
      run = {extent.offset, 0};
    }
    run.length += extent.length;
  }
  if (run.length) claim(run);
}

void FreeSpace::find_holes(Extent range, std::vector<Extent>& holes) {
  settle();
  auto hole = by_offset_.upper_bound(range.offset);
  if (hole != by_offset_.begin()) --hole;
  for (; hole != by_offset_.end() && hole->first < range.end(); ++hole) {
    u64 begin = std::max(hole->first, range.offset), end = std::min(hole->first + hole->second, range.end());
    if (begin >= end) continue;
    if (holes.empty() || holes.back().end() != begin) holes.push_back({begin, 0});
    holes.back().length += end - begin;
  }
}

void FreeSpace::give(Extent extent) {
  if (extent.length == 0) return;
  unsettled_bytes_ += extent.length;
  Extent* last = unsettled_.empty() ? nullptr : &unsettled_.back();
  if (!last || (extent.end() != last->offset && extent.offset != last->end())) return unsettled_.push_back(extent);
  *last = {std::min(extent.offset, last->offset), last->length + extent.length};
}

void FreeSpace::settle() {
  if (unsettled_.empty()) return;
  std::ranges::sort(unsettled_, {}, &Extent::offset);
  Extent run{unsettled_[0].offset, 0};
  for (Extent extent : unsettled_) {
    if (extent.offset != run.end()) merge(std::exchange(run, {extent.offset, 0}));
    run.length += extent.length;
  }
  merge(run);
  unsettled_.clear(), unsettled_bytes_ = 0;
  if (unsettled_.capacity() > 4096) unsettled_.shrink_to_fit();
}

void FreeSpace::merge(Extent hole) {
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
