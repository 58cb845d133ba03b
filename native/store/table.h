// The index's only writer: publishes, replaces and evicts entries. Not thread-safe; Store holds the lock.
//
// The process may be killed between any two stores. An entry is filled, then published by one store of its
// index word; it is unpublished, then its version is zeroed, and only then is its space reused. What is kept
// here is rebuilt from the file by recover(). After that the node frees space by its own records, never by
// the file's.
#pragma once

#include <string>
#include <unordered_map>

#include "store/eviction.h"
#include "store/free_space.h"

namespace tensorway {

class Table {
 public:
  struct Totals {
    u64 keys, value_bytes, evictions, expirations;
  };
  struct Listed {
    std::string name;
    u64 size, expires_ns;
  };

  Table(const MemoryFile& file, FreeSpace& free) : file_(file), free_(free), order_(file) {}

  // Adopts each entry that is whole and whose space is free, and unpublishes the rest.
  void recover();
  // Takes over `extents`, which hold the value, then evicts down to the limits.
  void publish(const Item& item, std::span<const Extent> extents, u64 stamp, u64 expires_ns, u64 now, u64 own_keys);
  // False if there is no such value, or none of the given version.
  bool remove(const Item& item, u64 now, std::optional<u64> version = {});
  // Evicts an expired value, else the least recently used that has no lease. It stops at the newest `own_keys`,
  // which are those of the put that needs the room.
  bool evict_spare(u64 now, u64 own_keys);
  // The same; and failing that, what a slow reader holds, then a leased value, and last the put's own.
  bool evict_any(u64 now, u64 own_keys);
  void remove_expired(u64 now);
  // Frees the replaced values that their readers have finished with.
  void sweep_retired(u64 now);

  u32 slots_used() const { return records_.size(); }
  std::optional<Listed> describe(u32 slot) const;
  void remove_slot(u32 slot, u64 now);
  const Totals& totals() const { return totals_; }

 private:
  struct Record {
    Extent first;
    u64 size;
    u32 hash, bucket;
    u8 word;
    bool published, scattered;
  };

  bool adopt(u32 bucket, u8 word);
  void track(u32 slot, const EntryFields& fields, std::span<const Extent> extents, u64 stamp);
  void count_passed(const Record& record, int change);
  void unpublish(u32 slot);
  void retire(u32 slot, u64 now);
  bool evict(std::optional<u32> slot, u64& count);
  void untrack(u32 slot);
  void release(u32 slot);

  const MemoryFile& file_;
  FreeSpace& free_;
  EvictionOrder order_;
  std::vector<Record> records_;
  std::unordered_map<u32, std::vector<Extent>> scattered_;
  std::vector<u32> free_slots_, retired_;
  Totals totals_{};
};

// The extents of `bytes` that start at `first`, by the file's links; empty if one is bad.
std::vector<Extent> read_chain(const MemoryFile& file, Extent first, u64 bytes);
// These take and give a chain's extents together with the lines of their links.
bool claim_chain(FreeSpace& free, std::span<const Extent> chain);
void give_chain(FreeSpace& free, std::span<const Extent> chain);

}  // namespace tensorway
