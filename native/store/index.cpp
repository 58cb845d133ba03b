#include "store/index.h"

namespace tensorway {
namespace {

constexpr auto kRelaxed = std::memory_order_relaxed;
constexpr auto kAcquire = std::memory_order_acquire;
// A short round is less likely to be disturbed, and bounds the memory that its spans take.
constexpr u64 kRoundBytes = 64 * kMiB;

bool has_name(const MemoryFile& file, const EntryFields& fields, std::string_view name) {
  Extent cursor = fields.first;
  bool same = true;
  auto compare = [&](const u8* data, u64 size) {
    same = same && std::memcmp(data, name.data(), size) == 0;
    name.remove_prefix(size);
  };
  return fields.name_bytes == name.size() && file.walk(cursor, name.size(), compare) && same;
}

std::optional<Found> inspect(const MemoryFile& file, const std::atomic<u64>& place, const Item& item) {
  for (int blanks = 0;;) {
    u64 word = place.load(kAcquire);
    if (word >> 32 != item.hash || slot_of(word) >= file.shape.slots()) return {};
    const Entry& entry = file.entry(slot_of(word));
    Found found{slot_of(word), entry.version.load(kAcquire), load<EntryFields>(&entry.fields)};
    // Replaced just now, perhaps twice so that the word is the same again; or else damaged, and so for good.
    if (found.version == 0 && ++blanks < 1000) continue;
    bool same =
        found.version && found.fields.check == found.fields.computed_check() && has_name(file, found.fields, item.name);
    std::atomic_thread_fence(kAcquire);
    // The word again, since the slot may have been refilled for a put that is not published yet.
    if (place.load(kAcquire) == word && is_steady(file, found)) return same ? found : std::optional<Found>();
  }
}

// Sets the item's status, size and checksum.
std::optional<Found> answer(const MemoryFile& file, std::span<Item> items, u64 number, u64 now) {
  look_ahead(file, items, number);
  Item& item = items[number];
  auto found = find(file, item);
  if (found && found->fields.has_expired(now)) found.reset();
  item.status = found ? Status::kOk : Status::kMiss;
  item.size = found ? found->fields.size : 0;
  item.checksum = found ? found->fields.checksum : 0;
  return found;
}

}  // namespace

void Stamps::take(const MemoryFile& file) {
  auto& last = file.shared().last_stamp;
  if (top == 0 || top > last.load(kRelaxed)) top = last.fetch_add(keys, kRelaxed) + keys;
}

std::optional<Found> find(const MemoryFile& file, const Item& item) {
  u64 number = home_bucket(file.shape, item.hash);
  for (u64 left = file.shape.buckets(); left > 0; --left, number = next_bucket(file.shape, number)) {
    const Bucket& bucket = file.bucket(number);
    for (const auto& place : bucket.words) {
      if (place.load(kRelaxed) >> 32 != item.hash) continue;
      if (auto found = inspect(file, place, item)) return found;
    }
    if (bucket.passed.load(kAcquire) == 0) break;
  }
  return {};
}

bool is_steady(const MemoryFile& file, const Found& found) {
  std::atomic_thread_fence(kAcquire);
  return file.entry(found.slot).version.load(kRelaxed) == found.version;
}

void look_ahead(const MemoryFile& file, std::span<const Item> items, u64 number) {
  constexpr u64 kGroup = 32;
  if (number % kGroup != 0) return;
  items = items.subspan(number, std::min(kGroup, items.size() - number));
  for (const Item& item : items) __builtin_prefetch(&file.bucket(home_bucket(file.shape, item.hash)));
  u32 slots[kGroup], count = 0;
  for (const Item& item : items) {
    const Bucket& home = file.bucket(home_bucket(file.shape, item.hash));
    if (home.passed.load(kRelaxed)) __builtin_prefetch(&home + 1);
    for (const auto& place : home.words) {
      u64 word = place.load(kRelaxed);
      if (word >> 32 != item.hash || slot_of(word) >= file.shape.slots()) continue;
      slots[count++] = slot_of(word);
      __builtin_prefetch(&file.entry(slot_of(word)));
      __builtin_prefetch(&file.hint(slot_of(word)), 1);
      break;
    }
  }
  while (count--) {
    u64 offset = file.entry(slots[count]).fields.first.offset;
    __builtin_prefetch(file.arena() + std::min(offset, file.shape.arena_bytes));
  }
}

void find_existing(const MemoryFile& file, std::span<Item> items) {
  for (u64 i = 0, now = wall_ns(); i < items.size(); ++i) answer(file, items, i, now);
}

void find_prefix(const MemoryFile& file, std::span<Item> items, Stamps& stamps, u64 lease_ns, Transport via,
                 Counting counting) {
  stamps.take(file);
  u64 now = wall_ns(), run = 0;
  for (; run < items.size(); ++run) {
    auto found = answer(file, items, run, now);
    if (!found) break;
    Hint& hint = file.hint(found->slot);
    hint.stamp.store(stamps.of(items[run].position), kRelaxed);
    u64 until = now + std::min(lease_ns, kMaxLease);
    if (lease_ns && until > hint.leased_until.load(kRelaxed)) hint.leased_until.store(until, kRelaxed);
  }
  for (Item& item : items.subspan(run)) item.status = Status::kMiss;
  if (counting != Counting::kAll) return;
  Counters& counters = file.shared().counters[via];
  counters.prefix_keys.fetch_add(run < items.size() ? stamps.keys - items[0].position : run, kRelaxed);
  counters.prefix_hits.fetch_add(run, kRelaxed);
}

Reading::Reading(const MemoryFile& file, std::span<Item> items, Stamps& stamps, Options options)
    : file_(file), items_(items), found_(items.size()), hold_(options.hold), counting_(options.counting) {
  stamps.take(file);
  spans.reserve(items.size());
  u64 now = wall_ns(), bytes = 0;
  for (u32 i = 0; i < items.size(); ++i) {
    Item& item = items[i];
    if (bytes >= kRoundBytes) {
      item.status = Status::kDeferred;
      continue;
    }
    u64 wanted = item.size;
    auto found = answer(file, items, i, now);
    if (!found) continue;
    found_[i] = *found;
    Hint& hint = file.hint(found->slot);
    hint.stamp.store(stamps.of(item.position), kRelaxed);
    if (item.size != wanted && !options.any_size) {
      item.status = Status::kSizeMismatch;
    } else if (found->fields.tier == kDiskTier) {
      item.status = Status::kOnDisk;
    } else if (!file.walk_value(found->fields.first, item, i, spans)) {
      item.status = is_steady(file, *found) ? Status::kDamaged : Status::kDisturbed;
    } else {
      bytes += item.size;
      // Long enough for the whole round at about 30 MB/s; confirm() ends it sooner.
      if (hold_) hint.reading_until.store(now + 3 * kSecond + 32 * item.size, kRelaxed);
    }
  }
}

void Reading::confirm(Transport via) {
  u64 hits[kTiers]{}, bytes[kTiers]{}, misses = 0;
  for (u64 i = 0; i < items_.size(); ++i) {
    Item& item = items_[i];
    misses += item.status == Status::kMiss || item.status == Status::kSizeMismatch;
    if (item.status != Status::kOk) continue;
    if (!is_steady(file_, found_[i])) {
      item.status = Status::kDisturbed;
      continue;
    }
    if (hold_) file_.hint(found_[i].slot).reading_until.store(0, kRelaxed);
    Tier tier = item.from_disk ? kDiskTier : kMemoryTier;
    ++hits[tier], bytes[tier] += item.size;
  }
  if (counting_ == Counting::kNothing) return;
  Counters& counters = file_.shared().counters[via];
  for (Tier tier : {kMemoryTier, kDiskTier}) {
    if (hits[tier]) counters.hits[tier].fetch_add(hits[tier], kRelaxed);
    if (bytes[tier]) counters.read_bytes[tier].fetch_add(bytes[tier], kRelaxed);
  }
  if (counting_ != Counting::kAll) misses = 0;
  if (misses) counters.misses.fetch_add(misses, kRelaxed);
  // A call has one namespace.
  if (!items_.empty()) file_.read_counts.add(namespace_of(items_[0].name), hits[kMemoryTier] + hits[kDiskTier], misses);
}

}  // namespace tensorway
