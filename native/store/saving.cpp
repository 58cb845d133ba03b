// What a clean stop leaves of the store, and what the next start makes of it.
#include <utility>

#include "store/manifest.h"
#include "store/store.h"

namespace tensorway {

CacheStore::Saved CacheStore::save(int manifest_fd, u64 folder_bytes, u64 max_ns, bool keeps_memory) {
  std::lock_guard lock(mutex_);
  u64 started = steady_ns(), deadline = started + max_ns;
  auto room = [&] { return folder_bytes - std::min(folder_bytes, kDiskHeaderBytes + disk_.used_bytes()); };
  std::vector<u32> slots = index_.by_worth();
  Manifest manifest(manifest_fd, "w");
  allocate_manifest(manifest, room());
  // Listing the keys takes about three times as long as ordering them did, and counts for more than any copy.
  u64 copy_deadline = deadline - std::min(3 * (steady_ns() - started), max_ns / 2);
  copy_to_disk(slots, copy_deadline, !keeps_memory);
  // The next node erases whatever there is no time for.
  for (Extent extent : disk_space_.take_dirty()) {
    if (steady_ns() < copy_deadline) disk_.erase({&extent, 1});
  }
  if (int error = disk_.flush()) fail(error, "the disk file");

  manifest.write_head({file.control().disk_id, file.control().membership});
  Saved saved{};
  for (u64 i = 0, max_bytes = room(); i < slots.size(); ++i) {
    if (i % 4096 == 4095 && steady_ns() > deadline + kSecond) break;
    if (i + 16 < slots.size()) index_.prefetch_slot(slots[i + 16]);
    if (i + 8 < slots.size()) index_.prefetch_name(slots[i + 8]);
    auto value = index_.describe(slots[i]);
    if (!value || (value->fields.size && !index_.has_disk_copy(slots[i]))) continue;
    if (!manifest.write_row(*value, index_.disk_copy(slots[i]), max_bytes)) break;
    ++saved.keys, saved.pinned_keys += value->fields.pin != 0;
    fault_point("save.row_written");
  }
  manifest.finish();
  fault_point("save.manifest_flushed");
  return saved;
}

// Without a manifest every value is lost, so on a full file system the oldest make room for it.
void CacheStore::allocate_manifest(Manifest& manifest, u64 max_bytes) {
  u64 bytes = 4 * kKiB;
  // A copy that is yet to be made may come to lie in two extents.
  for (u32 slot = 0; slot < index_.slots(); ++slot) {
    if (u16 name_bytes = index_.name_bytes(slot))
      bytes += Manifest::row_bytes(name_bytes, std::max<u64>(index_.disk_copy(slot).size(), 2));
  }
  bytes = std::min(bytes, max_bytes);
  for (u64 step = bytes; bytes && is_out_of_room(manifest.allocate(bytes)) && disk_.punches_holes; step *= 2) {
    for (u64 enough = disk_space_.free.bytes() + step, now = wall_ns(); disk_space_.free.bytes() < enough;) {
      bool has_shrunk = false;
      for (u32 pool = 0; pool < pools_.size() && !has_shrunk; ++pool) has_shrunk = index_.shrink_disk(pool, now);
      if (!has_shrunk) break;
    }
    if (!disk_space_.is_dirty()) return;
    disk_.erase(disk_space_.take_dirty());
    // Some file systems hand out freed blocks only once their journal has them.
    disk_.flush();
  }
}

// The values that are worth most are written first, since time may run out.
void CacheStore::copy_to_disk(std::span<const u32> slots, u64 deadline, bool may_evict) {
  bool was_full = false;
  for (u64 begin = 0, end = 0, flushed = 0, now = wall_ns(); begin < slots.size() && steady_ns() < deadline;
       begin = end) {
    for (u64 bytes = 0; end < slots.size() && bytes < kSpillBytes; ++end) {
      if (end + 16 < slots.size()) index_.prefetch_slot(slots[end + 16]);
      if (!index_.has_disk_copy(slots[end])) bytes += kLineBytes + file.entry(slots[end]).fields.size;
    }
    auto copies = index_.begin_copies(slots.subspan(begin, end - begin), may_evict, now);
    auto errors = disk_.write(copies);
    fault_point("save.values_written");
    for (u64 i = 0; i < copies.size(); ++i) index_.end_copy(copies[i], errors[i] == 0);
    // It tries again in the room of older values. If even that fails, more of them would be dropped in vain.
    if (std::ranges::any_of(errors, is_out_of_room)) {
      if (std::exchange(was_full, true)) return;
      disk_space_.withhold_free(), end = begin;
    }
    // As it goes, so that the deadline bounds the flush too.
    if (disk_.written_bytes - flushed >= 8 * kSpillBytes) {
      flushed = disk_.written_bytes;
      if (int error = disk_.flush()) fail(error, "the disk file");
    }
  }
}

std::pair<bool, u64> CacheStore::load(int manifest_fd) {
  std::lock_guard lock(mutex_);
  Manifest manifest(manifest_fd, "r");
  Manifest::Head head;
  if (!manifest.read_head(head) || head.disk_id != disk_terms_.id) return {false, 0};
  file.control().membership = head.membership;
  Stamps stamps = take_stamps(file.shape.max_keys);
  u64 pins = 0;
  // A few rows at a time, so that their buckets' cache misses overlap.
  std::vector<std::pair<IndexWriter::Listed, Chain>> rows(32);
  for (u64 now = wall_ns(), count = rows.size(); count == rows.size();) {
    for (count = 0; count < rows.size() && manifest.read_row(rows[count].first, rows[count].second); ++count) {
      __builtin_prefetch(&file.bucket(home_bucket(file.shape, rows[count].first.fields.hash)), 1);
    }
    for (auto& [value, on_disk] : std::span(rows).first(count)) {
      if (value.fields.has_expired(now)) continue;
      pins += value.fields.pin != 0;
      if (value.fields.size > max_value_bytes()) continue;
      index_.adopt_stub(value, on_disk, stamps.of(index_.totals().keys));
      fault_point("load.row_adopted");
    }
  }
  u64 pins_left_out = pins - std::min(pins, index_.totals().pinned_keys);
  index_.claim_stubs();
  return {!manifest.is_damaged(), pins_left_out};
}

void CacheStore::keep_only_pinned() {
  std::lock_guard lock(mutex_);
  for (u32 slot : index_.by_worth()) {
    if (!index_.is_pinned(slot)) index_.remove_slot(slot, ~u64{0});
  }
  std::vector<Extent> holes;
  free_.find_holes({0, file.shape.arena_bytes}, holes);
  for (Extent hole : holes) file.discard(hole);
}

}  // namespace tensorway
