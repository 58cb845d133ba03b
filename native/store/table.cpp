#include "store/table.h"

namespace tensorway {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kRelease = std::memory_order_release;

Extent with_link(std::span<const Extent> chain, u64 i) {
  return {chain[i].offset, chain[i].length + (i + 1 < chain.size() ? kLineBytes : 0)};
}

}  // namespace

std::vector<Extent> read_chain(const MemoryFile& file, Extent first, u64 bytes) {
  std::vector<Extent> chain;
  auto add = [&](u8* data, u64 size) { chain.push_back({u64(data - file.arena()), padded(size)}); };
  if (bytes > file.shape.arena_bytes || !file.walk(first, bytes, add)) chain.clear();
  return chain;
}

bool claim_chain(FreeSpace& free, std::span<const Extent> chain) {
  for (u64 i = 0; i < chain.size(); ++i) {
    if (free.claim(with_link(chain, i))) continue;
    while (i--) free.give(with_link(chain, i));
    return false;
  }
  return !chain.empty();
}

void give_chain(FreeSpace& free, std::span<const Extent> chain) {
  for (u64 i = 0; i < chain.size(); ++i) free.give(with_link(chain, i));
}

void Table::recover() {
  // Reserved, not touched: growing it later would hold every client up for the copy.
  records_.reserve(file_.shape.slots());
  for (u32 number = 0; number < file_.shape.buckets(); ++number) file_.bucket(number).passed.store(0, kRelaxed);
  for (u32 number = 0; number < file_.shape.buckets(); ++number) {
    for (u8 word = 0; word < Bucket::kWidth; ++word) {
      auto& place = file_.bucket(number).words[word];
      if (place && !adopt(number, word)) place = 0;
    }
  }
  for (u32 slot = file_.shape.slots(); slot--;) {
    if (slot < records_.size() && records_[slot].published) continue;
    file_.entry(slot).version.store(0, kRelaxed);
    if (slot < records_.size()) free_slots_.push_back(slot);
  }
  // A put that was killed between its publish and its eviction left no spare entry.
  while (totals_.keys > file_.shape.max_keys) evict_any(wall_ns(), 0);
}

bool Table::adopt(u32 bucket, u8 word) {
  u64 value = file_.bucket(bucket).words[word];
  u32 slot = slot_of(value);
  if (slot >= file_.shape.slots()) return false;
  const Entry& entry = file_.entry(slot);
  const EntryFields fields = entry.fields;
  if (!entry.version || fields.check != fields.computed_check() || fields.hash != value >> 32) return false;
  auto chain = read_chain(file_, fields.first, record_bytes(fields.name_bytes, fields.size));
  if (!claim_chain(free_, chain)) return false;

  if (slot >= records_.size()) records_.resize(slot + 1);
  records_[slot] = {.bucket = bucket, .word = word};
  track(slot, fields, chain, std::min<u64>(file_.hint(slot).stamp, file_.shared().last_stamp));
  count_passed(records_[slot], +1);
  auto& last_version = file_.control().last_version;
  if (entry.version > last_version) last_version = entry.version.load();
  return true;
}

