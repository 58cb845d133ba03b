#include "client/part.h"

namespace tensorway {
namespace {

// From the best answer to none.
int rank(Status status) {
  constexpr Status kOrder[] = {Status::kOk, Status::kSizeMismatch, Status::kNoSpace, Status::kMiss};
  return std::ranges::find(kOrder, status) - kOrder;
}

bool is_wanted(const Item& item) { return rank(item.status) >= rank(Status::kMiss); }

}  // namespace

Part::Part(Batch& whole, u32 member, u64 likely_keys) : member(member), whole_(whole) {
  allocates = whole.allocates, revision = whole.revision, counting = whole.counting, pin = whole.pin;
  items.reserve(likely_keys), origins_.reserve(likely_keys);
  pieces_.reserve(likely_keys), first_piece_.reserve(likely_keys + 1);
  first_piece_.push_back(0);
}

template <class Members>
Part::Parts Part::split(Range range, u32 likely_parts, Members members_of) {
  Batch& whole = range.whole;
  Parts parts;
  std::vector<Part*> by_member(likely_parts);
  const u64 likely_keys = (range.end - range.begin) * 5 / 4 / likely_parts + 1;
  for (u32 i = range.begin; i < range.end; ++i) {
    for (u32 member : members_of(whole.items[i])) {
      if (member >= by_member.size()) by_member.resize(member + 1);
      Part*& part = by_member[member];
      if (!part) part = parts.emplace_back(std::make_unique<Part>(whole, member, likely_keys)).get();
      part->add(i);
    }
  }
  return parts;
}

void Part::add(u32 position) {
  if (!whole_.winners.empty() && whole_.winners[position] != position) return outranked_.push_back(position);
  Item& item = items.emplace_back(whole_.items[position]);
  item.position = origins_.size(), item.status = Status::kUnavailable;
  origins_.push_back(position), ++stamps.keys;
  if (whole_.first_piece_.empty()) return;
  auto pieces = whole_.pieces_.begin();
  pieces_.insert(pieces_.end(), pieces + whole_.first_piece_[position], pieces + whole_.first_piece_[position + 1]);
  first_piece_.push_back(pieces_.size());
}

Part::Parts Part::by_owner(Range range, const Placement& placement, bool is_put) {
  Batch& whole = range.whole;
  // A part cannot see that another range has put the same key.
  if (is_put && whole.winners.empty() && range.end - range.begin < whole.items.size()) whole.find_winners(~u64{0});
  u32 owner;
  return split(range, placement.size(), [&](const Item& item) {
    if (item.status != Status::kUnavailable) return std::span<u32>();
    return owner = placement.owner(item.hash), std::span(&owner, 1);
  });
}

Part::Parts Part::along_order(Range range, const Placement& placement, std::span<const u32> down, u32 first, u32 last) {
  std::optional<u32> ordered;  // Neighbours in a chain share their order.
  std::vector<u32> order;
  return split(range, placement.size(), [&](const Item& item) {
    if (!is_wanted(item)) return std::span<u32>();
    if (u32 hash = placement_hash(item); hash != ordered) placement.order(*(ordered = hash), down, last, order);
    return std::span(order).subspan(std::min<u64>(first, order.size()));
  });
}

Part::Parts Part::among(Range range, std::span<const u32> members) {
  return split(range, 1, [&](const Item& item) { return members.first(is_wanted(item) ? members.size() : 0); });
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
    if (rank(item.status) >= rank(original.status)) continue;
    original.status = item.status;
    // After a miss, another member may be asked to fill the same buffer.
    if (item.status != Status::kMiss) original.size = item.size;
  }
  for (u32 i : outranked_) whole_.items[i].status = whole_.items[whole_.winners[i]].status;
}

void Part::merge_misses() {
  for (const Item& item : items) {
    Item& original = whole_.items[origins_[item.position]];
    if (item.status == Status::kMiss && is_wanted(original)) original.status = Status::kMiss;
  }
}

std::unique_ptr<Part> Part::found(u32 end) const {
  auto part = std::make_unique<Part>(whole_, member, 0);
  part->revision = revision;
  for (const Item& item : items) {
    u32 position = origins_[item.position];
    if (item.status == Status::kOk && position < end && is_wanted(whole_.items[position])) part->add(position);
  }
  return part;
}

}  // namespace tensorway
