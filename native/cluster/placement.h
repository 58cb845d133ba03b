// Which member owns a key: rendezvous hashing, weighted. Clients and nodes of every release must agree on this.
#pragma once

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
  u32 size() const { return ids_.size(); }

 private:
  std::vector<u64> ids_;
  std::vector<double> per_weight_;
  bool is_even_ = true;
};

}  // namespace tensorway
