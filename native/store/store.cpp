#include "store/store.h"

#include <fcntl.h>

#include <utility>

namespace tensorway {
namespace {

flock writer_lock(short type, u32 writer) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = writer, .l_len = 1};
}

// Idle clients keep their advance reservations, so together they get only a small share.
u64 advance_cap(const Shape& shape) { return std::min(shape.memory_bytes / 32, 64 * kMiB); }

// With none, holes would be filled as soon as they appear and never merge.
u64 slack(const Shape& shape) { return shape.arena_bytes / 64; }

u64 pinnable(const Pool& pool) {
  return pool.max_pinned.value_bytes - std::min(pool.max_pinned.value_bytes, pool.pinned.value_bytes);
}

}  // namespace

CacheStore::CacheStore(int fd, DiskTerms disk, const Quotas& quotas, int read_counts_fd)
    : file(fd, MemoryFile::kNode, read_counts_fd),
      fd_(fd),
      disk_terms_(disk),
      spill_room_(std::min(disk.spill_room, file.shape.arena_bytes / 2)),
      free_(file.shape.arena_bytes),
      disk_space_(disk.bytes),
      pools_(file, quotas, spill_room_, disk.bytes),
      index_(file, free_, disk_space_, pools_),
      writers_(kMaxWriters),
      disk_(disk.fd, file) {
  file.control().served_revision = 0;
  for (u32 writer = 0; writer < kMaxWriters; ++writer) {
    Reservation& reservation = file.control().writers[writer];
    Chain chain;
    if (read_chain(file, reservation.first, reservation.bytes, chain) && is_locked(writer) &&
        claim_chain(free_, chain)) {
      writers_[writer].pool = pools_.pool_of_hash(tensorway::load<u64>(file.arena() + chain.front().offset));
      hold(writer, std::move(chain), reservation.bytes, false);
      lingering_.push_back(writer);
    } else {
      reservation.bytes = 0;
    }
  }
  fault_point("recover.reservations_kept");
  bool knows_disk = disk.id && disk.id == file.control().disk_id;
  index_.recover(knows_disk);
  fault_point("recover.index_rebuilt");
  if (!knows_disk) file.control().disk_id = disk.fresh_id;
  // The last node may have ended before it had erased what it freed.
  if (disk.bytes) disk_space_.mark_dirty({0, disk_.used_bytes()});
  std::memset(static_cast<void*>(file.shared().counters), 0, sizeof(Shared::counters));
}

u64 CacheStore::max_value_bytes() const {
  u64 longest_name = padded(sizeof(NameHeader) + kMaxNamespaceBytes + kMaxKeyBytes);
  return std::min(file.shape.memory_bytes,
                  file.shape.arena_bytes - advance_cap(file.shape) - longest_name - kLineBytes);
}

u32 CacheStore::open_writer(int lock_fd) {
  std::lock_guard lock(mutex_);
  reclaim(wall_ns());
  for (u32 left = kMaxWriters; left > 0; --left) {
    u32 writer = next_writer_++ % kMaxWriters;
    if (writers_[writer].open || writers_[writer].bytes || is_locked(writer)) continue;
    flock range = writer_lock(F_RDLCK, writer);
    if (lock_fd >= 0 && fcntl(lock_fd, F_OFD_SETLK, &range) < 0) fail(errno, "locking the memory file");
    writers_[writer] = {.open = true};
    return writer;
  }
  fail(EUSERS, "the node has all the connections that it can take");
}

void CacheStore::close_writer(u32 writer) {
  std::lock_guard lock(mutex_);
  writers_[writer].open = false;
  if (writers_[writer].bytes) lingering_.push_back(writer);
  reclaim(wall_ns());
}

void CacheStore::fence(u32 writer) {
  std::lock_guard lock(mutex_);
  writers_[writer].fenced = true;
}

void CacheStore::serve_revision(u64 revision) {
  std::lock_guard lock(mutex_);
  file.control().served_revision = revision;
}

