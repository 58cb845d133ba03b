// Slots in the order of their keys. Those that arrive in order go in lists, where adding and removing touch two
// neighbours; only the rest pay for a heap. New values always do, and values that are read in the order of their puts.
#pragma once

#include "store/huge_vector.h"
#include "store/slot_heap.h"

namespace tensorway {

class SlotQueue {
  static constexpr u32 kLists = 2, kAbsent = ~u32{0};
  struct Link {
    u64 key = 0;
    u32 previous = 0, next = kAbsent;
  };

 public:
  using Node = SlotHeap::Node;
  // A slot is in one queue at most, so any number of queues share one link for each slot.
  struct Storage {
    Storage(u32 queues, u64 slots) : heads(queues * kLists) { reserve_huge(links, heads + slots); }
    void prefetch(u32 slot) const { __builtin_prefetch(links.data() + heads + slot); }
    const u32 heads;
    std::vector<Link> links;  // each list is a ring through its own head; then comes a link for each slot
    SlotHeap::Places places = std::make_shared<std::vector<u32>>();
  };

  // Every queue of the storage must be made before any is used.
  explicit SlotQueue(Storage& storage)
      : links_(storage.links), heads_(storage.heads), head_(links_.size()), newest_(head_), heap_(storage.places) {
    for (u32 head : {head_, head_ + 1}) links_.push_back({0, head, head});
  }

  bool empty() const { return size() == 0; }
  u64 size() const { return listed_ + heap_.size(); }

  Node top() const {
    u32 first = first_listed();
    bool is_listed = first >= heads_ && (heap_.empty() || links_[first].key < heap_.top().key);
    return is_listed ? Node{links_[first].key, first - heads_} : heap_.top();
  }

  // A slot that is likely to be on top after a few more have gone.
  std::optional<u32> soon() const {
    u32 at = first_listed();
    for (int steps = 0; steps < 6 && at >= heads_; ++steps) at = links_[at].next;
    return at >= heads_ ? std::optional(at - heads_) : std::nullopt;
  }

  void add(u32 slot, u64 key) {
    if (slot + heads_ >= links_.size()) links_.resize(slot + heads_ + 1);
    // A call's keys come with falling stamps, so each goes just before the last. Otherwise, at the end of a list.
    for (u32 next : {newest_, head_, head_ + 1}) {
      u32 previous = links_[next].previous;
      if (key < links_[previous].key || (next >= heads_ && key > links_[next].key)) continue;
      links_[newest_ = slot + heads_] = {key, previous, next};
      links_[previous].next = links_[next].previous = newest_;
      ++listed_;
      return;
    }
    heap_.set(slot, key);
  }

  // The slot must be in this queue.
  void erase(u32 slot) {
    Link& link = links_[slot + heads_];
    if (link.next == kAbsent) return heap_.erase(slot);
    links_[link.previous].next = link.next, links_[link.next].previous = link.previous;
    link.next = kAbsent;
    if (newest_ == slot + heads_) newest_ = head_;
    --listed_;
  }

 private:
  u32 first_listed() const {
    u32 one = links_[head_].next, other = links_[head_ + 1].next;
    return one < heads_ || (other >= heads_ && links_[other].key < links_[one].key) ? other : one;
  }

  std::vector<Link>& links_;
  const u32 heads_, head_;
  u32 newest_;
  u64 listed_ = 0;
  SlotHeap heap_;
};

}  // namespace tensorway
