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

std::string_view namespace_of(std::string_view name) {
  return name.substr(sizeof(NameHeader), load<NameHeader>(name.data()).namespace_bytes);
}

}  // namespace

Store::Store(int fd, DiskTerms disk)
    : file(fd, MemoryFile::kNode),
      fd_(fd),
      free_(file.shape.arena_bytes),
      table_(file, free_, disk.bytes),
      writers_(kMaxWriters),
      disk_terms_(disk),
      spill_room_(std::min(disk.spill_room, file.shape.arena_bytes / 2)),
      disk_(disk.fd, file) {
  file.control().served_revision = 0;
  for (u32 writer = 0; writer < kMaxWriters; ++writer) {
    Reservation& reservation = file.control().writers[writer];
    auto chain = read_chain(file, reservation.first, reservation.bytes);
    if (!chain.empty() && is_locked(writer) && claim_chain(free_, chain)) {
      hold(writer, std::move(chain), reservation.bytes, false);
      lingering_.push_back(writer);
    } else {
      reservation.bytes = 0;
    }
  }
  fault_point("recover.reservations_kept");
  bool knows_disk = disk.id && disk.id == file.control().disk_id;
  table_.recover(knows_disk);
  fault_point("recover.index_rebuilt");
  if (!knows_disk) file.control().disk_id = disk.fresh_id;
  std::memset(static_cast<void*>(file.shared().counters), 0, sizeof(Shared::counters));
}

u64 Store::max_value_bytes() const {
  u64 longest_name = padded(sizeof(NameHeader) + kMaxNamespaceBytes + kMaxKeyBytes);
  return std::min(file.shape.memory_bytes,
                  file.shape.arena_bytes - advance_cap(file.shape) - longest_name - kLineBytes);
}

u32 Store::open_writer(int lock_fd) {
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

void Store::close_writer(u32 writer) {
  std::lock_guard lock(mutex_);
  writers_[writer].open = false;
  if (writers_[writer].bytes) lingering_.push_back(writer);
  reclaim(wall_ns());
}

void Store::fence(u32 writer) {
  std::lock_guard lock(mutex_);
  writers_[writer].fenced = true;
}

void Store::serve_revision(u64 revision) {
  std::lock_guard lock(mutex_);
  file.control().served_revision = revision;
}

u64 Store::keep_owned(const Placement* placement) {
  u64 dropped = 0;
  u32 cursor = 0;
  do {
    std::lock_guard lock(mutex_);
    cursor = scan(cursor, [&, now = wall_ns()](u32 slot) {
      if (!placement || placement->owner(table_.hash_of(slot)) != 0) table_.remove_slot(slot, now), ++dropped;
      return placement ? placement->size() / 4 : 0;
    });
  } while (cursor);
  return dropped;
}

Grant Store::reserve(u32 writer, u64 bytes, PutTerms terms, u64 patience_ns) {
  auto lock = lock_for(writer, 0);
  give_chain(free_, let_go(writer));
  if (bytes == 0 || bytes > file.shape.arena_bytes) return {};
  for (u64 deadline = steady_ns() + patience_ns;;) {
    reclaim(wall_ns());
    if (could_fit(padded(bytes))) return grant(writer, padded(bytes), terms.own_keys, false);
    if (steady_ns() >= deadline) return {};
    // Nothing signals the death of a lingering writer.
    released_.wait_for(lock, std::chrono::milliseconds(10));
    check_fence(writer);
  }
}

Grant Store::commit(u32 writer, std::span<const Item> items, PutTerms terms, u64 next_bytes) {
  auto lock = lock_for(writer, terms.revision);
  if (records_bytes(items) > writers_[writer].bytes) fail(EPROTO, "a commit is larger than its reservation");

  // Taken now, not when the call began: after a slow copy the values would arrive as the oldest in the cache.
  Stamps stamps = take_stamps(items.size());
  u64 now = wall_ns(), puts = 0, written = 0;
  // Not on every commit, since it takes a system call for each lingering writer.
  if (now - reclaimed_at_ > 10 * kMillisecond) reclaim(now);
  // The copy is over, so the file forgets the reservation first: a kill from here on frees what is
  // unpublished.
  for (ChainCutter reserved(free_, let_go(writer)); const Item& item : items) {
    u64 number = &item - items.data();
    fault_point("commit.reservation_forgotten");
    look_ahead(file, items, number);
    auto record = reserved.cut(record_bytes(item.name.size(), item.size));
    __builtin_prefetch(file.arena() + reserved.next_offset(), 1);  // where the next name goes
    if (item.status != Status::kOk) {
      ++checksum_failures_;
      give_chain(free_, record);
      continue;
    }
    ++puts, written += item.size;
    table_.publish(item, record, stamps.of(number), terms.ttl_ns ? now + terms.ttl_ns : 0, now, terms.own_keys + puts);
  }
  wake_spiller();
  file.shared().counters[terms.via].puts += puts;
  file.shared().counters[terms.via].written_bytes += written;
  fault_point("commit.all_published");

  u64 cap = advance_cap(file.shape);
  if (next_bytes == 0 || next_bytes > cap - std::min(cap, advance_bytes_)) return {};
  return grant(writer, padded(next_bytes), terms.own_keys + puts, true);
}

void Store::remove(u32 writer, std::span<Item> items, u64 revision) {
  auto lock = lock_for(writer, revision);
  for (u64 i = 0, now = wall_ns(); i < items.size(); ++i) {
    look_ahead(file, items, i);
    items[i].status = table_.remove(items[i], now) ? Status::kOk : Status::kMiss;
  }
}

void Store::verify(std::span<Item> items) {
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
    bool was_on_disk = table_.has_disk_copy(found->slot);
    if ((whole && sum == found->fields.checksum) || !table_.remove(item, wall_ns(), found->version)) {
      item.status = Status::kOk;
    } else if (was_on_disk) {
      note_disk_fault(EBADMSG);
    }
    ++checksum_failures_;
  }
}

