// A min-heap of index slots, from which any slot can be removed.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "base.h"

namespace tensorway {

class SlotHeap {
 public:
  struct Node {
    u64 key;
    u32 slot;
  };

  // Where each slot is. Heaps that never hold the same slot at once may share this.
  using Places = std::shared_ptr<std::vector<u32>>;
  explicit SlotHeap(Places places = std::make_shared<std::vector<u32>>())
      : shared_(std::move(places)), places_(*shared_) {}

  bool contains(u32 slot) const { return slot < places_.size() && places_[slot] != kAbsent; }
  bool empty() const { return nodes_.empty(); }
  u64 size() const { return nodes_.size(); }
  Node top() const { return nodes_.front(); }
  std::optional<u32> first() const { return empty() ? std::nullopt : std::optional(top().slot); }

  // Adds the slot, or changes its key.
  void set(u32 slot, u64 key) {
    if (slot >= places_.size()) places_.resize(slot + 1, kAbsent);
    if (places_[slot] == kAbsent) {
      places_[slot] = nodes_.size();
      nodes_.emplace_back();
    }
    sift(places_[slot], {key, slot});
  }

  void erase(u32 slot) {
    if (!contains(slot)) return;
    Node last = nodes_.back();
    nodes_.pop_back();
    if (last.slot != slot) sift(places_[slot], last);
    places_[slot] = kAbsent;
  }

 private:
  static constexpr u32 kAbsent = ~u32{0};
  static constexpr u64 kFanOut = 4;

  void sift(u64 at, Node node) {
    for (u64 parent; at > 0 && node.key < nodes_[parent = (at - 1) / kFanOut].key; at = parent) {
      place(at, nodes_[parent]);
    }
    for (u64 first; (first = at * kFanOut + 1) < size();) {
      u64 least = first, least_key = nodes_[first].key;
      for (u64 child = first + 1; child < std::min(first + kFanOut, size()); ++child) {
        // Arithmetic, since a branch here is mispredicted half the time.
        least += (child - least) * (nodes_[child].key < least_key);
        least_key = std::min(least_key, nodes_[child].key);
      }
      if (least_key >= node.key) break;
      place(at, nodes_[least]);
      at = least;
    }
    place(at, node);
  }

  void place(u64 at, Node node) {
    nodes_[at] = node;
    places_[node.slot] = at;
  }

  std::vector<Node> nodes_;
  Places shared_;
  std::vector<u32>& places_;
};

}  // namespace tensorway
