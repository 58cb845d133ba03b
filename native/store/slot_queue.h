// Slots in the order of their keys. Those that arrive in order go in lists, where adding and removing touch two
// neighbours; only the rest pay for a heap. New values always do, and values that are read in the order of their puts.
#pragma once

#include "store/slot_heap.h"

namespace tensorway {

class SlotQueue {
 public:
  using Node = SlotHeap::Node;

  bool empty() const { return size() == 0; }
  u64 size() const { return listed_ + heap_.size(); }

  Node top() const {
    u32 first = first_listed();
    bool is_listed = first >= kLists && (heap_.empty() || links_[first].key < heap_.top().key);
    return is_listed ? Node{links_[first].key, first - kLists} : heap_.top();
  }

  // A slot that is likely to be on top after a few more have gone.
  std::optional<u32> soon() const {
    u32 at = first_listed();
    for (int steps = 0; steps < 6 && at >= kLists; ++steps) at = links_[at].next;
    return at >= kLists ? std::optional(at - kLists) : std::nullopt;
  }

  // Adds the slot, or changes its key.
  void set(u32 slot, u64 key) {
    erase(slot);
    if (slot + kLists >= links_.size()) links_.resize(slot + kLists + 1);
    // A call's keys come with falling stamps, so each goes just before the last. Otherwise, at the end of a list.
    for (u32 next : {newest_, 0u, 1u}) {
      u32 previous = links_[next].previous;
      if (key < links_[previous].key || (next >= kLists && key > links_[next].key)) continue;
      links_[newest_ = slot + kLists] = {key, previous, next};
      links_[previous].next = links_[next].previous = newest_;
      ++listed_;
      return;
    }
    heap_.set(slot, key);
  }

  void erase(u32 slot) {
    if (slot + kLists >= links_.size() || links_[slot + kLists].next == kAbsent) return heap_.erase(slot);
    Link& link = links_[slot + kLists];
    links_[link.previous].next = link.next, links_[link.next].previous = link.previous;
    link.next = kAbsent;
    if (newest_ == slot + kLists) newest_ = 0;
    --listed_;
  }

 private:
  static constexpr u32 kLists = 2, kAbsent = ~u32{0};
  struct Link {
    u64 key = 0;
    u32 previous = 0, next = kAbsent;
  };

  u32 first_listed() const {
    u32 one = links_[0].next, other = links_[1].next;
    return one < kLists || (other >= kLists && links_[other].key < links_[one].key) ? other : one;
  }

  // Each list is a ring through its own link, at the start. Then comes one link for each slot.
  std::vector<Link> links_{{0, 0, 0}, {0, 1, 1}};
  u32 newest_ = 0;
  u64 listed_ = 0;
  SlotHeap heap_;
};

}  // namespace tensorway
