// One call's keys, buffers and results. Every item is kUnavailable until something answers it, so a call that
// fails half-way has the right results, and can be tried again for the rest.
#pragma once

#include <string>
#include <unordered_map>

#include "store/index.h"

namespace tensorway {

class Batch {
 public:
  virtual ~Batch() = default;

  std::vector<Item> items;
  Stamps stamps;
  u64 revision = 0;  // of the membership by which its keys were placed
  // Of a put so far: how many keys it has stored, and whether it has waited for room in vain, which it does once.
  u64 stored = 0;
  bool waited_in_vain = false;
  // The caller gave no buffers: allocate() makes them once the sizes are known.
  bool allocates = false;
  // For a put, the position whose value stands for each key, if two are the same; filled on first need.
  std::vector<u32> winners;

  virtual void allocate(std::span<const Item> round) = 0;

  bool is_damaged() const { return std::ranges::count(items, Status::kDamaged, &Item::status) > 0; }

  // A value that is too large to store replaces nothing.
  void find_winners(u64 max_value_bytes) {
    std::unordered_map<std::string_view, u32> last;
    winners.resize(items.size());
    for (u32 i = items.size(); i--;) {
      winners[i] = items[i].size > max_value_bytes ? i : last.try_emplace(items[i].name, i).first->second;
    }
  }

  // The caller's memory for the items of `round` that are kOk.
  std::vector<Span> spans_of(std::span<const Item> round) const {
    std::vector<Span> spans;
    spans.reserve(round.size() + 1);
    for (u32 i = 0; i < round.size(); ++i) {
      if (round[i].status != Status::kOk) continue;
      for (u64 piece = first_piece_[round[i].position]; piece < first_piece_[round[i].position + 1]; ++piece) {
        if (pieces_[piece].size) spans.push_back({pieces_[piece].data, pieces_[piece].size, i});
      }
    }
    return spans;
  }

 protected:
  friend class Part;
  std::string names_;
  std::vector<Span> pieces_;
  std::vector<u64> first_piece_;  // for each item, and one past the last; empty in a call without values
};

}  // namespace tensorway
