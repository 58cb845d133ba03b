#include "store/index_writer.h"

namespace tensorway {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kRelease = std::memory_order_release;

}  // namespace

IndexWriter::IndexWriter(const MemoryFile& file, FreeSpace& free, DiskSpace& disk, Pools& pools)
    : file_(file), free_(free), pools_(pools), order_storage_(pools.size() * kTiers, file.shape.slots()), disk_(disk) {
  orders_.reserve(pools.size() * kTiers);
  while (orders_.size() < pools.size() * kTiers) orders_.emplace_back(file, order_storage_);
  reserve_huge(records_, file.shape.slots());
  in_arena_.reserve(file.shape.slots());
  if (disk.bytes) on_disk_.reserve(file.shape.slots());
}

bool IndexWriter::admits(const Item& item, u8 pin) const {
  // The usual node has no quota and no pin, and so has room for any value that it takes at all.
  if (!pin && !totals_.pinned_keys && pools_.size() == 1) return true;
  u32 pool = pools_.pool_of(namespace_of(item.name));
  Amount value{1, item.size, record_bytes(item.name.size(), item.size)};
  if (pools_.admits(pool, value, pin, {})) return true;
  auto old = find(file_, item);
  return old && is_pinned(old->slot) && pools_.admits(pool, value, pin, records_[old->slot].amount());
}

bool IndexWriter::holds(const Item& item, u32 pin) const {
  if (!is_write_once_name(item.name)) return false;
  auto old = find(file_, item);
  return old && old->fields.pin >= pin && !old->fields.has_expired(wall_ns());
}

void IndexWriter::publish(const Item& item, std::span<const Extent> extents, const Terms& terms, u64 now,
                          u64 own_keys) {
  write_to_chain(file_, extents, item.name);
  fault_point("commit.name_written");
  auto old = find(file_, item);
  EntryFields fields{.size = item.size,
                     .expires_ns = terms.expires_ns,
                     .hash = item.hash,
                     .checksum = item.checksum,
                     .name_bytes = u16(item.name.size()),
                     .tier = kMemoryTier,
                     .pin = terms.pin};
  u32 space = pools_.intern(namespace_of(item.name));
  insert(fields, space, extents, terms.stamp, old ? std::optional(old->slot) : std::nullopt, now);
  fault_point("commit.not_yet_within_limits");
  evict_to_limits(now, {pools_.space(space).pool, own_keys});
}

// There must be a spare slot.
u32 IndexWriter::insert(EntryFields& fields, u32 space, std::span<const Extent> extents, u64 stamp,
                        std::optional<u32> old, u64 now) {
  if (free_slots_.empty()) {
    free_slots_.push_back(records_.size());
    records_.emplace_back();
  }
  u32 slot = free_slots_.back();
  free_slots_.pop_back();
  fields.first = extents.front();
  fields.check = fields.computed_check();
  u64 version = file_.control().last_version.load(kRelaxed) + 1;
  file_.control().last_version.store(version, kRelaxed);
  fault_point("insert.version_taken");
  file_.entry(slot).fields = fields;
  file_.entry(slot).version.store(version, kRelease);
  fault_point("insert.entry_filled");
  Hint& hint = file_.hint(slot);
  hint.stamp.store(stamp, kRelaxed);
  hint.leased_until.store(old ? file_.hint(*old).leased_until.load(kRelaxed) : 0, kRelaxed);
  hint.reading_until.store(0, kRelaxed);

  Record& record = records_[slot];
  record.space = space, record.is_write_once = load<NameHeader>(file_.arena() + fields.first.offset).is_write_once;
  in_arena_.set(slot, extents);
  track(slot, fields, stamp);
  if (old) {
    record.bucket = records_[*old].bucket, record.word = records_[*old].word;
  } else {
    record.bucket = home_bucket(file_.shape, fields.hash), record.word = 0;
    while (file_.bucket(record.bucket).words[record.word].load(kRelaxed)) {
      if (++record.word == Bucket::kWidth) record.word = 0, record.bucket = next_bucket(file_.shape, record.bucket);
    }
    count_passed(record, +1);
    fault_point("insert.place_counted");
  }
  file_.bucket(record.bucket).words[record.word].store(index_word(fields.hash, slot), kRelease);
  fault_point("insert.published");
  if (old) retire(*old, now);
  return slot;
}

// Keys first, since a move to the disk needs the spare slot.
void IndexWriter::evict_to_limits(u64 now, Claimant claimant) {
  while (totals_.keys + retired_.size() > file_.shape.max_keys && evict_key(now, claimant)) {
  }
  const Pool& pool = pools_[claimant.pool];
  while (pool.in_memory.value_bytes > pool.quota && evict_from(claimant.pool, now, claimant)) {
  }
  while (totals_.value_bytes > file_.shape.memory_bytes &&
         (evict_from(Pools::kCommon, now, claimant) || evict_from(claimant.pool, now, claimant))) {
  }
}

