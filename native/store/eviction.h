// Which value goes next. Readers only write hints, and the order catches up when a value is about to go, so
// it is exact LRU at no cost to a read.
#pragma once

#include "store/index.h"
#include "store/slot_heap.h"

namespace tensorway {

// How long one request may spend on work that others left for it.
constexpr u64 kMaxChore = 100 * kMillisecond;

class EvictionOrder {
 public:
  explicit EvictionOrder(const MemoryFile& file) : file_(file) {}

  void add(u32 slot, u64 stamp, u64 expires_ns) {
    by_use_.set(slot, stamp);
    if (expires_ns) by_expiry_.set(slot, expires_ns);
  }

  void remove(u32 slot) {
    by_use_.erase(slot);
    by_lease_.erase(slot);
    by_expiry_.erase(slot);
  }

  std::optional<u32> expired(u64 now) const {
    if (by_expiry_.empty() || by_expiry_.top().key > now) return {};
    return by_expiry_.top().slot;
  }

  // The least recently used slot without a lease. Leased ones go before any that is stamped above `floor`,
  // which is the put that needs the room.
  std::optional<u32> victim(u64 now, u64 floor) {
    while (!by_lease_.empty() && by_lease_.top().key <= now) {
      u32 slot = by_lease_.top().slot;
      by_lease_.erase(slot);
      by_use_.set(slot, 0);
    }
    constexpr u64 kNone = ~u64{0};
    SlotHeap::Node oldest_seen{kNone};
    for (u64 steps = 1; !by_use_.empty(); ++steps) {
      // After millions of reads, catching up would hold every writer up for seconds. A sample does meanwhile.
      if (steps % 64 == 0 && oldest_seen.key != kNone && wall_ns() - now > kMaxChore) return oldest_seen.slot;
      auto [known, slot] = by_use_.top();
      u64 stamp = file_.hint(slot).stamp, leased_until = file_.hint(slot).leased_until;
      // A hint from the future is damage, and would keep its value for ever.
      if (leased_until > now && leased_until - now < 2 * kMaxLease) {
        by_use_.erase(slot);
        by_lease_.set(slot, leased_until);
      } else if (stamp > known && stamp <= file_.shared().last_stamp) {
        by_use_.set(slot, stamp);
        if (stamp < oldest_seen.key) oldest_seen = {stamp, slot};
      } else {
        break;
      }
    }
    if (!by_use_.empty() && (by_use_.top().key <= floor || by_lease_.empty())) return by_use_.top().slot;
    if (!by_lease_.empty()) return by_lease_.top().slot;
    return {};
  }

 private:
  const MemoryFile& file_;
  SlotHeap by_use_, by_lease_, by_expiry_;
};

}  // namespace tensorway