u64 CacheStore::keep_owned(const Placement* placement) {
  u64 dropped = 0;
  u32 cursor = 0;
  do {
    std::lock_guard lock(mutex_);
    cursor = scan(cursor, [&, now = wall_ns()](u32 slot) {
      bool is_owned = placement && placement->owner(index_.hash_of(slot)) == 0;
      if (!is_owned && !index_.is_write_once(slot)) index_.remove_slot(slot, now), ++dropped;
      return placement ? placement->size() / 4 : 0;
    });
    wake_spiller();
  } while (cursor);
  return dropped;
}

Grant CacheStore::reserve(u32 writer, u64 bytes, std::span<const Item> items, PutTerms terms, u64 max_wait_ns) {
  auto lock = lock_for(writer, 0);
  give_chain(free_, let_go(writer));
  if (bytes == 0 || bytes > file.shape.arena_bytes) return {};
  bytes = padded(bytes);
  u32& pool = writers_[writer].pool;
  if (!items.empty()) {
    pool = pools_.pool_of(namespace_of(items[0].name));
    auto is_admitted = [&](const Item& item) { return index_.admits(item, terms.pin); };
    if (!std::ranges::all_of(items, is_admitted)) drop_dead_pins();
    if (std::ranges::none_of(items, is_admitted)) return {};
  }
  for (u64 deadline = steady_ns() + max_wait_ns;;) {
    reclaim(wall_ns());
    if (has_its_turn(pools_[pool], bytes) && could_fit(pool, bytes, true)) break;
    if (!could_fit(pool, bytes, false) && drop_dead_pins()) continue;
    if (steady_ns() >= deadline || !could_fit(pool, bytes, false)) return {};
    // Nothing signals the death of a lingering writer.
    released_.wait_for(lock, std::chrono::milliseconds(10));
    check_fence(writer);
  }
  make_room_in_pool(bytes, items, {pool, terms.own_keys});
  return grant(writer, bytes, terms.own_keys, kPut);
}

void CacheStore::turn_away(std::span<Item> items, u8 pin) {
  std::lock_guard lock(mutex_);
  for (Item& item : items) item.status = index_.holds(item, pin) ? Status::kOk : Status::kNoSpace;
}

Grant CacheStore::commit(u32 writer, std::span<Item> items, PutTerms terms, u64 next_bytes) {
  auto lock = lock_for(writer, terms.revision);
  if (records_bytes(items) > writers_[writer].bytes) fail(EPROTO, "a commit is larger than its reservation");

  // Taken now, not when the call began: after a slow copy the values would arrive as the oldest in the cache.
  Stamps stamps = take_stamps(items.size());
  u64 now = wall_ns(), puts = 0, written = 0;
  // Not on every commit, since it takes a system call for each lingering writer.
  if (now - reclaimed_at_ > 10 * kMillisecond) reclaim(now);
  // The copy is over, so the file forgets the reservation first: a kill from here on frees what is
  // unpublished.
  for (ChainCutter reserved(free_, let_go(writer)); Item& item : items) {
    u64 number = &item - items.data();
    fault_point("commit.reservation_forgotten");
    look_ahead(file, items, number);
    auto record = reserved.cut(record_bytes(item.name.size(), item.size));
    __builtin_prefetch(file.arena() + reserved.next_offset(), 1);  // where the next name goes
    // Any copy of a write-once value will do, so a put never costs one its pin.
    bool old_stays = index_.totals().pinned_keys && index_.holds(item, terms.pin + 1);
    if (item.status != Status::kOk) {
      ++checksum_failures_;
    } else if (!old_stays && !index_.admits(item, terms.pin)) {
      drop_dead_pins();
      old_stays = !index_.admits(item, terms.pin);
      if (old_stays && !index_.holds(item, terms.pin)) item.status = Status::kNoSpace;
    }
    if (item.status != Status::kOk || old_stays) {
      give_chain(free_, record);
      continue;
    }
    ++puts, written += item.size;
    u64 expires_ns = terms.ttl_ns ? now + terms.ttl_ns : 0;
    index_.publish(item, record, {stamps.of(number), expires_ns, terms.pin}, now,
                   terms.pin ? 0 : terms.own_keys + puts);
  }
  wake_spiller();
  file.shared().counters[terms.via].puts += puts;
  file.shared().counters[terms.via].written_bytes += written;
  fault_point("commit.all_published");

  if (!items.empty()) writers_[writer].pool = pools_.pool_of(namespace_of(items[0].name));
  const Pool& pool = pools_[writers_[writer].pool];
  u64 cap = advance_cap(file.shape);
  if (puts == 0 || next_bytes == 0 || next_bytes > cap - std::min(cap, advance_bytes_) ||
      pool.advance_bytes + next_bytes > pool.max_advance_bytes ||
      pool.used(kArena) + next_bytes > pool.max_arena_bytes) {
    return {};
  }
  return grant(writer, padded(next_bytes), terms.own_keys + puts, kAdvance);
}

