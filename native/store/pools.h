// How namespaces divide a node. Each one with a quota is a pool, and all the others are the common pool.
//
// A quota caps its pool's values in memory, and the quotas add up to no more than the memory, so the common pool can
// always make room for a pool that is within its quota. The arena, the index and the disk can run out first. Of these
// each pool has a share: it may use more while there is room, and what it uses beyond its share is evicted first.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "store/memory_file.h"

namespace tensorway {

using Quotas = std::vector<std::pair<std::string, u64>>;  // bytes, by namespace

enum Resource : u8 { kArena, kKeys, kDisk, kResources };

struct Amount {
  u64 keys, value_bytes, record_bytes;

  // `sign` is 1 or -1.
  void add(const Amount& other, int sign) {
    keys += sign * other.keys, value_bytes += sign * other.value_bytes, record_bytes += sign * other.record_bytes;
  }
};

struct Pool {
  static constexpr u64 kNoLimit = ~u64{0} >> 1;
  u64 hash = 0;  // of its namespace
  u64 quota = kNoLimit;
  u64 max_arena_bytes = kNoLimit, max_advance_bytes = kNoLimit;
  u64 share[kResources] = {kNoLimit, kNoLimit, kNoLimit};
  Amount max_pinned{};

  Amount in_memory{}, evictable{};  // the second is the part of the first that is not pinned
  Amount pinned{};                  // in both tiers
  u64 keys = 0, disk_bytes = 0;
  u64 reserved_bytes = 0, advance_bytes = 0;  // the second is part of the first

  u64 used(Resource resource) const {
    return resource == kArena ? in_memory.record_bytes + reserved_bytes : resource == kKeys ? keys : disk_bytes;
  }
  bool is_over(Resource resource) const { return used(resource) > share[resource]; }
};

struct Namespace {
  std::string name;
  u32 pool;
  u64 keys, value_bytes, disk_value_bytes, pinned_bytes, evictions;
};

class Pools {
 public:
  static constexpr u32 kCommon = 0;

  // `spill_room` is the part of the arena that no pool may count on.
  Pools(const MemoryFile& file, const Quotas& quotas, u64 spill_room, u64 disk_bytes);

  u32 size() const { return pools_.size(); }
  Pool& operator[](u32 number) { return pools_[number]; }
  const Pool& operator[](u32 number) const { return pools_[number]; }
  u32 pool_of(std::string_view space) const;
  u32 pool_of_hash(u64 hash) const;

  // A namespace's number, which is good until the next call, and for as long as it has a key.
  u32 intern(std::string_view space) { return is_last(space) ? last_interned_ : last_interned_ = find_or_add(space); }
  std::optional<u32> find(std::string_view space) const;
  Namespace& space(u32 number) { return spaces_[number]; }
  const Namespace& space(u32 number) const { return spaces_[number]; }
  std::vector<Namespace> spaces() const;

  // Counts a value in or out. These keep the pools' sums too.
  void count_in_memory(u32 pool, const Amount& value, bool is_pinned, int sign) {
    in_memory_.add(value, sign), pools_[pool].in_memory.add(value, sign);
    if (!is_pinned) pools_[pool].evictable.add(value, sign);
  }
  void count_pinned(u32 pool, const Amount& value, int sign) {
    pinned_.add(value, sign), pools_[pool].pinned.add(value, sign);
  }

  // Whether evictions can make room for this value in memory. `replaced` is the pinned value that it replaces, or zero.
  bool admits(u32 pool, const Amount& value, bool pin, const Amount& replaced) const;
  // The arena's records that no put of this pool can evict.
  u64 protected_bytes(u32 pool) const;
  // The part of those that it can evict after all, since their pools are over their shares.
  u64 borrowed_bytes(u32 pool) const;

  // Calls evict(pool) for each pool that should give way to `wanting`, in turn, until one returns true.
  template <class Evict>
  bool from_victims(Resource resource, u32 wanting, Evict evict) {
    if (size() == 1) return evict(kCommon);
    if (pools_[kCommon].is_over(resource) && evict(kCommon)) return true;
    if (pools_[wanting].is_over(resource)) return evict(wanting) || evict(kCommon);
    // The search goes on from the last victim, which is mostly the next one too.
    for (u32 left = size(); left > 0; --left, last_victim_ = last_victim_ + 1 == size() ? 0 : last_victim_ + 1) {
      if (pools_[last_victim_].is_over(resource) && evict(last_victim_)) return true;
    }
    return evict(kCommon);
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  Amount protected_from(u32 pool) const;
  bool is_last(std::string_view space) const {
    return last_interned_ < spaces_.size() && spaces_[last_interned_].name == space;
  }
  u32 find_or_add(std::string_view space);
  void forget_empty();

  const MemoryFile& file_;
  std::vector<Pool> pools_;
  Amount in_memory_{}, pinned_{};
  u32 last_victim_ = 0;

  std::vector<Namespace> spaces_;
  std::unordered_map<std::string, u32, Hash, std::equal_to<>> numbers_;
  std::vector<u32> free_numbers_;
  u32 last_interned_ = ~u32{0};
  u64 forget_at_;
};

}  // namespace tensorway
