// The store's side of the disk tier. Bytes move while the lock is not held, so no put waits for the disk.
#include <utility>

#include "store/manifest.h"
#include "store/store.h"

namespace tensorway {
namespace {

constexpr u64 kSpillBytes = 8 * kMiB;
// Long enough to gather a large write from small values.
constexpr auto kSpillDelay = std::chrono::milliseconds(20);
constexpr u64 kFetchBytes = 16 * kMiB;
constexpr u64 kFullFor = 30 * kSecond;

}  // namespace

std::optional<int> Store::spill() {
  const u64 batch_bytes = std::min({kSpillBytes, disk_terms_.bytes / 32, spill_room_ / 4});
  const u64& leaving = table_.totals().leaving_bytes;
  std::unique_lock lock(mutex_);
  while (!disk_news_) {
    spill_at_ = 1;
    spill_wanted_.wait(lock, [&] { return leaving > 0 || disk_news_ || stopping_; });
    spill_at_ = batch_bytes;
    spill_wanted_.wait_for(lock, kSpillDelay, [&] { return leaving >= batch_bytes || stopping_; });
    spill_at_ = 0;
    if (stopping_) return {};
    if (full_since_ && steady_ns() - full_since_ > kFullFor) full_since_ = 0, table_.limit_disk(disk_terms_.bytes);
    auto spills = table_.begin_spills(batch_bytes, wall_ns());
    fault_point("spill.room_made");
    lock.unlock();
    auto errors = disk_.write(spills);
    fault_point("spill.written");
    lock.lock();
    bool is_full = false;
    for (u64 i = 0, now = wall_ns(); i < spills.size(); ++i) {
      table_.end_spill(spills[i], errors[i] == 0, now);
      if (errors[i]) note_disk_fault(errors[i]);
      is_full |= errors[i] == ENOSPC || errors[i] == EDQUOT || errors[i] == EFBIG;
    }
    // For a while the file makes do with the size that it has, and its oldest values give way as usual.
    if (is_full) full_since_ = steady_ns(), table_.limit_disk(std::min(padded(disk_.used_bytes()), disk_terms_.bytes));
  }
  return std::exchange(disk_news_, 0);
}

void Store::stop_spilling() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  spill_wanted_.notify_one();
}

void Store::wake_spiller() {
  if (spill_at_ && table_.totals().leaving_bytes >= spill_at_) spill_at_ = 0, spill_wanted_.notify_one();
}

void Store::note_disk_fault(int error) {
  ++disk_errors_, disk_news_ = error;
  spill_wanted_.notify_one();
}

void Store::fetch(std::span<Item> items, bool any_size) {
  if (!disk_terms_.bytes) return;
  auto wanted_on_disk = [&, now = wall_ns()](const Item& item) {
    auto found = find(file, item);
    bool is_wanted = found && found->fields.tier == kDiskTier && (any_size || found->fields.size == item.size);
    return is_wanted && (!found->fields.expires_ns || found->fields.expires_ns > now) ? found : std::nullopt;
  };
  if (std::ranges::none_of(items, [&](const Item& item) { return wanted_on_disk(item).has_value(); })) return;

  std::vector<Table::Transfer> fetches;
  std::vector<Item*> fetched;
  std::vector<u64> sizes;
  std::unique_lock lock(mutex_);
  Chain later;
  u64 bytes = 0, later_bytes = 0, limit = std::min(kFetchBytes, file.shape.memory_bytes / 4);
  for (Item& item : items) {
    auto found = wanted_on_disk(item);
    if (!found) continue;
    u64 size = record_bytes(item.name.size(), found->fields.size);
    if (later_bytes > 0 || (bytes > 0 && bytes + size > limit)) {
      if ((later_bytes += size) > 2 * kFetchBytes) break;
      std::ranges::copy(table_.disk_copy(found->slot), std::back_inserter(later));
      continue;
    }
    fetches.push_back(table_.begin_fetch(*found));
    fetched.push_back(&item), sizes.push_back(size), bytes += size;
  }
  if (fetches.empty() || !could_fit(bytes) || !make_room(bytes, 0, false)) return;
  u64 extents = 0;
  for (ChainCutter room(free_, take_linked(file, free_, bytes)); auto& fetch : fetches) {
    auto record = room.cut(sizes[&fetch - fetches.data()]);
    fetch.record.assign(record.begin(), record.end());
    extents += record.size();
  }
  reserved_bytes_ += bytes, reserved_extents_ += extents;

  lock.unlock();
  auto errors = disk_.read(fetches, later);
  fault_point("fetch.read");
  lock.lock();

  reserved_bytes_ -= bytes, reserved_extents_ -= extents;
  take_stamps(0);
  // The reader checks each value, as it does one that was in memory.
  for (u64 i = 0, now = wall_ns(), kept = 0; i < fetches.size(); ++i) {
    kept += fetched[i]->from_disk = table_.end_fetch(fetches[i], errors[i] == 0, now, kept + 1);
    if (errors[i]) note_disk_fault(errors[i]);
  }
  released_.notify_all();
  wake_spiller();
}