void CacheStore::remove(u32 writer, std::span<Item> items, u64 revision) {
  auto lock = lock_for(writer, revision);
  u64 free_on_disk = disk_space_.free.bytes(), spills = index_.spills_under_way();
  for (u64 i = 0, now = wall_ns(); i < items.size(); ++i) {
    look_ahead(file, items, i);
    items[i].status = index_.remove(items[i], now) ? Status::kOk : Status::kMiss;
  }
  free_.settle();
  if (disk_space_.free.bytes() > free_on_disk || index_.spills_under_way() < spills) await_erasure(lock);
}

void CacheStore::verify(std::span<Item> items, bool is_trusted) {
  for (Item& item : items) {
    item.status = Status::kMiss;
    auto found = find(file, item);
    if (!found) continue;
    Extent cursor = found->fields.first;
    u32 sum = 0;
    auto add = [&](u8* data, u64 size) { sum = crc32c(data, size, sum); };
    // One that has gone back to disk since is not worth reading again.
    bool whole = found->fields.tier == kMemoryTier && file.walk(cursor, item.name.size(), add) &&
                 file.walk(cursor, found->fields.size, add);
    std::lock_guard lock(mutex_);
    bool was_on_disk = index_.has_disk_copy(found->slot);
    if ((whole && sum == found->fields.checksum) || !index_.remove(item, wall_ns(), found->version)) {
      item.status = Status::kOk;
    } else if (was_on_disk) {
      note_disk_fault(EBADMSG);
    }
    checksum_failures_ += is_trusted || item.status != Status::kOk;
  }
}

// By bucket, where a key stays while it moves between the tiers. `visit` returns what it cost, in bytes or as if.
template <class Visit>
u32 CacheStore::scan(u32 cursor, Visit visit) {
  constexpr u64 kStepCost = 256 * kKiB, kBucketsAhead = 4;
  for (u64 cost = 0; cursor < file.shape.buckets(); ++cursor, ++cost) {
    if (cost >= kStepCost) return cursor;
    if (cursor + kBucketsAhead < file.shape.buckets()) {
      for (u64 word : file.bucket(cursor + kBucketsAhead).words) index_.prefetch_slot(slot_of(word));
    }
    for (u8 word = 0; word < Bucket::kWidth; ++word) {
      if (auto slot = index_.slot_at(cursor, word)) cost += kLineBytes + visit(*slot);
    }
  }
  free_.settle();
  return 0;
}

template <class Visit>
u32 CacheStore::scan_selection(u32 cursor, const Selection& wanted, Visit visit) {
  u32 number = 0;
  if (wanted.space) {
    auto found = pools_.find(*wanted.space);
    if (!found || pools_.space(number = *found).keys == 0) return 0;
  }
  return scan(cursor, [&](u32 slot) -> u64 {
    if (wanted.space && index_.namespace_at(slot) != number) return 0;
    if (wanted.only_pinned && !index_.is_pinned(slot)) return 0;
    if (wanted.plain != wanted.write_once && index_.is_write_once(slot) != wanted.write_once) return 0;
    return visit(slot);
  });
}

u32 CacheStore::list(u32 cursor, const Selection& wanted, std::vector<IndexWriter::Listed>& listed) {
  std::lock_guard lock(mutex_);
  return scan_selection(cursor, wanted, [&, now = wall_ns()](u32 slot) -> u64 {
    auto value = index_.describe(slot);
    if (!value || value->fields.has_expired(now)) return 0;
    return listed.emplace_back(std::move(*value)).fields.name_bytes;
  });
}

