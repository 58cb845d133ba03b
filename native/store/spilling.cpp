// The store's side of the disk tier. Bytes move while the lock is not held, so no put waits for the disk.
#include <utility>

#include "store/store.h"

namespace tensorway {
namespace {

using namespace std::chrono_literals;

// Long enough to gather a large write from small values.
constexpr auto kSpillDelay = 20ms;
// While spills go on, they overwrite what is freed sooner and more cheaply than it could be erased.
constexpr auto kEraseDelay = 1s;
constexpr u64 kFetchBytes = 16 * kMiB;
constexpr u64 kFullFor = 30 * kSecond;
// A disk that takes longer than this, and 32 ns for each byte, has stalled. Writes may queue behind others' for a
// while.
constexpr u64 kReadAllowance = 1500 * kMillisecond, kWriteAllowance = 5 * kSecond, kAllowancePerByte = 32;

bool is_overdue(const std::multiset<u64>& deadlines) { return !deadlines.empty() && *deadlines.begin() < steady_ns(); }

}  // namespace

template <class Work>
void CacheStore::on_disk(Lock& lock, std::multiset<u64>& deadlines, u64 allowed_ns, Work work) {
  auto deadline = deadlines.insert(steady_ns() + allowed_ns);
  if (std::exchange(watcher_sleeps_, false)) watch_wanted_.notify_one();
  lock.unlock();
  work();
  lock.lock();
  deadlines.erase(deadline);
}

bool CacheStore::is_disk_stalled() const { return is_overdue(read_deadlines_) || is_overdue(write_deadlines_); }

std::optional<int> CacheStore::await_disk_fault() {
  for (Lock lock(mutex_); !stopping_;) {
    if (disk_news_) return std::exchange(disk_news_, 0);
    if (!std::exchange(was_stalled_, is_disk_stalled()) && was_stalled_) return ++disk_stalls_, ETIMEDOUT;
    watcher_sleeps_ = read_deadlines_.empty() && write_deadlines_.empty();
    watcher_sleeps_ ? watch_wanted_.wait(lock) : void(watch_wanted_.wait_for(lock, 100ms));
  }
  return {};
}

void CacheStore::note_disk_fault(int error) {
  ++disk_errors_, disk_news_ = error;
  watch_wanted_.notify_one();
}

void CacheStore::spill() {
  const u64 batch_bytes = std::min({kSpillBytes, disk_terms_.bytes / 32, spill_room_ / 4});
  const u64& leaving = index_.totals().leaving_bytes;
  auto is_urgent = [&] { return stopping_ || erasures_done_ < erasures_wanted_; };
  for (Lock lock(mutex_); !stopping_;) {
    spill_at_ = 1, spiller_sleeps_ = true;
    spill_wanted_.wait(lock, [&] { return leaving > 0 || disk_space_.is_dirty() || is_urgent(); });
    spill_at_ = 1, spiller_sleeps_ = false;
    bool is_idle = !spill_wanted_.wait_for(lock, kEraseDelay, [&] { return leaving > 0 || is_urgent(); });
    spill_at_ = batch_bytes;
    if (!is_idle) spill_wanted_.wait_for(lock, kSpillDelay, [&] { return leaving >= batch_bytes || is_urgent(); });
    spill_at_ = 0;
    if (stopping_) return;
    if (is_idle || is_urgent()) erase_freed(lock);
    if (leaving > 0) spill_batch(lock, batch_bytes);
  }
}

void CacheStore::spill_batch(Lock& lock, u64 bytes) {
  if (full_since_ && steady_ns() - full_since_ > kFullFor) full_since_ = 0, disk_space_.release_withheld();
  auto spills = index_.begin_spills(bytes, wall_ns());
  fault_point("spill.room_made");
  std::vector<int> errors;
  if (!spills.empty()) bytes = std::max(bytes, file.entry(spills[0].slot).fields.size);
  on_disk(lock, write_deadlines_, kWriteAllowance + kAllowancePerByte * bytes, [&] {
    errors = disk_.write(spills);
    fault_point("spill.written");
  });
  for (u64 i = 0, now = wall_ns(); i < spills.size(); ++i) {
    index_.end_spill(spills[i], errors[i] == 0, now);
    if (errors[i]) note_disk_fault(errors[i]);
  }
  // For a while the file makes do with the room that it has, and its oldest values give way as usual.
  if (std::ranges::any_of(errors, is_out_of_room)) full_since_ = steady_ns(), disk_space_.withhold_free();
}

// Only this thread takes room on disk, so none of these extents is written to meanwhile.
void CacheStore::erase_freed(Lock& lock) {
  u64 wanted = erasures_wanted_;
  std::vector<Extent> freed = disk_space_.take_dirty();
  // In steps, so that a long task is not taken for a stall, and does not hold up a stop, which erases the rest.
  for (Extent extent : freed) {
    for (u64 at = extent.offset, size; at < extent.end(); at += size) {
      size = std::min(extent.end() - at, 256 * kMiB);
      int error = 0;
      auto erase = [&] { error = disk_.erase({{{at, size}}}); };
      stopping_ ? disk_space_.mark_dirty({at, size}) : on_disk(lock, write_deadlines_, kWriteAllowance + size, erase);
      if (error) note_disk_fault(error);
    }
  }
  erasures_done_ = wanted;
  erased_.notify_all();
}

void CacheStore::await_erasure(Lock& lock) {
  if (!disk_terms_.bytes) return;
  u64 wanted = ++erasures_wanted_;
  spill_wanted_.notify_one();
  if (!is_disk_stalled()) erased_.wait_for(lock, 250ms, [&] { return erasures_done_ >= wanted || stopping_; });
}

void CacheStore::stop_spilling() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  spill_wanted_.notify_one(), watch_wanted_.notify_one();
}

