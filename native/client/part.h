// The keys of a batch that one member of a cluster owns. Parts of one batch may be used on different threads.
#pragma once

#include <memory>

#include "client/batch.h"
#include "cluster/placement.h"

namespace tensorway {

class Part : public Batch {
 public:
  // One part for each owner of the range's unanswered keys. `whole` must outlive them.
  static std::vector<std::unique_ptr<Part>> split(Batch& whole, u32 begin, u32 end, const Placement& placement,
                                                  u64 revision, bool is_put);
  Part(Batch& whole, u32 owner) : owner(owner), whole_(whole) {}

  void allocate(std::span<const Item> round) override;
  // Gives the answers so far to the whole batch.
  void merge();

  const u32 owner;

 private:
  Batch& whole_;
  std::vector<u32> origins_;
  std::vector<u32> outranked_;  // positions in the whole whose keys come again later
};

}  // namespace tensorway
