// The table's moves between memory and disk.
//
// An evicted value stays readable in the arena while it waits and is written. Then a stub replaces it, if it is still
// the same version. Disk space is handed out as the arena's is, so the disk too evicts in order of use, and nothing is
// ever copied within it.
#include "store/table.h"

namespace tensorway {
namespace {

bool adds_up(std::span<const Extent> chain, u64 bytes) {
  for (const Extent& extent : chain) {
    if (extent.length == 0 || extent.length > bytes || (extent.offset | extent.length) % kLineBytes) return false;
    bytes -= extent.length;
  }
  return bytes == 0;
}

}  // namespace

bool Table::evict(std::optional<u32> slot, u64 now) {
  if (!slot || !disk_bytes_) return drop(slot, totals_.evictions);
  if (has_disk_copy(*slot)) {
    auto value = describe(*slot);
    if (value && publish_stub(*value, take_disk_copy(*slot), stamp_of(*slot), slot, now)) return true;
  } else if (padded(records_[*slot].size) <= disk_bytes_) {
    leave(*slot);
    enter(*slot, kWaiting, stamp_of(*slot));
    return true;
  }
  ++totals_.spills_dropped;
  return drop(slot, totals_.evictions);
}

bool Table::drop_waiting() {
  totals_.spills_dropped += !waiting_.empty();
  return drop(waiting_.first(), totals_.evictions);
}

bool Table::drop_spilled(u64 now) {
  if (drop_waiting()) return true;
  totals_.spills_dropped += !writing_.empty();
  return drop(writing_.first(), totals_.evictions) || drop(disk_order_.oldest_unleased(now, 0), totals_.evictions) ||
         drop(disk_order_.oldest_leased(now), totals_.evictions);
}

std::vector<Table::Transfer> Table::begin_spills(u64 wanted, u64 now) {
  constexpr u64 kMaxValues = 4096;
  const u64 usable = disk_bytes_ - withheld_.length;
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
  while (bytes && !disk_free_.has_room(bytes, usable / 32) &&
         (drop_disk_copy() || drop(disk_order_.oldest_unleased(now, 0), totals_.evictions))) {
  }
  while (bytes && !disk_free_.has_room(bytes, 0) && drop(disk_order_.oldest_leased(now), totals_.evictions)) {
  }
  return plan_writes(slots, bytes);
}

std::vector<Table::Transfer> Table::plan_writes(std::span<const u32> slots, u64 bytes) {
  std::vector<Transfer> writes;
  ChainCutter room(disk_free_, bytes ? disk_free_.take(bytes) : Chain());
  for (u32 slot : slots) {
    auto record = in_arena_.get(slot), on_disk = room.cut(padded(records_[slot].size));
    u64 value_at = in_arena_.bytes(slot) - padded(records_[slot].size);
    writes.push_back({slot, file_.entry(slot).version, value_at, Chain(record.begin(), record.end()),
                      Chain(on_disk.begin(), on_disk.end())});
  }
  return writes;
}

void Table::end_spill(const Transfer& spill, bool written, u64 now) {
  bool is_wanted = is_at(spill, kWriting);
  auto value = is_wanted && written ? describe(spill.slot) : std::nullopt;
  if (!value) give_chain(disk_free_, spill.on_disk);
  if (value && publish_stub(*value, spill.on_disk, stamp_of(spill.slot), spill.slot, now)) {
    ++totals_.spills;
  } else if (is_wanted) {
    ++totals_.spills_dropped;
    drop(spill.slot, totals_.evictions);
  }
  evict_to_limits(now, 0);
}

// Takes over `on_disk`, also if it fails.
bool Table::publish_stub(Listed value, std::span<const Extent> on_disk, u64 stamp, std::optional<u32> old, u64 now) {
  // Long keys must not crowd the values out of memory.
  const Shape& shape = file_.shape;
  u64 spare = shape.arena_bytes - std::min(shape.arena_bytes, shape.memory_bytes / 8 * 9);
  u64 budget = std::max(shape.arena_bytes / 8, spare / 4 * 3);
  u64 bytes = record_bytes(value.name.size(), on_disk.size_bytes());
  while (old && stub_bytes_ + bytes > budget && drop(disk_order_.oldest_unleased(now, 0), totals_.evictions)) {
  }
  if (stub_bytes_ + bytes > budget || !free_.has_room(bytes, 0) ||
      totals_.keys + retired_.size() + !old > shape.max_keys) {
    return give_chain(disk_free_, on_disk), false;
  }
  Chain stub = take_linked(file_, free_, bytes);
  value.name.resize(padded(value.name.size()));
  if (!on_disk.empty()) value.name.append(reinterpret_cast<const char*>(on_disk.data()), on_disk.size_bytes());
  write_to_chain(file_, stub, value.name);
  fault_point("spill.stub_written");
  value.fields.tier = kDiskTier, value.fields.disk_extents = on_disk.size();
  // A slow reader's hold would keep the old slot, and there may be no other to spare.
  if (old && totals_.keys + retired_.size() == shape.max_keys) file_.hint(*old).reading_until = 0;
  on_disk_.set(insert(value.fields, stub, stamp, old, now), on_disk);
  return true;
}

std::optional<Chain> Table::claim_listed_extents(const EntryFields& fields) {
  Chain chain(fields.disk_extents);
  Extent cursor = fields.first;
  u8* to = reinterpret_cast<u8*>(chain.data());
  auto copy = [&](u8* data, u64 size) { to = std::copy_n(data, size, to); };
  bool whole = file_.walk(cursor, fields.name_bytes, [](u8*, u64) {}) &&
               file_.walk(cursor, chain.size() * sizeof(Extent), copy) && fields.size <= disk_bytes_;
  if (!whole || !adds_up(chain, padded(fields.size)) || !claim_chain(disk_free_, chain)) return {};
  return chain;
}

Table::Transfer Table::begin_fetch(const Found& found) const {
  auto on_disk = on_disk_.get(found.slot);
  return {found.slot, found.version, padded(found.fields.name_bytes), {}, Chain(on_disk.begin(), on_disk.end())};
}

bool Table::end_fetch(const Transfer& fetch, bool read, u64 now, u64 own_keys) {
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
  u32 slot = insert(value->fields, fetch.record, stamp, fetch.slot, now);
  on_disk_.set(slot, copy);
  if (!copy.empty()) copied_.set(slot, stamp);
  evict_to_limits(now, own_keys);
  return true;
}

bool Table::is_at(const Transfer& transfer, Place place) const {
  return records_[transfer.slot].place == place && file_.entry(transfer.slot).version == transfer.version;
}

Chain Table::take_disk_copy(u32 slot) {
  auto held = on_disk_.get(slot);
  Chain chain(held.begin(), held.end());
  on_disk_.erase(slot);
  copied_.erase(slot);
  return chain;
}

bool Table::drop_disk_copy() {
  if (copied_.empty()) return false;
  give_chain(disk_free_, take_disk_copy(copied_.top().slot));
  return true;
}

void Table::limit_disk(u64 offset) {
  disk_free_.give(withheld_);
  withheld_ = {offset, disk_bytes_ - offset};
  if (withheld_.length && !disk_free_.claim(withheld_)) withheld_ = {};
}

std::vector<u32> Table::by_recency() const {
  std::vector<std::pair<u64, u32>> order;
  order.reserve(totals_.keys);
  for (u32 slot = 0; slot < records_.size(); ++slot) {
    if (records_[slot].place) order.emplace_back(~stamp_of(slot), slot);
  }
  std::ranges::sort(order);
  std::vector<u32> slots(order.size());
  std::ranges::transform(order, slots.begin(), &std::pair<u64, u32>::second);
  return slots;
}

std::vector<Table::Transfer> Table::begin_copies(std::span<const u32> wanted, bool may_evict, u64 now) {
  std::vector<u32> slots;
  u64 bytes = 0;
  for (u32 slot : wanted) {
    u64 size = padded(records_[slot].size);
    if (!records_[slot].place || has_disk_copy(slot) || size == 0 || bytes + size > disk_bytes_) continue;
    while (may_evict && !disk_free_.has_room(bytes + size, 0)) {
      auto oldest = disk_order_.oldest_unleased(now, 0);
      if (!oldest || stamp_of(*oldest) > stamp_of(slot)) break;
      drop(oldest, totals_.evictions);
    }
    if (disk_free_.has_room(bytes + size, 0)) slots.push_back(slot), bytes += size;
  }
  return plan_writes(slots, bytes);
}

void Table::adopt_stub(const Listed& value, std::span<const Extent> on_disk, u64 stamp) {
  if (value.fields.size > std::min(disk_bytes_, file_.shape.memory_bytes) ||
      find(file_, {value.name, value.fields.hash})) {
    return;
  }
  if (adds_up(on_disk, padded(value.fields.size)) && claim_chain(disk_free_, on_disk)) {
    publish_stub(value, on_disk, stamp, {}, wall_ns());
  }
}

}  // namespace tensorway
