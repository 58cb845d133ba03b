#include "client/part.h"

namespace tensorway {

std::vector<std::unique_ptr<Part>> Part::split(Batch& whole, u32 begin, u32 end, const Placement& placement,
                                               u64 revision, bool is_put) {
  // A part cannot see that another range has put the same key.
  if (is_put && whole.winners.empty() && end - begin < whole.items.size()) whole.find_winners(~u64{0});
  std::vector<std::unique_ptr<Part>> parts;
  std::vector<Part*> by_owner(placement.size());
  const u64 likely_keys = (end - begin) * 5 / 4 / placement.size() + 1;
  for (u32 i = begin; i < end; ++i) {
    const Item& item = whole.items[i];
    if (item.status != Status::kUnavailable) continue;
    u32 owner = placement.owner(item.hash);
    Part*& part = by_owner[owner];
    if (!part) {
      part = parts.emplace_back(std::make_unique<Part>(whole, owner)).get();
      part->items.reserve(likely_keys), part->origins_.reserve(likely_keys);
      part->pieces_.reserve(likely_keys), part->first_piece_.reserve(likely_keys + 1);
      part->first_piece_.push_back(0);
    }
    if (!whole.winners.empty() && whole.winners[i] != i) {
      part->outranked_.push_back(i);
      continue;
    }
    part->items.emplace_back(item).position = part->origins_.size();
    part->origins_.push_back(i);
    if (whole.first_piece_.empty()) continue;
    auto pieces = whole.pieces_.begin();
    part->pieces_.insert(part->pieces_.end(), pieces + whole.first_piece_[i], pieces + whole.first_piece_[i + 1]);
    part->first_piece_.push_back(part->pieces_.size());
  }
  for (auto& part : parts) {
    part->stamps.keys = part->items.size(), part->allocates = whole.allocates, part->revision = revision;
  }
  return parts;
}

void Part::allocate(std::span<const Item> round) {
  std::vector<Item> in_whole(round.begin(), round.end());
  for (Item& item : in_whole) item.position = origins_[item.position];
  whole_.allocate(in_whole);
  for (const Item& item : round) pieces_[item.position] = whole_.pieces_[origins_[item.position]];
}

void Part::merge() {
  for (const Item& item : items) {
    Item& original = whole_.items[origins_[item.position]];
    if (item.status != Status::kUnavailable) original.status = item.status, original.size = item.size;
  }
  for (u32 i : outranked_) whole_.items[i].status = whole_.items[whole_.winners[i]].status;
}

}  // namespace tensorway
