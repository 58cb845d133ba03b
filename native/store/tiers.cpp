// The index writer's moves between memory and disk.
//
// An evicted value stays readable in the arena while it waits and is written. Then a stub replaces it, if it is still
// the same version. Disk space is handed out as the arena's is, so the disk too evicts in order of use, and nothing is
// ever copied within it.
#include "store/index_writer.h"

namespace tensorway {

bool IndexWriter::evict(std::optional<u32> slot, u64 now) {
  if (!slot || !disk_.bytes) return drop(slot);
  if (has_disk_copy(*slot)) {
    auto value = describe(*slot);
    Chain copy = take_disk_copy(*slot);
    if (value && publish_stub(*value, copy, stamp_of(*slot), slot, now)) return true;
    disk_.give(copy);
  } else if (padded(records_[*slot].size) <= disk_.bytes) {
    leave(*slot);
    enter(*slot, kWaiting, stamp_of(*slot));
    return true;
  }
  ++totals_.spills_dropped;
  return drop(slot);
}

bool IndexWriter::drop_waiting() {
  totals_.spills_dropped += !waiting_.empty();
  return drop(waiting_.first());
}

bool IndexWriter::drop_writing() {
  totals_.spills_dropped += !writing_.empty();
  return drop(writing_.first());
}

bool IndexWriter::drop_spilled(u32 pool, u64 now) {
  auto leased = [&](u32 victim) { return drop(order(victim, kDiskTier).oldest_leased(now)); };
  return drop_waiting() || drop_writing() || drop_unleased_stub(kKeys, pool, now) ||
         pools_.from_victims(kKeys, pool, leased);
}

bool IndexWriter::drop_unleased_stub(Resource resource, u32 pool, u64 now) {
  auto from = [&](u32 victim) { return drop(order(victim, kDiskTier).oldest_unleased(now, 0)); };
  return pools_.from_victims(resource, pool, from) || from(pool);
}

bool IndexWriter::shrink_disk(u32 pool, u64 now) {
  auto leased = [&](u32 victim) { return drop(order(victim, kDiskTier).oldest_leased(now)); };
  return drop_disk_copy() || drop_unleased_stub(kDisk, pool, now) || pools_.from_victims(kDisk, pool, leased) ||
         leased(pool);
}

std::vector<IndexWriter::Transfer> IndexWriter::begin_spills(u64 wanted, u64 now) {
  constexpr u64 kMaxValues = 4096;
  const u64 usable = disk_.usable_bytes();
  std::vector<u32> slots;
  u64 bytes = 0;
  while (drop_expired(now)) {
  }
  while (!waiting_.empty() && slots.size() < kMaxValues) {
    auto [stamp, slot] = waiting_.top();
    u64 size = padded(records_[slot].size);
    if (!slots.empty() && bytes + size > std::min(wanted, usable)) break;
    if (size > usable) {
      drop_waiting();
      continue;
    }
    leave(slot);
    enter(slot, kWriting, stamp);
    slots.push_back(slot);
    bytes += size;
  }
  // The slack lets holes merge, which keeps the writes large.
  u32 pool = slots.empty() ? Pools::kCommon : pool_at(slots[0]);
  while (bytes && !disk_.free.has_room(bytes, usable / 32) &&
         (drop_disk_copy() || drop_unleased_stub(kDisk, pool, now))) {
  }
  while (bytes && !disk_.free.has_room(bytes, 0)) {
    if (shrink_disk(pool_at(slots.back()), now)) continue;
    // The rest of the disk is pinned, or other pools' share.
    bytes -= padded(records_[slots.back()].size), ++totals_.spills_dropped;
    drop(slots.back());
    slots.pop_back();
  }
  return plan_writes(slots, bytes);
}

std::vector<IndexWriter::Transfer> IndexWriter::plan_writes(std::span<const u32> slots, u64 bytes) {
  std::vector<Transfer> writes;
  ChainCutter room(disk_.free, bytes ? disk_.free.take(bytes) : Chain());
  for (u32 slot : slots) {
    auto record = in_arena_.get(slot), on_disk = room.cut(padded(records_[slot].size));
    u64 size = records_[slot].size, value_at = in_arena_.bytes(slot) - padded(size);
    // Whole lines are written, and the rest of the last still holds some earlier value, perhaps a deleted one.
    std::memset(file_.arena() + record.back().end() - (padded(size) - size), 0, padded(size) - size);
    writes.push_back({slot, file_.entry(slot).version, value_at, Chain(record.begin(), record.end()),
                      Chain(on_disk.begin(), on_disk.end())});
  }
  return writes;
}

void IndexWriter::end_spill(const Transfer& spill, bool written, u64 now) {
  bool is_wanted = is_at(spill, kWriting);
  auto value = is_wanted && written ? describe(spill.slot) : std::nullopt;
  if (value && publish_stub(*value, spill.on_disk, stamp_of(spill.slot), spill.slot, now)) {
    ++totals_.spills;
  } else {
    disk_.give(spill.on_disk);
    if (is_wanted) ++totals_.spills_dropped, drop(spill.slot);
  }
  evict_to_limits(now, {});
}

// Takes over `on_disk`, unless it fails. It uses the value's name as its buffer.
bool IndexWriter::publish_stub(Listed& value, std::span<const Extent> on_disk, u64 stamp, std::optional<u32> old,
                               u64 now) {
  // Long keys must not crowd the values out of memory.
  const Shape& shape = file_.shape;
  u64 spare = shape.arena_bytes - std::min(shape.arena_bytes, shape.memory_bytes / 8 * 9);
  u64 budget = value.fields.pin ? shape.arena_bytes : std::max(shape.arena_bytes / 8, spare / 4 * 3);
  u64 bytes = record_bytes(value.name.size(), on_disk.size_bytes());
  while (old && stub_bytes_ + bytes > budget && drop_unleased_stub(kKeys, pool_at(*old), now)) {
  }
  if (stub_bytes_ + bytes > budget || !free_.has_room(bytes, 0) ||
      totals_.keys + retired_.size() + !old > shape.max_keys) {
    return false;
  }
  u32 space = old ? namespace_at(*old) : pools_.intern(namespace_of(value.name));
  Chain stub = take_linked(file_, free_, bytes);
  value.name.resize(padded(value.name.size()));
  if (!on_disk.empty()) value.name.append(reinterpret_cast<const char*>(on_disk.data()), on_disk.size_bytes());
  write_to_chain(file_, stub, value.name);
  fault_point("spill.stub_written");
  value.fields.tier = kDiskTier, value.fields.disk_extents = on_disk.size();
  // A slow reader's hold would keep the old slot, and there may be no other to spare.
  if (old && totals_.keys + retired_.size() == shape.max_keys) file_.hint(*old).reading_until = 0;
  on_disk_.set(insert(value.fields, space, stub, stamp, old, now), on_disk);
  return true;
}

bool IndexWriter::drop_if_unreadable(u32 slot) {
  return !is_pinned(slot) && !pools_.admits(pool_at(slot), records_[slot].amount(), false, {}) && drop(slot);
}

IndexWriter::Transfer IndexWriter::begin_fetch(const Found& found) const {
  auto on_disk = on_disk_.get(found.slot);
  return {found.slot, found.version, padded(found.fields.name_bytes), {}, Chain(on_disk.begin(), on_disk.end())};
}

bool IndexWriter::end_fetch(const Transfer& fetch, bool read, u64 now, u64 own_keys) {
  bool is_wanted = is_at(fetch, kOnDisk);
  auto value = is_wanted && read ? describe(fetch.slot) : std::nullopt;
  if (!value) {
    give_chain(free_, fetch.record);
    if (is_wanted) remove_slot(fetch.slot, now);
    return false;
  }
  write_to_chain(file_, fetch.record, value->name);
  value->fields.tier = kMemoryTier, value->fields.disk_extents = 0;
  Chain copy = take_disk_copy(fetch.slot);
  u64 stamp = file_.shared().last_stamp.fetch_add(1) + 1;
  u32 slot = insert(value->fields, namespace_at(fetch.slot), fetch.record, stamp, fetch.slot, now);
  on_disk_.set(slot, copy);
  if (!copy.empty()) copied_.set(slot, stamp);
  evict_to_limits(now, {pool_at(slot), own_keys});
  return true;
}

bool IndexWriter::is_at(const Transfer& transfer, Place place) const {
  return records_[transfer.slot].place == place && file_.entry(transfer.slot).version == transfer.version;
}

Chain IndexWriter::take_disk_copy(u32 slot) {
  auto held = on_disk_.get(slot);
  Chain chain(held.begin(), held.end());
  on_disk_.erase(slot);
  copied_.erase(slot);
  return chain;
}

bool IndexWriter::drop_disk_copy() {
  if (copied_.empty()) return false;
  disk_.give(take_disk_copy(copied_.top().slot));
  return true;
}

u8 IndexWriter::worth_of(u32 slot) const {
  return is_pinned(slot) ? 2 : pool_at(slot) != Pools::kCommon && records_[slot].place == kInMemory;
}

std::vector<u32> IndexWriter::by_worth() const {
  struct Rank {
    u64 age;
    u32 slot;
    u8 worth;
  };
  std::vector<Rank> ranks;
  reserve_huge(ranks, totals_.keys);
  for (u32 slot = 0; slot < records_.size(); ++slot) {
    if (records_[slot].place) ranks.push_back({~stamp_of(slot), slot, worth_of(slot)});
  }
  std::ranges::sort(ranks, [](Rank a, Rank b) { return a.worth != b.worth ? a.worth > b.worth : a.age < b.age; });
  std::vector<u32> slots(ranks.size());
  std::ranges::transform(ranks, slots.begin(), &Rank::slot);
  return slots;
}

std::vector<IndexWriter::Transfer> IndexWriter::begin_copies(std::span<const u32> wanted, bool may_evict, u64 now) {
  std::vector<u32> slots;
  u64 bytes = 0;
  for (u64 i = 0; i < wanted.size(); ++i) {
    if (i + 16 < wanted.size()) prefetch_slot(wanted[i + 16]);
    u32 slot = wanted[i];
    u64 size = padded(records_[slot].size);
    if (!records_[slot].place || has_disk_copy(slot) || size == 0 || bytes + size > disk_.usable_bytes()) continue;
    auto from = [&](u32 pool) {
      auto oldest = order(pool, kDiskTier).oldest_unleased(now, 0);
      return oldest && (worth_of(slot) || stamp_of(*oldest) <= stamp_of(slot)) && drop(oldest);
    };
    while (may_evict && !disk_.free.has_room(bytes + size, 0) &&
           (pools_.from_victims(kDisk, pool_at(slot), from) || from(pool_at(slot)))) {
    }
    if (disk_.free.has_room(bytes + size, 0)) slots.push_back(slot), bytes += size;
  }
  return plan_writes(slots, bytes);
}

void IndexWriter::end_copy(const Transfer& copy, bool written) {
  written ? on_disk_.set(copy.slot, copy.on_disk) : disk_.give(copy.on_disk);
}

}  // namespace tensorway