bool IndexWriter::evict_key(u64 now, Claimant claimant) {
  auto from = [&](u32 pool) {
    return drop(order(pool, kDiskTier).oldest_unleased(now, 0)) || drop_waiting() || evict_from(pool, now, claimant) ||
           drop_writing() || drop(order(pool, kDiskTier).oldest_leased(now));
  };
  if (drop_expired(now) || pools_.from_victims(kKeys, claimant.pool, from) || from(claimant.pool)) return true;
  // Pins from before the quotas were changed may take any share of the index, and a slot must be found all the same.
  for (u32 pool = 0; pool < pools_.size(); ++pool) {
    if (from(pool)) return true;
  }
  return false;
}

bool IndexWriter::remove(const Item& item, u64 now, std::optional<u64> version) {
  auto found = find(file_, item);
  if (!found || (version && *version != found->version)) return false;
  remove_slot(found->slot, now);
  return !found->fields.has_expired(now);
}

void IndexWriter::remove_slot(u32 slot, u64 now) {
  unpublish(slot);
  retire(slot, now);
}

bool IndexWriter::evict_unleased(u32 pool, u64 now, Claimant claimant) {
  EvictionOrder& in_memory = order(pool, kMemoryTier);
  if (auto slot = in_memory.soon()) {
    __builtin_prefetch(&file_.bucket(records_[*slot].bucket), 1);
    __builtin_prefetch(&file_.entry(*slot), 1);
    __builtin_prefetch(&file_.hint(*slot), 1);
  }
  return drop_expired(now) || evict(in_memory.oldest_unleased(now, pool == claimant.pool ? claimant.own_keys : 0), now);
}

bool IndexWriter::evict_spare(u64 now, Claimant claimant) {
  return pools_.from_victims(kArena, claimant.pool, [&](u32 pool) { return evict_unleased(pool, now, claimant); });
}

bool IndexWriter::evict_any(u64 now, Claimant claimant) {
  auto from = [&](u32 pool) { return evict_from(pool, now, claimant); };
  return evict_spare(now, claimant) || pools_.from_victims(kArena, claimant.pool, from) || from(claimant.pool);
}

bool IndexWriter::evict_from(u32 pool, u64 now, Claimant claimant) {
  if (evict_unleased(pool, now, claimant)) return true;
  if (!retired_.empty()) {
    release(retired_.back());
    retired_.pop_back();
    return true;
  }
  return evict(order(pool, kMemoryTier).oldest_leased(now), now) || evict_unleased(pool, now, {});
}

bool IndexWriter::drop(std::optional<u32> slot) {
  if (!slot) return false;
  ++totals_.evictions, ++pools_.space(namespace_at(*slot)).evictions;
  discard(*slot);
  return true;
}

bool IndexWriter::drop_expired(u64 now) {
  if (by_expiry_.empty() || by_expiry_.top().key > now) return false;
  ++totals_.expirations;
  discard(by_expiry_.top().slot);
  return true;
}

void IndexWriter::discard(u32 slot) {
  unpublish(slot);
  fault_point("evict.unpublished");
  untrack(slot);
  release(slot);
}

void IndexWriter::remove_expired(u64 now) {
  while (wall_ns() - now < kMaxChore && drop_expired(now)) {
  }
}

u64 IndexWriter::drop_damaged_pins() {
  u64 before = totals_.pinned_keys;
  for (u32 slot = 0; totals_.pinned_keys && slot < records_.size(); ++slot) {
    if (records_[slot].place && is_pinned(slot) && !describe(slot)) discard(slot);
  }
  return before - totals_.pinned_keys;
}

void IndexWriter::sweep_retired(u64 now) {
  std::erase_if(retired_, [&](u32 slot) {
    if (file_.hint(slot).reading_until > now) return false;
    release(slot);
    return true;
  });
}

std::optional<u32> IndexWriter::slot_at(u32 bucket, u8 word) const {
  u32 slot = slot_of(file_.bucket(bucket).words[word].load(kRelaxed));
  if (slot >= records_.size()) return {};
  const Record& record = records_[slot];
  return record.place && record.bucket == bucket && record.word == word ? std::optional(slot) : std::nullopt;
}

void IndexWriter::prefetch_slot(u32 slot) const {
  if (slot >= records_.size()) return;
  __builtin_prefetch(&records_[slot]), __builtin_prefetch(&file_.entry(slot)), __builtin_prefetch(&file_.hint(slot));
  in_arena_.prefetch(slot), on_disk_.prefetch(slot), order_storage_.queues.prefetch(slot);
}

void IndexWriter::prefetch_name(u32 slot) const {
  __builtin_prefetch(&file_.bucket(records_[slot].bucket));
  if (auto record = in_arena_.get(slot); !record.empty()) __builtin_prefetch(file_.arena() + record.front().offset);
}