u32 CacheStore::clear(u32 writer, u32 cursor, const Selection& wanted, u64 revision, u64& removed) {
  auto lock = lock_for(writer, revision);
  cursor = scan_selection(cursor, wanted, [&, now = wall_ns()](u32 slot) {
    removed += !file.entry(slot).fields.has_expired(now);
    index_.remove_slot(slot, now);
    return 0;
  });
  cursor ? wake_spiller() : await_erasure(lock);
  return cursor;
}

CacheStore::Usage CacheStore::usage() {
  std::lock_guard lock(mutex_);
  reclaim(wall_ns());
  index_.remove_expired(wall_ns());
  wake_spiller();
  return {index_.totals(),
          reserved_bytes_,
          checksum_failures_,
          disk_errors_,
          disk_stalls_,
          disk_.writes,
          disk_.written_bytes,
          was_stalled_ && is_disk_stalled(),
          pinnable(pools_[Pools::kCommon])};
}

std::vector<CacheStore::NamespaceUsage> CacheStore::namespaces() {
  std::lock_guard lock(mutex_);
  std::vector<NamespaceUsage> all;
  for (Namespace& space : pools_.spaces()) {
    const Pool& pool = pools_[space.pool];
    all.push_back({std::move(space), pool.quota == Pool::kNoLimit ? 0 : pool.quota, pinnable(pool)});
  }
  return all;
}

CacheStore::Lock CacheStore::lock_for(u32 writer, u64 revision) {
  Lock lock(mutex_);
  check_fence(writer);
  check_revision(file, revision);
  return lock;
}

void CacheStore::check_fence(u32 writer) const {
  if (writers_[writer].fenced) fail(ECANCELED, "the client has reconnected since it sent this");
}

bool CacheStore::is_locked(u32 writer) const {
  flock range = writer_lock(F_WRLCK, writer);
  return fcntl(fd_, F_OFD_GETLK, &range) < 0 || range.l_type != F_UNLCK;
}

void CacheStore::reclaim(u64 now) {
  reclaimed_at_ = now;
  index_.sweep_retired(now);
  std::erase_if(lingering_, [&](u32 writer) {
    if (is_locked(writer)) return false;
    give_chain(free_, let_go(writer));
    return true;
  });
}

// Pins that have expired or are damaged count until they are dropped. Returns whether there were any.
bool CacheStore::drop_dead_pins() {
  u64 pinned = index_.totals().pinned_keys;
  index_.remove_expired(wall_ns());
  // The search passes every key, so it gets a hundredth of the time.
  if (u64 began = steady_ns(); began >= next_pin_search_) {
    checksum_failures_ += index_.drop_damaged_pins();
    next_pin_search_ = began + 100 * (steady_ns() - began);
  }
  return index_.totals().pinned_keys < pinned;
}

// Whether there would be room with every value evicted that may be. Each reserved extent may cost two links: its own,
// and one for the hole before it.
bool CacheStore::could_fit(u32 pool, u64 bytes, bool beside_reservations) const {
  if (beside_reservations) bytes += reserved_bytes_ + 2 * reserved_extents_ * kLineBytes;
  bytes += kLineBytes + pools_.protected_bytes(pool);
  return bytes <= file.shape.arena_bytes || bytes <= file.shape.arena_bytes + pools_.borrowed_bytes(pool);
}

// Writers that stall keep their reservations, so together a pool's stay within its share. One alone may be larger: a
// client sizes its windows by the node, and the common pool may use what the quotas leave.
bool CacheStore::has_its_turn(const Pool& pool, u64 bytes) const {
  return pool.reserved_bytes == pool.advance_bytes ||
         pool.used(kArena) - pool.evictable.record_bytes + bytes <= pool.share[kArena];
}

