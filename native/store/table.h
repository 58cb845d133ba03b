// The index's only writer: publishes, replaces and evicts entries. Not thread-safe; Store holds the lock.
//
// The process may be killed between any two stores. An entry is filled, then published by one store of its
// index word; it is unpublished, then its version is zeroed, and only then is its space reused. What is kept
// here is rebuilt from the file by recover(). After that the node frees space by its own records, never by
// the file's.
//
// A move between the tiers (tiers.cpp) replaces the entry just as a put does, so a key has one entry at any moment,
// and whatever removes or replaces it does so for both tiers.
#pragma once

#include "fault_point.h"
#include "store/chain.h"
#include "store/eviction.h"

namespace tensorway {

class Table {
 public:
  struct Totals {
    u64 keys, value_bytes, evictions, expirations;
    u64 disk_keys, disk_value_bytes, spills, spills_dropped;
    u64 leaving_bytes;  // of the arena, held by values on their way to the disk
  };
  struct Listed {
    std::string name;
    EntryFields fields;
  };
  // A value whose bytes travel between the arena and the disk while the lock is not held.
  struct Transfer {
    u32 slot;
    u64 version;
    u64 value_at;  // in the record
    Chain record, on_disk;
  };

  // Without a disk, `disk_bytes` is zero.
  Table(const MemoryFile& file, FreeSpace& free, u64 disk_bytes);

  // Adopts each entry that is whole and whose space is free, and unpublishes the rest.
  void recover(bool trusts_stubs);
  // Takes over `extents`, which hold the value, then evicts down to the limits.
  void publish(const Item& item, std::span<const Extent> extents, u64 stamp, u64 expires_ns, u64 now, u64 own_keys);
  // False if there is no such value, or none of the given version.
  bool remove(const Item& item, u64 now, std::optional<u64> version = {});
  // Evicts an expired value, else the least recently used that has no lease. It stops at the newest `own_keys`,
  // which are those of the put that needs the room. With a disk, the value's space comes free only once it is there.
  bool evict_spare(u64 now, u64 own_keys);
  // The same; and failing that, what a slow reader holds, then a leased value, and last the put's own.
  bool evict_any(u64 now, u64 own_keys);
  void remove_expired(u64 now);
  // Frees the replaced values that their readers have finished with.
  void sweep_retired(u64 now);

  // The slot that is published at this place of the index. A key keeps its place, though not its slot.
  std::optional<u32> slot_at(u32 bucket, u8 word) const;
  u32 hash_of(u32 slot) const { return records_[slot].hash; }
  std::optional<Listed> describe(u32 slot) const;
  void remove_slot(u32 slot, u64 now);
  const Totals& totals() const { return totals_; }

  // Gives up on a value that waits for the disk; or on any that is not in memory proper.
  bool drop_waiting();
  bool drop_spilled(u64 now);
  // Finds room on disk for about `bytes` of the waiting values.
  std::vector<Transfer> begin_spills(u64 bytes, u64 now);
  void end_spill(const Transfer& spill, bool written, u64 now);
  // The record is the caller's to provide, and end_fetch() takes it over. False if the value has changed.
  Transfer begin_fetch(const Found& found) const;
  bool end_fetch(const Transfer& fetch, bool read, u64 now, u64 own_keys);
  bool has_disk_copy(u32 slot) const { return !on_disk_.get(slot).empty(); }
  // Keeps spills out of the disk file's unused end, from `offset` on, in place of any earlier such limit.
  void limit_disk(u64 offset);

  // For a clean stop: the slots, most recently used first.
  std::vector<u32> by_recency() const;
  // Finds room on disk for these slots' values, unless they have a copy there. It drops no value that is newer.
  std::vector<Transfer> begin_copies(std::span<const u32> slots, bool may_evict, u64 now);
  void end_copy(const Transfer& copy) { on_disk_.set(copy.slot, copy.on_disk); }
  std::span<const Extent> disk_copy(u32 slot) const { return on_disk_.get(slot); }
  // Publishes a value that an earlier node left on disk, if there is room and its extents are free.
  void adopt_stub(const Listed& value, std::span<const Extent> on_disk, u64 stamp);

 private:
  enum Place : u8 { kNowhere, kInMemory, kWaiting, kWriting, kOnDisk };
  struct Record {
    u64 size;
    u32 hash, bucket;
    u8 word;
    Place place;
  };

  bool adopt(u32 bucket, u8 word, bool trusts_stubs);
  u32 insert(EntryFields fields, std::span<const Extent> extents, u64 stamp, std::optional<u32> old, u64 now);
  void evict_to_limits(u64 now, u64 own_keys);
  void track(u32 slot, const EntryFields& fields, std::span<const Extent> extents, u64 stamp);
  void enter(u32 slot, Place place, u64 stamp);
  void leave(u32 slot);
  void count_passed(const Record& record, int change);
  void unpublish(u32 slot);
  void retire(u32 slot, u64 now);
  bool drop(std::optional<u32> slot, u64& count);
  bool drop_expired(u64 now);
  void untrack(u32 slot);
  void release(u32 slot);

  bool evict(std::optional<u32> slot, u64 now);
  std::optional<Chain> claim_listed_extents(const EntryFields& fields);
  bool publish_stub(Listed value, std::span<const Extent> on_disk, u64 stamp, std::optional<u32> old, u64 now);
  bool drop_disk_copy();
  Chain take_disk_copy(u32 slot);
  std::vector<Transfer> plan_writes(std::span<const u32> slots, u64 bytes);
  bool is_at(const Transfer& transfer, Place place) const;
  u64 stamp_of(u32 slot) const { return std::min<u64>(file_.hint(slot).stamp, file_.shared().last_stamp); }

  const MemoryFile& file_;
  FreeSpace& free_;
  EvictionOrder order_;
  SlotHeap by_expiry_;
  std::vector<Record> records_;
  Chains in_arena_;
  std::vector<u32> free_slots_, retired_;
  Totals totals_{};

  const u64 disk_bytes_;
  FreeSpace disk_free_;
  Extent withheld_{};
  Chains on_disk_;
  EvictionOrder disk_order_;
  // By stamp. A value that was read back keeps its copy while the disk has room, so evicting it again is free.
  SlotHeap waiting_, writing_, copied_;
  u64 stub_bytes_ = 0;
};

}  // namespace tensorway
