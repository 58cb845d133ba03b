// The index's only writer: publishes, replaces and evicts entries. Not thread-safe; CacheStore holds the lock.
//
// The process may be killed between any two stores. An entry is filled, then published by one store of its
// index word; it is unpublished, then its version is zeroed, and only then is its space reused. What is kept
// here is rebuilt from the file by recover(). After that the node frees space by its own records, never by
// the file's.
//
// A move between the tiers (tiers.cpp) replaces the entry just as a put does, so a key has one entry at any moment,
// and whatever removes or replaces it does so for both tiers. A pinned value is in no eviction order, so it goes to the
// disk only at a clean stop.
#pragma once

#include "fault_point.h"
#include "store/disk_space.h"
#include "store/eviction.h"
#include "store/pools.h"

namespace tensorway {

// Whom room is made for.
struct Claimant {
  u32 pool = Pools::kCommon;
  u64 own_keys = 0;  // the pool's newest, which belong to the put that needs the room
};

class IndexWriter {
 public:
  struct Totals {
    u64 keys, value_bytes, evictions, expirations, pinned_keys, pinned_bytes;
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
  struct Terms {
    u64 stamp, expires_ns;
    u8 pin;
  };

  IndexWriter(const MemoryFile& file, FreeSpace& free, DiskSpace& disk, Pools& pools);

  // Whether the item's pool can keep it.
  bool admits(const Item& item, u8 pin) const;
  // Whether it is a write-once key that is here, with this pin or a larger one.
  bool holds(const Item& item, u32 pin) const;
  // Takes over `extents`, which hold the value, then evicts down to the limits.
  void publish(const Item& item, std::span<const Extent> extents, const Terms& terms, u64 now, u64 own_keys);
  // False if there is no such value, or none of the given version.
  bool remove(const Item& item, u64 now, std::optional<u64> version = {});
  // Evicts an expired value, else the least recently used that has no lease, from a pool that should give way. It
  // spares the claimant's own keys. With a disk, the value's space comes free only once it is there.
  bool evict_spare(u64 now, Claimant claimant);
  // The same; and failing that, whatever evict_from() finds in those pools, and last in the claimant's.
  bool evict_any(u64 now, Claimant claimant);
  // Evicts a spare value of this pool; else what a slow reader holds, then a leased value, and last an own key.
  bool evict_from(u32 pool, u64 now, Claimant claimant);
  void remove_expired(u64 now);
  // Damage hides a value from deletes, and a pinned one is never evicted. Returns how many it has dropped.
  u64 drop_damaged_pins();
  // Frees the replaced values that their readers have finished with.
  void sweep_retired(u64 now);

  // The slot that is published at this place of the index. A key keeps its place, though not its slot.
  std::optional<u32> slot_at(u32 bucket, u8 word) const;
  // These load what a pass over many slots will soon need. The second reads what the first has loaded.
  void prefetch_slot(u32 slot) const;
  void prefetch_name(u32 slot) const;
  u32 slots() const { return records_.size(); }
  // Zero for a slot that is not in use.
  u16 name_bytes(u32 slot) const { return records_[slot].place ? records_[slot].name_bytes : 0; }
  u32 hash_of(u32 slot) const { return records_[slot].hash; }
  u32 namespace_at(u32 slot) const { return records_[slot].space; }
  u32 pool_at(u32 slot) const { return pools_.space(records_[slot].space).pool; }
  bool is_pinned(u32 slot) const { return records_[slot].is_pinned; }
  bool is_write_once(u32 slot) const { return records_[slot].is_write_once; }
  std::optional<Listed> describe(u32 slot) const;
  void remove_slot(u32 slot, u64 now);
  const Totals& totals() const { return totals_; }

  // tiers.cpp

  // Gives up on a value that waits for the disk; or on any that is not in memory proper.
  bool drop_waiting();
  bool drop_spilled(u32 pool, u64 now);
  // Finds room on disk for about `bytes` of the waiting values.
  std::vector<Transfer> begin_spills(u64 bytes, u64 now);
  void end_spill(const Transfer& spill, bool written, u64 now);
  u64 spills_under_way() const { return writing_.size(); }
  // Drops a value on disk for which pins and quotas have left no room in memory, since no get could ever read it.
  bool drop_if_unreadable(u32 slot);
  // The record is the caller's to provide, and end_fetch() takes it over. False if the value has changed.
  Transfer begin_fetch(const Found& found) const;
  bool end_fetch(const Transfer& fetch, bool read, u64 now, u64 own_keys);
  bool has_disk_copy(u32 slot) const { return !on_disk_.get(slot).empty(); }
  std::span<const Extent> disk_copy(u32 slot) const { return on_disk_.get(slot); }
  // Frees some room on disk for this pool, by the usual order.
  bool shrink_disk(u32 pool, u64 now);