// A pool pays for its reservations with its own values, but for those that the put is about to replace.
void CacheStore::make_room_in_pool(u64 bytes, std::span<const Item> items, Claimant claimant) {
  const Pool& pool = pools_[claimant.pool];
  if (pool.used(kArena) + bytes <= pool.max_arena_bytes) return;
  for (const Item& item : items) {
    if (item.size > pool.quota || find(file, item)) bytes -= std::min(bytes, record_bytes(item.name.size(), item.size));
  }
  for (u64 now = wall_ns(); pool.used(kArena) + bytes > pool.max_arena_bytes;) {
    if (!index_.evict_from(claimant.pool, now, claimant)) break;
  }
}

Stamps CacheStore::take_stamps(u64 keys) {
  // Anyone may write the counter. Were it to fall back or wrap, every new value would be the next to go.
  auto& shared = file.shared().last_stamp;
  if (u64 stamp = shared; stamp < last_stamp_ || stamp >> 63) shared = last_stamp_;
  Stamps stamps{.keys = keys};
  stamps.take(file);
  last_stamp_ = std::max(last_stamp_, stamps.top);
  return stamps;
}

// With a disk, values set out early, so that their space is free by the time that it is needed.
void CacheStore::keep_spill_room(u64 bytes, Claimant claimant) {
  const u64& leaving = index_.totals().leaving_bytes;
  for (u64 now = spill_room_ ? wall_ns() : 0;
       spill_room_ && free_.bytes() + leaving < bytes + slack(file.shape) + spill_room_;) {
    if (!index_.evict_spare(now, claimant)) break;
  }
  wake_spiller();
}

bool CacheStore::make_room(u64 bytes, Claimant claimant, Purpose purpose) {
  // A fetch borrows the spills' room, so that one which never ends has evicted nothing.
  if (purpose != kFetch) keep_spill_room(bytes, claimant);
  // A put that may never come is no reason to drop a spill, or to break a lease.
  if (purpose == kAdvance && spill_room_) return free_.has_room(bytes, slack(file.shape));
  u64 now = wall_ns();
  while (!free_.has_room(bytes, slack(file.shape)) && (index_.drop_waiting() || index_.evict_spare(now, claimant))) {
  }
  while (!free_.has_room(bytes, 0)) {
    if (purpose == kAdvance || !(index_.drop_waiting() || index_.evict_any(now, claimant) ||
                                 index_.drop_spilled(claimant.pool, now) || drop_dead_pins())) {
      return false;
    }
  }
  wake_spiller();
  return true;
}

Grant CacheStore::grant(u32 writer, u64 bytes, u64 own_keys, Purpose purpose) {
  u32 pool = writers_[writer].pool;
  if (!make_room(bytes, {pool, own_keys}, purpose)) return {};
  Chain extents = take_linked(file, free_, bytes);
  if (pools_.size() > 1 && extents.front().length)
    std::memcpy(file.arena() + extents.front().offset, &pools_[pool].hash, 8);
  fault_point("reserve.room_made");
  Reservation& reservation = file.control().writers[writer];
  reservation.first = extents.front();
  fault_point("reserve.half_recorded");
  reservation.bytes = bytes;
  fault_point("reserve.recorded");
  Grant granted{extents.front(), bytes};
  hold(writer, std::move(extents), bytes, purpose == kAdvance);
  return granted;
}

void CacheStore::hold(u32 number, Chain extents, u64 bytes, bool in_advance) {
  WriterState& writer = writers_[number];
  count_reserved(writer.pool, bytes, extents.size(), in_advance, 1);
  writer.extents = std::move(extents), writer.bytes = bytes, writer.in_advance = in_advance;
}

Chain CacheStore::let_go(u32 number) {
  WriterState& writer = writers_[number];
  file.control().writers[number].bytes = 0;
  u64 bytes = std::exchange(writer.bytes, 0);
  count_reserved(writer.pool, bytes, writer.extents.size(), writer.in_advance, -1);
  if (bytes) released_.notify_all();
  return std::exchange(writer.extents, {});
}

void CacheStore::count_reserved(u32 pool, u64 bytes, u64 extents, bool in_advance, int sign) {
  reserved_bytes_ += sign * bytes, pools_[pool].reserved_bytes += sign * bytes, reserved_extents_ += sign * extents;
  if (in_advance) advance_bytes_ += sign * bytes, pools_[pool].advance_bytes += sign * bytes;
}

}  // namespace tensorway