std::optional<IndexWriter::Listed> IndexWriter::describe(u32 slot) const {
  Listed listed{{}, file_.entry(slot).fields};
  const Record& record = records_[slot];
  if (!record.place || listed.fields.check != listed.fields.computed_check()) return {};
  // Damage that hides it from reads has hidden it from puts and deletes too, so it must never be published anew.
  if (!file_.entry(slot).version || file_.bucket(record.bucket).words[record.word] != index_word(record.hash, slot)) {
    return {};
  }
  Extent cursor = listed.fields.first;
  file_.walk(cursor, listed.fields.name_bytes, [&](u8* data, u64 size) { listed.name.append((char*)data, size); });
  if (listed.name.size() < sizeof(NameHeader) || crc32c(listed.name.data(), listed.name.size()) != listed.fields.hash) {
    return {};
  }
  return listed;
}

// The slot has its namespace and its extents by now.
void IndexWriter::track(u32 slot, const EntryFields& fields, u64 stamp) {
  Record& record = records_[slot];
  record.size = fields.size, record.hash = fields.hash, record.name_bytes = fields.name_bytes;
  record.is_pinned = fields.pin != 0;
  enter(slot, fields.tier == kDiskTier ? kOnDisk : kInMemory, stamp);
  if (fields.expires_ns) by_expiry_.set(slot, fields.expires_ns);
  count_key(record, 1);
}

void IndexWriter::untrack(u32 slot) {
  leave(slot);
  if (disk_.bytes) disk_.give(on_disk_.get(slot)), on_disk_.erase(slot), copied_.erase(slot);
  by_expiry_.erase(slot);
  count_key(records_[slot], -1);
}

inline void IndexWriter::count_key(const Record& record, int sign) {
  Namespace& space = pools_.space(record.space);
  totals_.keys += sign, space.keys += sign, pools_[space.pool].keys += sign;
  if (!record.is_pinned) return;
  totals_.pinned_keys += sign, totals_.pinned_bytes += sign * record.size, space.pinned_bytes += sign * record.size;
  pools_.count_pinned(space.pool, record.amount(), sign);
}

void IndexWriter::enter(u32 slot, Place place, u64 stamp) {
  records_[slot].place = place;
  count_place(slot, 1);
  if (place == kWaiting || place == kWriting) return (place == kWaiting ? waiting_ : writing_).set(slot, stamp);
  if (!is_pinned(slot)) order(pool_at(slot), place == kOnDisk ? kDiskTier : kMemoryTier).add(slot, stamp);
}

void IndexWriter::leave(u32 slot) {
  Place place = records_[slot].place;
  count_place(slot, -1);
  records_[slot].place = kNowhere;
  if (place == kWaiting || place == kWriting) return (place == kWaiting ? waiting_ : writing_).erase(slot);
  if (!is_pinned(slot)) order(pool_at(slot), place == kOnDisk ? kDiskTier : kMemoryTier).remove(slot);
}

inline void IndexWriter::count_place(u32 slot, int sign) {
  const Record& record = records_[slot];
  Namespace& space = pools_.space(record.space);
  if (record.place == kInMemory) {
    totals_.value_bytes += sign * record.size, space.value_bytes += sign * record.size;
    pools_.count_in_memory(space.pool, record.amount(), record.is_pinned, sign);
  } else if (record.place == kOnDisk) {
    totals_.disk_keys += sign, totals_.disk_value_bytes += sign * record.size;
    space.disk_value_bytes += sign * record.size, pools_[space.pool].disk_bytes += sign * padded(record.size);
    stub_bytes_ += sign * in_arena_.bytes(slot);
  } else {
    totals_.leaving_bytes += sign * in_arena_.bytes(slot);
  }
}

// In steps of three, so that no flipped bit makes a count zero. Keys would be hidden from a delete, and return.
void IndexWriter::count_passed(const Record& record, int change) {
  for (u64 at = home_bucket(file_.shape, record.hash); at != record.bucket; at = next_bucket(file_.shape, at)) {
    auto& passed = file_.bucket(at).passed;
    passed.store(passed.load(kRelaxed) + 3 * change, kRelease);
  }
}

void IndexWriter::unpublish(u32 slot) {
  const Record& record = records_[slot];
  file_.bucket(record.bucket).words[record.word].store(0, kRelease);
  fault_point("remove.unpublished");
  count_passed(record, -1);
}

// A key that is rewritten faster than it can be read would otherwise never be read whole.
void IndexWriter::retire(u32 slot, u64 now) {
  constexpr u64 kMaxRetired = 1024;
  untrack(slot);
  u64 until = file_.hint(slot).reading_until.load(kRelaxed);
  if (until > now && until - now < 3600 * kSecond && retired_.size() < kMaxRetired) {
    retired_.push_back(slot);
  } else {
    release(slot);
  }
}

void IndexWriter::release(u32 slot) {
  file_.entry(slot).version.store(0, kRelease);
  std::atomic_thread_fence(kRelease);
  fault_point("release.version_cleared");
  give_chain(free_, in_arena_.get(slot));
  in_arena_.erase(slot);
  free_slots_.push_back(slot);
}

}  // namespace tensorway
