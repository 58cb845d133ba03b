// Which value goes next. Readers only write hints, and the order catches up when a value is about to go, so LRU
// costs a read nothing but a store.
#pragma once

#include "store/index.h"
#include "store/slot_queue.h"

namespace tensorway {

// How long one request may spend on work that others left for it.
constexpr u64 kMaxChore = 100 * kMillisecond;

class EvictionOrder {
 public:
  struct Storage {
    Storage(u32 orders, u64 slots) : queues(2 * orders, slots) {}
    SlotQueue::Storage queues;
    SlotHeap::Places leases = std::make_shared<std::vector<u32>>();
  };

  EvictionOrder(const MemoryFile& file, Storage& storage)
      : file_(file), unleased_(storage.queues), leased_(storage.queues), by_lease_end_(storage.leases) {}

  void add(u32 slot, u64 stamp) { unleased_.add(slot, stamp); }

  void remove(u32 slot) {
    if (!by_lease_end_.contains(slot)) return unleased_.erase(slot);
    leased_.erase(slot), by_lease_end_.erase(slot);
  }

  // The least recently used slot without a lease, unless no more than `spared` of those are left.
  std::optional<u32> oldest_unleased(u64 now, u64 spared) {
    while (!by_lease_end_.empty() && by_lease_end_.top().key <= now) {
      u32 slot = by_lease_end_.top().slot;
      remove(slot);
      add(slot, 0);
    }
    while (unleased_.size() > spared) {
      auto [stamp, slot] = oldest(unleased_, now);
      u64 leased_until = file_.hint(slot).leased_until;
      if (leased_until <= now || leased_until - now > 2 * kMaxLease) return slot;
      unleased_.erase(slot);
      leased_.add(slot, stamp);
      by_lease_end_.set(slot, leased_until);
    }
    return {};
  }

  std::optional<u32> soon() const { return unleased_.soon(); }

  std::optional<u32> oldest_leased(u64 now) {
    return leased_.empty() ? std::nullopt : std::optional(oldest(leased_, now).slot);
  }

 private:
  SlotHeap::Node oldest(SlotQueue& queue, u64 now) {
    SlotHeap::Node oldest_seen{~u64{0}};
    for (u64 steps = 1;; ++steps) {
      auto [known, slot] = queue.top();
      u64 stamp = file_.hint(slot).stamp;
      // A hint from the far future is damage, and would keep its value for ever.
      if (stamp <= known || stamp > file_.shared().last_stamp) return queue.top();
      queue.erase(slot), queue.add(slot, stamp);
      if (stamp <= oldest_seen.key) oldest_seen = {stamp, slot};
      // After millions of reads, catching up would hold every writer up for seconds. A sample does meanwhile.
      if (steps % 64 == 0 && wall_ns() - now > kMaxChore) return oldest_seen;
    }
  }

  const MemoryFile& file_;
  SlotQueue unleased_, leased_;  // by the last stamp seen; a lease is noticed when its slot is about to go
  SlotHeap by_lease_end_;
};

}  // namespace tensorway
