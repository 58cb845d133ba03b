// The keys of a batch that go to one member of a cluster. Parts of one batch may be used on different threads.
#pragma once

#include <memory>

#include "client/batch.h"
#include "cluster/placement.h"

namespace tensorway {

class Part : public Batch {
 public:
  using Parts = std::vector<std::unique_ptr<Part>>;
  // The keys to split, but for those that have been found or stored. `whole` must outlive its parts.
  struct Range {
    Batch& whole;
    u32 begin, end;
  };

  // Plain keys, each to its owner.
  static Parts by_owner(Range range, const Placement& placement, bool is_put);
  // Write-once keys, each to the members from `first` to before `last` in its order, of those that are not `down`.
  static Parts along_order(Range range, const Placement& placement, std::span<const u32> down, u32 first, u32 last);
  // Each key to all of these members.
  static Parts among(Range range, std::span<const u32> members);

  Part(Batch& whole, u32 member, u64 likely_keys);

  void allocate(std::span<const Item> round) override;
  // Gives the answers so far to the whole batch. Where several members answer for a key, the best answer stands.
  void merge();
  // The same, for a question that only served to find out which member has what.
  void merge_misses();
  // A new part for the same member: the keys before `end` that it has, and that the whole batch still wants.
  std::unique_ptr<Part> found(u32 end) const;

  const u32 member;

 private:
  template <class Members>
  static Parts split(Range range, u32 likely_parts, Members members_of);
  void add(u32 position);

  Batch& whole_;
  std::vector<u32> origins_;
  std::vector<u32> outranked_;  // positions in the whole whose keys come again later
};

}  // namespace tensorway
