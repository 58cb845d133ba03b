#include "store/table.h"

namespace tensorway {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kRelease = std::memory_order_release;

}  // namespace

Table::Table(const MemoryFile& file, FreeSpace& free, u64 disk_bytes)
    : file_(file), free_(free), order_(file), disk_bytes_(disk_bytes), disk_free_(disk_bytes), disk_order_(file) {
  records_.reserve(file.shape.slots());
  in_arena_.reserve(file.shape.slots());
  if (disk_bytes) on_disk_.reserve(file.shape.slots());
}

void Table::recover(bool trusts_stubs) {
  for (u32 number = 0; number < file_.shape.buckets(); ++number) file_.bucket(number).passed.store(0, kRelaxed);
  fault_point("recover.counts_cleared");
  for (u32 number = 0; number < file_.shape.buckets(); ++number) {
    for (u8 word = 0; word < Bucket::kWidth; ++word) {
      auto& place = file_.bucket(number).words[word];
      if (place && !adopt(number, word, trusts_stubs)) place = 0;
    }
  }
  for (u32 slot = file_.shape.slots(); slot--;) {
    if (slot < records_.size() && records_[slot].place) continue;
    file_.entry(slot).version.store(0, kRelaxed);
    if (slot < records_.size()) free_slots_.push_back(slot);
  }
  fault_point("recover.slots_cleared");
  // A put may have been killed between its publish and its eviction, and values may have been waiting for the disk.
  evict_to_limits(wall_ns(), 0);
}

bool Table::adopt(u32 bucket, u8 word, bool trusts_stubs) {
  u64 value = file_.bucket(bucket).words[word];
  u32 slot = slot_of(value);
  if (slot >= file_.shape.slots()) return false;
  const Entry& entry = file_.entry(slot);
  const EntryFields fields = entry.fields;
  if (!entry.version || fields.check != fields.computed_check() || fields.hash != value >> 32) return false;
  bool is_stub = fields.tier == kDiskTier;
  if (is_stub ? !trusts_stubs : fields.tier != kMemoryTier) return false;
  u64 held = is_stub ? fields.disk_extents * sizeof(Extent) : fields.size;
  if (held > file_.shape.arena_bytes) return false;
  auto chain = read_chain(file_, fields.first, record_bytes(fields.name_bytes, held));
  if (chain.empty() || !claim_chain(free_, chain)) return false;
  if (is_stub) {
    auto on_disk = claim_listed_extents(fields);
    if (!on_disk) return give_chain(free_, chain), false;
    on_disk_.set(slot, *on_disk);
  }

  if (slot >= records_.size()) records_.resize(slot + 1);
  records_[slot] = {.bucket = bucket, .word = word};
  track(slot, fields, chain, stamp_of(slot));
  count_passed(records_[slot], +1);
  auto& last_version = file_.control().last_version;
  if (entry.version > last_version) last_version = entry.version.load();
  fault_point("recover.entry_adopted");
  return true;
}

void Table::publish(const Item& item, std::span<const Extent> extents, u64 stamp, u64 expires_ns, u64 now,
                    u64 own_keys) {
  write_to_chain(file_, extents, item.name);
  fault_point("commit.name_written");
  auto old = find(file_, item);
  EntryFields fields{.size = item.size,
                     .expires_ns = expires_ns,
                     .hash = item.hash,
                     .checksum = item.checksum,
                     .name_bytes = u16(item.name.size()),
                     .tier = kMemoryTier};
  insert(fields, extents, stamp, old ? std::optional(old->slot) : std::nullopt, now);
  fault_point("commit.not_yet_within_limits");
  evict_to_limits(now, own_keys);
}