// The values that were used last are written first, since time may run out.
u64 Store::save(int manifest_fd, u64 folder_bytes, u64 patience_ns, bool keeps_memory) {
  std::lock_guard lock(mutex_);
  u64 deadline = steady_ns() + patience_ns, now = wall_ns(), flushed = 0;
  std::vector<u32> slots = table_.by_recency();
  for (u64 begin = 0, end = 0; begin < slots.size() && steady_ns() < deadline; begin = end) {
    for (u64 bytes = 0; end < slots.size() && bytes < kSpillBytes; ++end) {
      if (!table_.has_disk_copy(slots[end])) bytes += kLineBytes + file.entry(slots[end]).fields.size;
    }
    auto copies = table_.begin_copies(std::span(slots).subspan(begin, end - begin), !keeps_memory, now);
    auto errors = disk_.write(copies);
    fault_point("save.values_written");
    for (u64 i = 0; i < copies.size(); ++i) {
      if (!errors[i]) table_.end_copy(copies[i]);
    }
    // As it goes, so that the deadline bounds the flush too.
    if (disk_.written_bytes - flushed >= 8 * kSpillBytes) {
      flushed = disk_.written_bytes;
      if (int error = disk_.flush()) fail(error, "the disk file");
    }
  }
  if (int error = disk_.flush()) fail(error, "the disk file");

  Manifest manifest(manifest_fd, "w");
  manifest.write_head({file.control().disk_id, file.control().membership});
  u64 saved = 0, room = folder_bytes - std::min(folder_bytes, kDiskHeaderBytes + disk_.used_bytes());
  for (u32 slot : slots) {
    auto value = table_.describe(slot);
    if (!value || (value->fields.size && !table_.has_disk_copy(slot))) continue;
    if (!manifest.write_row(*value, table_.disk_copy(slot), room)) break;
    ++saved;
    fault_point("save.row_written");
  }
  manifest.finish();
  fault_point("save.manifest_flushed");
  return saved;
}

bool Store::load(int manifest_fd) {
  std::lock_guard lock(mutex_);
  Manifest manifest(manifest_fd, "r");
  Manifest::Head head;
  if (!manifest.read_head(head) || head.disk_id != disk_terms_.id) return false;
  file.control().membership = head.membership;
  Stamps stamps = take_stamps(file.shape.max_keys);
  Table::Listed value;
  Chain on_disk;
  for (u64 now = wall_ns(); manifest.read_row(value, on_disk);) {
    if (value.fields.size > max_value_bytes() || (value.fields.expires_ns && value.fields.expires_ns <= now)) continue;
    table_.adopt_stub(value, on_disk, stamps.of(table_.totals().keys));
    fault_point("load.row_adopted");
  }
  return !manifest.is_damaged();
}

}  // namespace tensorway
