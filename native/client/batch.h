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
  Counting counting = Counting::kAll;
  u8 pin = 0;  // of a put: see EntryFields
  // Of a put so far: how many keys it has stored, and whether it has waited for room in vain, which it does once.
  u64 stored = 0;
  bool waited_in_vain = false;
  // The caller gave no buffers: allocate() makes them once the sizes are known.
  bool allocates = false;
  // For a put, the position whose value stands for each key, if two are the same; filled on first need.
  std::vector<u32> winners;

  virtual void allocate(std::span<const Item> round) = 0;

  bool is_damaged() const { return std::ranges::count(items, Status::kDamaged, &Item::status) > 0; }

  void mark_write_once() {
    for (Item& item : items) {
      auto header = load<NameHeader>(item.name.data());
      if (header.is_write_once) return;
      header.is_write_once = true;
      std::memcpy(names_.data() + (item.name.data() - names_.data()), &header, sizeof header);
      item.hash = crc32c(item.name.data(), item.name.size());
    }
  }

  // Lets these items be asked about again. Not after a get, whose answers replace the sizes of the buffers.
  void forget(u32 begin, u32 end) {
    for (u32 i = begin; i < end; ++i) items[i].status = Status::kUnavailable;
  }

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
    auto pieces_of = [&](const Item& item) {
      if (item.status != Status::kOk) return std::span<const Span>();
      return std::span(pieces_.data() + first_piece_[item.position], pieces_.data() + first_piece_[item.position + 1]);
    };
    u64 count = 0;
    for (const Item& item : round) count += pieces_of(item).size();
    // With room for one more, which a transport may add.
    std::vector<Span> spans(count + 1);
    Span* next = spans.data();
    for (u32 i = 0; i < round.size(); ++i) {
      for (const Span& piece : pieces_of(round[i])) *next = {piece.data, piece.size, i}, next += piece.size != 0;
    }
    spans.resize(next - spans.data());
    return spans;
  }

 protected:
  friend class Part;
  std::string names_;
  std::vector<Span> pieces_;
  std::vector<u64> first_piece_;  // for each item, and one past the last; empty in a call without values
};

}  // namespace tensorway