// There must be a spare slot.
u32 Table::insert(EntryFields fields, std::span<const Extent> extents, u64 stamp, std::optional<u32> old, u64 now) {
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
  track(slot, fields, extents, stamp);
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
void Table::evict_to_limits(u64 now, u64 own_keys) {
  while (totals_.keys + retired_.size() > file_.shape.max_keys) {
    drop_expired(now) || drop(disk_order_.oldest_unleased(now, 0), totals_.evictions) || drop_waiting() ||
        evict_any(now, own_keys) || drop_spilled(now);
  }
  while (totals_.value_bytes > file_.shape.memory_bytes) evict_any(now, own_keys);
}

bool Table::remove(const Item& item, u64 now, std::optional<u64> version) {
  auto found = find(file_, item);
  if (!found || (version && *version != found->version)) return false;
  remove_slot(found->slot, now);
  return !found->fields.expires_ns || found->fields.expires_ns > now;
}

void Table::remove_slot(u32 slot, u64 now) {
  unpublish(slot);
  retire(slot, now);
}

bool Table::evict_spare(u64 now, u64 own_keys) {
  if (auto slot = order_.soon()) {
    __builtin_prefetch(&file_.bucket(records_[*slot].bucket), 1);
    __builtin_prefetch(&file_.entry(*slot), 1);
    __builtin_prefetch(&file_.hint(*slot), 1);
  }
  return drop_expired(now) || evict(order_.oldest_unleased(now, own_keys), now);
}

bool Table::evict_any(u64 now, u64 own_keys) {
  if (evict_spare(now, own_keys)) return true;
  if (!retired_.empty()) {
    release(retired_.back());
    retired_.pop_back();
    return true;
  }
  return evict(order_.oldest_leased(now), now) || (own_keys > 0 && evict_any(now, 0));
}

bool Table::drop(std::optional<u32> slot, u64& count) {
  if (!slot) return false;
  unpublish(*slot);
  fault_point("evict.unpublished");
  untrack(*slot);
  release(*slot);
  ++count;
  return true;
}

bool Table::drop_expired(u64 now) {
  return !by_expiry_.empty() && by_expiry_.top().key <= now && drop(by_expiry_.first(), totals_.expirations);
}

void Table::remove_expired(u64 now) {
  while (wall_ns() - now < kMaxChore && drop_expired(now)) {
  }
}

void Table::sweep_retired(u64 now) {
  std::erase_if(retired_, [&](u32 slot) {
    if (file_.hint(slot).reading_until > now) return false;
    release(slot);
    return true;
  });
}

std::optional<u32> Table::slot_at(u32 bucket, u8 word) const {
  u32 slot = slot_of(file_.bucket(bucket).words[word].load(kRelaxed));
  if (slot >= records_.size()) return {};
  const Record& record = records_[slot];
  return record.place && record.bucket == bucket && record.word == word ? std::optional(slot) : std::nullopt;
}

std::optional<Table::Listed> Table::describe(u32 slot) const {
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

void Table::track(u32 slot, const EntryFields& fields, std::span<const Extent> extents, u64 stamp) {
  records_[slot].size = fields.size, records_[slot].hash = fields.hash;
  in_arena_.set(slot, extents);
  enter(slot, fields.tier == kDiskTier ? kOnDisk : kInMemory, stamp);
  if (fields.expires_ns) by_expiry_.set(slot, fields.expires_ns);
  ++totals_.keys;
}

void Table::untrack(u32 slot) {
  leave(slot);
  if (has_disk_copy(slot)) give_chain(disk_free_, take_disk_copy(slot));
  by_expiry_.erase(slot);
  --totals_.keys;
}

void Table::enter(u32 slot, Place place, u64 stamp) {
  Record& record = records_[slot];
  record.place = place;
  if (place == kInMemory) {
    order_.add(slot, stamp);
    totals_.value_bytes += record.size;
  } else if (place == kOnDisk) {
    disk_order_.add(slot, stamp);
    ++totals_.disk_keys, totals_.disk_value_bytes += record.size, stub_bytes_ += in_arena_.bytes(slot);
  } else {
    (place == kWaiting ? waiting_ : writing_).set(slot, stamp);
    totals_.leaving_bytes += in_arena_.bytes(slot);
  }
}

void Table::leave(u32 slot) {
  Record& record = records_[slot];
  if (record.place == kInMemory) {
    order_.remove(slot);
    totals_.value_bytes -= record.size;
  } else if (record.place == kOnDisk) {
    disk_order_.remove(slot);
    --totals_.disk_keys, totals_.disk_value_bytes -= record.size, stub_bytes_ -= in_arena_.bytes(slot);
  } else {
    (record.place == kWaiting ? waiting_ : writing_).erase(slot);
    totals_.leaving_bytes -= in_arena_.bytes(slot);
  }
  record.place = kNowhere;
}

// In steps of three, so that no flipped bit makes a count zero. Keys would be hidden from a delete, and return.
void Table::count_passed(const Record& record, int change) {
  for (u64 at = home_bucket(file_.shape, record.hash); at != record.bucket; at = next_bucket(file_.shape, at)) {
    auto& passed = file_.bucket(at).passed;
    passed.store(passed.load(kRelaxed) + 3 * change, kRelease);
  }
}

void Table::unpublish(u32 slot) {
  const Record& record = records_[slot];
  file_.bucket(record.bucket).words[record.word].store(0, kRelease);
  fault_point("remove.unpublished");
  count_passed(record, -1);
}

// A key that is rewritten faster than it can be read would otherwise never be read whole.
void Table::retire(u32 slot, u64 now) {
  constexpr u64 kMaxRetired = 1024;
  untrack(slot);
  u64 until = file_.hint(slot).reading_until.load(kRelaxed);
  if (until > now && until - now < 3600 * kSecond && retired_.size() < kMaxRetired) {
    retired_.push_back(slot);
  } else {
    release(slot);
  }
}

void Table::release(u32 slot) {
  file_.entry(slot).version.store(0, kRelease);
  std::atomic_thread_fence(kRelease);
  fault_point("release.version_cleared");
  give_chain(free_, in_arena_.get(slot));
  in_arena_.erase(slot);
  free_slots_.push_back(slot);
}

}  // namespace tensorway