  // For a clean stop: the pinned slots, then those in memory under a quota, then the rest; each by recency.
  std::vector<u32> by_worth() const;
  // Finds room on disk for these slots' values, unless they have a copy there. It drops no value that is worth more.
  std::vector<Transfer> begin_copies(std::span<const u32> slots, bool may_evict, u64 now);
  void end_copy(const Transfer& copy, bool written);

  // recovery.cpp

  // Adopts each entry that is whole and whose space is free, and unpublishes the rest.
  void recover(bool trusts_stubs);
  // Publishes a value that an earlier node left on disk, if there is room. Call claim_stubs() after the last.
  void adopt_stub(Listed& value, std::span<const Extent> on_disk, u64 stamp);
  // Takes the adopted stubs' room on disk, and drops those whose room is not theirs alone.
  void claim_stubs();

 private:
  enum Place : u8 { kNowhere, kInMemory, kWaiting, kWriting, kOnDisk };
  struct Record {
    u64 size;
    u32 hash, bucket, space;
    u16 name_bytes;
    u8 word;
    Place place : 3;
    bool is_pinned : 1, is_write_once : 1;

    Amount amount() const { return {1, size, record_bytes(name_bytes, size)}; }
  };

  u32 insert(EntryFields& fields, u32 space, std::span<const Extent> extents, u64 stamp, std::optional<u32> old,
             u64 now);
  void evict_to_limits(u64 now, Claimant claimant);
  bool evict_key(u64 now, Claimant claimant);
  bool evict_unleased(u32 pool, u64 now, Claimant claimant);
  void track(u32 slot, const EntryFields& fields, u64 stamp);
  void count_key(const Record& record, int sign);
  void enter(u32 slot, Place place, u64 stamp);
  void leave(u32 slot);
  void count_place(u32 slot, int sign);
  void count_passed(const Record& record, int change);
  void unpublish(u32 slot);
  void retire(u32 slot, u64 now);
  bool drop(std::optional<u32> slot);
  void discard(u32 slot);
  bool drop_expired(u64 now);
  void untrack(u32 slot);
  void release(u32 slot);
  EvictionOrder& order(u32 pool, Tier tier) { return orders_[pool * kTiers + tier]; }

  bool evict(std::optional<u32> slot, u64 now);
  bool drop_writing();
  bool drop_unleased_stub(Resource resource, u32 pool, u64 now);
  bool publish_stub(Listed& value, std::span<const Extent> on_disk, u64 stamp, std::optional<u32> old, u64 now);
  bool drop_disk_copy();
  Chain take_disk_copy(u32 slot);
  std::vector<Transfer> plan_writes(std::span<const u32> slots, u64 bytes);
  bool is_at(const Transfer& transfer, Place place) const;
  u8 worth_of(u32 slot) const;
  u64 stamp_of(u32 slot) const { return std::min<u64>(file_.hint(slot).stamp, file_.shared().last_stamp); }

  void find_published();
  bool read_entry(u32 slot, bool trusts_stubs, Chain& scratch, std::string& bytes);
  void claim_disk_room(std::vector<bool>& refused);

  const MemoryFile& file_;
  FreeSpace& free_;
  Pools& pools_;
  EvictionOrder::Storage order_storage_;
  std::vector<EvictionOrder> orders_;
  SlotHeap by_expiry_;
  std::vector<Record> records_;
  Chains in_arena_;
  std::vector<u32> free_slots_, retired_;
  Totals totals_{};

  DiskSpace& disk_;
  Chains on_disk_;
  // By stamp. A value that was read back keeps its copy while the disk has room, so evicting it again is free.
  SlotHeap waiting_, writing_, copied_;
  u64 stub_bytes_ = 0;
};

}  // namespace tensorway