void Table::publish(const Item& item, std::span<const Extent> extents, u64 stamp, u64 expires_ns, u64 now,
                    u64 own_keys) {
  std::string_view name = item.name;
  for (const Extent* extent = extents.data(); !name.empty(); ++extent) {
    name.remove_prefix(name.copy(reinterpret_cast<char*>(file_.arena() + extent->offset), extent->length));
  }
  auto old = find(file_, item);

  if (free_slots_.empty()) {
    free_slots_.push_back(records_.size());
    records_.emplace_back();
  }
  u32 slot = free_slots_.back();
  free_slots_.pop_back();
  EntryFields fields{.first = extents.front(),
                     .size = item.size,
                     .expires_ns = expires_ns,
                     .hash = item.hash,
                     .checksum = item.checksum,
                     .name_bytes = u16(item.name.size()),
                     .tier = kMemoryTier};
  fields.check = fields.computed_check();
  u64 version = file_.control().last_version.load(kRelaxed) + 1;
  file_.control().last_version.store(version, kRelaxed);
  file_.entry(slot).fields = fields;
  file_.entry(slot).version.store(version, kRelease);
  Hint& hint = file_.hint(slot);
  hint.stamp.store(stamp, kRelaxed);
  hint.leased_until.store(old ? file_.hint(old->slot).leased_until.load(kRelaxed) : 0, kRelaxed);
  hint.reading_until.store(0, kRelaxed);

  Record& record = records_[slot];
  track(slot, fields, extents, stamp);
  if (old) {
    record.bucket = records_[old->slot].bucket, record.word = records_[old->slot].word;
  } else {
    record.bucket = home_bucket(file_.shape, item.hash), record.word = 0;
    while (file_.bucket(record.bucket).words[record.word].load(kRelaxed)) {
      if (++record.word == Bucket::kWidth) record.word = 0, record.bucket = next_bucket(file_.shape, record.bucket);
    }
    count_passed(record, +1);
  }
  file_.bucket(record.bucket).words[record.word].store(index_word(item.hash, slot), kRelease);
  if (old) retire(old->slot, now);

  while (totals_.value_bytes > file_.shape.memory_bytes || totals_.keys + retired_.size() > file_.shape.max_keys) {
    evict_any(now, own_keys);
  }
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
  return evict(order_.expired(now), totals_.expirations) ||
         evict(order_.oldest_unleased(now, own_keys), totals_.evictions);
}

bool Table::evict_any(u64 now, u64 own_keys) {
  if (evict_spare(now, own_keys)) return true;
  if (!retired_.empty()) {
    release(retired_.back());
    retired_.pop_back();
    return true;
  }
  return evict(order_.oldest_leased(now), totals_.evictions) || (own_keys > 0 && evict_any(now, 0));
}

bool Table::evict(std::optional<u32> slot, u64& count) {
  if (!slot) return false;
  unpublish(*slot);
  untrack(*slot);
  release(*slot);
  ++count;
  return true;
}

void Table::remove_expired(u64 now) {
  while (wall_ns() - now < kMaxChore && evict(order_.expired(now), totals_.expirations)) {
  }
}

void Table::sweep_retired(u64 now) {
  std::erase_if(retired_, [&](u32 slot) {
    if (file_.hint(slot).reading_until > now) return false;
    release(slot);
    return true;
  });
}

std::optional<Table::Listed> Table::describe(u32 slot) const {
  const EntryFields fields = file_.entry(slot).fields;
  if (!records_[slot].published || fields.check != fields.computed_check()) return {};
  Listed listed{{}, fields.size, fields.expires_ns};
  Extent cursor = fields.first;
  file_.walk(cursor, fields.name_bytes, [&](u8* data, u64 size) { listed.name.append((char*)data, size); });
  if (crc32c(listed.name.data(), listed.name.size()) != fields.hash) return {};
  return listed;
}

void Table::track(u32 slot, const EntryFields& fields, std::span<const Extent> extents, u64 stamp) {
  Record& record = records_[slot];
  record.first = extents.front(), record.size = fields.size, record.hash = fields.hash;
  record.published = true, record.scattered = extents.size() > 1;
  if (record.scattered) scattered_[slot].assign(extents.begin(), extents.end());
  order_.add(slot, stamp, fields.expires_ns);
  ++totals_.keys, totals_.value_bytes += fields.size;
}

void Table::untrack(u32 slot) {
  records_[slot].published = false;
  order_.remove(slot);
  --totals_.keys, totals_.value_bytes -= records_[slot].size;
}

void Table::count_passed(const Record& record, int change) {
  for (u64 at = home_bucket(file_.shape, record.hash); at != record.bucket; at = next_bucket(file_.shape, at)) {
    auto& passed = file_.bucket(at).passed;
    passed.store(passed.load(kRelaxed) + change, kRelease);
  }
}

void Table::unpublish(u32 slot) {
  const Record& record = records_[slot];
  file_.bucket(record.bucket).words[record.word].store(0, kRelease);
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
  if (records_[slot].scattered) {
    give_chain(free_, scattered_.extract(slot).mapped());
  } else {
    free_.give(records_[slot].first);
  }
  free_slots_.push_back(slot);
}

}  // namespace tensorway
