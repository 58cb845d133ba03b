// Which member owns a plain key, and in which order the members come for a write-once one: rendezvous hashing,
// weighted. Clients and nodes of every release must agree on this.
#pragma once

#include <span>
#include <vector>

#include "base.h"

namespace tensorway {

class Placement {
 public:
  struct Member {
    u64 id, weight;
  };

  // Fails with EINVAL if there is no member, or one has no weight. Their order does not matter.
  explicit Placement(const std::vector<Member>& members);
  // The number of the member that owns the name with this hash.
  u32 owner(u32 hash) const;
  // Fills `members` with the first `count` for this hash, passing over those in `down`, which is sorted.
  void order(u32 hash, std::span<const u32> down, u32 count, std::vector<u32>& members) const;
  u32 size() const { return ids_.size(); }

 private:
  std::vector<u64> ids_;
  std::vector<double> per_weight_;
  bool is_even_ = true;
};

// A write-once key is placed by its tag: what stands between its first "{" and the next "}", if anything does.
u32 placement_hash(const Item& item);

}  // namespace tensorway
