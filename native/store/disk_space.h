// The disk file's room: what is free, what a full file system keeps out of reach, and where freed values still lie.
#pragma once

#include "store/chain.h"

namespace tensorway {

class DiskSpace {
 public:
  // Without a disk, `bytes` is zero.
  explicit DiskSpace(u64 bytes)
      : bytes(bytes),
        free(bytes),
        grain_(std::max(64 * kKiB, std::bit_ceil(bytes >> 22))),
        is_dirty_(bytes / grain_ + 1) {}

  const u64 bytes;
  FreeSpace free;

  u64 usable_bytes() const { return bytes - withheld_.bytes(); }

  // Frees extents that were written to.
  void give(std::span<const Extent> chain) {
    give_chain(free, chain);
    for (Extent extent : chain) mark_dirty(extent);
  }

  // On a full file system, only what is freed from now on is sure to have blocks.
  void withhold_free() { move_all(free, withheld_); }
  void release_withheld() { move_all(withheld_, free); }

  bool is_dirty() const { return !dirty_.empty(); }
  void mark_dirty(Extent extent) {
    for (u64 grain = extent.offset / grain_; grain * grain_ < std::min(extent.end(), bytes); ++grain) {
      if (!is_dirty_[grain]) is_dirty_[grain] = true, dirty_.push_back(grain);
    }
  }
  // The free extents that may still hold values. The caller erases them before it takes any space.
  std::vector<Extent> take_dirty() {
    std::ranges::sort(dirty_);
    std::vector<Extent> holes;
    for (FreeSpace* space : {&free, &withheld_}) {
      for (u32 grain : dirty_) space->find_holes({grain * grain_, grain_}, holes), is_dirty_[grain] = false;
    }
    dirty_ = std::vector<u32>();
    return holes;
  }

 private:
  void move_all(FreeSpace& from, FreeSpace& to) {
    std::vector<Extent> holes;
    from.find_holes({0, bytes}, holes);
    for (Extent hole : holes) to.give(hole);
    from = FreeSpace(0);
  }

  FreeSpace withheld_{0};
  const u64 grain_;
  std::vector<bool> is_dirty_;  // for each grain of the file
  std::vector<u32> dirty_;
};

}  // namespace tensorway