// By bucket, where a key stays while it moves between the tiers. `visit` returns what it cost, in bytes or as if.
template <class Visit>
u32 Store::scan(u32 cursor, Visit visit) {
  constexpr u64 kStepCost = 256 * kKiB;
  for (u64 cost = 0; cursor < file.shape.buckets(); ++cursor, ++cost) {
    if (cost >= kStepCost) return cursor;
    for (u8 word = 0; word < Bucket::kWidth; ++word) {
      if (auto slot = table_.slot_at(cursor, word)) cost += kLineBytes + visit(*slot);
    }
  }
  return 0;
}

template <class Visit>
u32 Store::scan_names(u32 cursor, std::optional<std::string_view> space, Visit visit) {
  return scan(cursor, [&, now = wall_ns()](u32 slot) -> u64 {
    auto listed = table_.describe(slot);
    if (!listed || (space && namespace_of(listed->name) != *space)) return 0;
    if (!listed->fields.expires_ns || listed->fields.expires_ns > now) visit(slot, *listed);
    return listed->fields.name_bytes;
  });
}

u32 Store::list(u32 cursor, std::optional<std::string_view> space, std::vector<Table::Listed>& listed) {
  std::lock_guard lock(mutex_);
  return scan_names(cursor, space, [&](u32, Table::Listed& entry) { listed.push_back(std::move(entry)); });
}

u32 Store::clear(u32 writer, u32 cursor, std::string_view space, u64 revision, u64& removed) {
  auto lock = lock_for(writer, revision);
  return scan_names(cursor, space, [&, now = wall_ns()](u32 slot, Table::Listed&) {
    table_.remove_slot(slot, now);
    ++removed;
  });
}

Store::Usage Store::usage() {
  std::lock_guard lock(mutex_);
  reclaim(wall_ns());
  table_.remove_expired(wall_ns());
  return {table_.totals(), reserved_bytes_, checksum_failures_, disk_errors_, disk_.writes, disk_.written_bytes};
}