void CacheStore::wake_spiller() {
  if (spill_at_ && (index_.totals().leaving_bytes >= spill_at_ || (spiller_sleeps_ && disk_space_.is_dirty()))) {
    spill_at_ = 0, spill_wanted_.notify_one();
  }
}

void CacheStore::fetch(std::span<Item> items, bool any_size) {
  if (!disk_terms_.bytes) return;
  auto wanted_on_disk = [&, now = wall_ns()](const Item& item) {
    auto found = find(file, item);
    bool is_wanted = found && found->fields.tier == kDiskTier && (any_size || found->fields.size == item.size);
    return is_wanted && !found->fields.has_expired(now) ? found : std::nullopt;
  };
  if (std::ranges::none_of(items, [&](const Item& item) { return wanted_on_disk(item).has_value(); })) return;

  std::vector<IndexWriter::Transfer> fetches;
  std::vector<Item*> fetched;
  std::vector<u64> sizes;
  Lock lock(mutex_);
  Chain later;
  u32 pool = pools_.pool_of(namespace_of(items[0].name));
  u64 bytes = 0, later_bytes = 0, limit = std::min({kFetchBytes, file.shape.memory_bytes / 4, pools_[pool].quota / 4});
  for (Item& item : items) {
    auto found = wanted_on_disk(item);
    if (!found || index_.drop_if_unreadable(found->slot)) continue;
    u64 size = record_bytes(item.name.size(), found->fields.size);
    if (later_bytes > 0 || (bytes > 0 && bytes + size > limit)) {
      if ((later_bytes += size) > 2 * kFetchBytes) break;
      std::ranges::copy(index_.disk_copy(found->slot), std::back_inserter(later));
      continue;
    }
    fetches.push_back(index_.begin_fetch(*found));
    fetched.push_back(&item), sizes.push_back(size), bytes += size;
  }
  // A read cannot be called off, and keeps its memory for as long as the disk hangs. The client asks again.
  auto may_begin = [&] {
    return !is_overdue(read_deadlines_) && (fetching_bytes_ == 0 || fetching_bytes_ + bytes <= spill_room_ / 4);
  };
  if (fetches.empty() || !released_.wait_for(lock, 100ms, may_begin) || !could_fit(pool, bytes, true) ||
      !make_room(bytes, {pool}, kFetch)) {
    return;
  }
  u64 extents = 0;
  for (ChainCutter room(free_, take_linked(file, free_, bytes)); auto& fetch : fetches) {
    auto record = room.cut(sizes[&fetch - fetches.data()]);
    fetch.record.assign(record.begin(), record.end());
    extents += record.size();
  }
  // It is the spills' room, and no pool's.
  reserved_bytes_ += bytes, reserved_extents_ += extents, fetching_bytes_ += bytes;
  std::vector<int> errors;
  on_disk(lock, read_deadlines_, kReadAllowance + kAllowancePerByte * bytes, [&] {
    errors = disk_.read(fetches, later);
    fault_point("fetch.read");
  });
  reserved_bytes_ -= bytes, reserved_extents_ -= extents, fetching_bytes_ -= bytes;

  take_stamps(0);
  // The reader checks each value, as it does one that was in memory.
  u64 kept = 0;
  for (u64 i = 0, now = wall_ns(); i < fetches.size(); ++i) {
    kept += fetched[i]->from_disk = index_.end_fetch(fetches[i], errors[i] == 0, now, kept + 1);
    if (errors[i]) note_disk_fault(errors[i]);
  }
  released_.notify_all();
  keep_spill_room(0, {pool, kept});
}

}  // namespace tensorway