std::unique_lock<std::mutex> Store::lock_for(u32 writer, u64 revision) {
  std::unique_lock lock(mutex_);
  check_fence(writer);
  check_revision(file, revision);
  return lock;
}

void Store::check_fence(u32 writer) const {
  if (writers_[writer].fenced) fail(ECANCELED, "the client has reconnected since it sent this");
}

bool Store::is_locked(u32 writer) const {
  flock range = writer_lock(F_WRLCK, writer);
  return fcntl(fd_, F_OFD_GETLK, &range) < 0 || range.l_type != F_UNLCK;
}

void Store::reclaim(u64 now) {
  reclaimed_at_ = now;
  table_.sweep_retired(now);
  std::erase_if(lingering_, [&](u32 writer) {
    if (is_locked(writer)) return false;
    give_chain(free_, let_go(writer));
    return true;
  });
}

// Whether there would be room with every value evicted. Each reserved extent may cost two links: its own, and
// one for the hole before it.
bool Store::could_fit(u64 bytes) const {
  return bytes + reserved_bytes_ + (2 * reserved_extents_ + 1) * kLineBytes <= file.shape.arena_bytes;
}

Stamps Store::take_stamps(u64 keys) {
  // Anyone may write the counter. Were it to fall back or wrap, every new value would be the next to go.
  auto& shared = file.shared().last_stamp;
  if (u64 stamp = shared; stamp < last_stamp_ || stamp >> 63) shared = last_stamp_;
  Stamps stamps{.keys = keys};
  stamps.take(file);
  last_stamp_ = std::max(last_stamp_, stamps.top);
  return stamps;
}

bool Store::make_room(u64 bytes, u64 own_keys, bool in_advance) {
  // With no slack, holes would be filled as soon as they appear and never merge.
  u64 now = wall_ns(), slack = file.shape.arena_bytes / 64;
  // With a disk, values set out early, so that their space is free by the time that it is needed.
  const u64& leaving = table_.totals().leaving_bytes;
  while (spill_room_ && free_.bytes() + leaving < bytes + slack + spill_room_ && table_.evict_spare(now, own_keys)) {
  }
  wake_spiller();
  // A put that may never come is no reason to drop a spill, or to break a lease.
  if (in_advance && spill_room_) return free_.has_room(bytes, slack);
  while (!free_.has_room(bytes, slack) && (table_.drop_waiting() || table_.evict_spare(now, own_keys))) {
  }
  while (!free_.has_room(bytes, 0)) {
    if (in_advance || !(table_.drop_waiting() || table_.evict_any(now, own_keys) || table_.drop_spilled(now)))
      return false;
  }
  wake_spiller();
  return true;
}

Grant Store::grant(u32 writer, u64 bytes, u64 own_keys, bool in_advance) {
  if (!make_room(bytes, own_keys, in_advance)) return {};
  Chain extents = take_linked(file, free_, bytes);
  fault_point("reserve.room_made");
  Reservation& reservation = file.control().writers[writer];
  reservation.first = extents.front();
  fault_point("reserve.half_recorded");
  reservation.bytes = bytes;
  fault_point("reserve.recorded");
  Grant granted{extents.front(), bytes};
  hold(writer, std::move(extents), bytes, in_advance);
  return granted;
}

void Store::hold(u32 number, Chain extents, u64 bytes, bool in_advance) {
  Writer& writer = writers_[number];
  reserved_bytes_ += bytes, reserved_extents_ += extents.size(), advance_bytes_ += in_advance ? bytes : 0;
  writer.extents = std::move(extents), writer.bytes = bytes, writer.in_advance = in_advance;
}

Chain Store::let_go(u32 number) {
  Writer& writer = writers_[number];
  file.control().writers[number].bytes = 0;
  u64 bytes = std::exchange(writer.bytes, 0);
  reserved_bytes_ -= bytes, reserved_extents_ -= writer.extents.size();
  advance_bytes_ -= writer.in_advance ? bytes : 0;
  if (bytes) released_.notify_all();
  return std::exchange(writer.extents, {});
}

}  // namespace tensorway
