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

Store::Store(int fd)
    : file(fd, MemoryFile::kNode), fd_(fd), free_(file.shape.arena_bytes), table_(file, free_), writers_(kMaxWriters) {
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
  table_.recover();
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

Grant Store::reserve(u32 writer, u64 bytes, PutTerms terms, u64 patience_ns) {
  auto lock = lock_for(writer);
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
  auto lock = lock_for(writer);
  if (records_bytes(items) > writers_[writer].bytes) fail(EPROTO, "a commit is larger than its reservation");

  // Taken now, not when the call began: after a slow copy the values would arrive as the oldest in the cache.
  Stamps stamps = take_stamps(items.size());
  u64 now = wall_ns(), puts = 0, written = 0;
  // Not on every commit, since it takes a system call for each lingering writer.
  if (now - reclaimed_at_ > 10 * kMillisecond) reclaim(now);
  // The copy is over, so the file forgets the reservation first: a kill from here on frees what is
  // unpublished.
  std::vector<Extent> reserved = let_go(writer), record;
  auto rest = std::span(reserved);
  for (u64 i = 0; i < items.size(); ++i) {
    look_ahead(file, items, i);
    const Item& item = items[i];
    record.clear();
    for (u64 left = record_bytes(item.name.size(), item.size); left > 0; left -= record.back().length) {
      if (rest[0].length == 0) {
        if (record.empty()) free_.give({rest[0].offset, kLineBytes});  // a link between two records
        rest = rest.subspan(1);
      }
      record.push_back({rest[0].offset, std::min(left, rest[0].length)});
      rest[0] = {record.back().end(), rest[0].length - record.back().length};
    }
    __builtin_prefetch(file.arena() + rest[0].offset, 1);  // where the next name goes
    if (item.status != Status::kOk) {
      ++checksum_failures_;
      give_chain(free_, record);
      continue;
    }
    ++puts, written += item.size;
    table_.publish(item, record, stamps.of(i), terms.ttl_ns ? now + terms.ttl_ns : 0, now, terms.own_keys + puts);
  }
  give_chain(free_, rest);
  file.shared().counters[terms.via].puts += puts;
  file.shared().counters[terms.via].written_bytes += written;

  u64 cap = advance_cap(file.shape);
  if (next_bytes == 0 || next_bytes > cap - std::min(cap, advance_bytes_)) return {};
  return grant(writer, padded(next_bytes), terms.own_keys + puts, true);
}

void Store::remove(u32 writer, std::span<Item> items) {
  auto lock = lock_for(writer);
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
    bool whole = file.walk(cursor, item.name.size(), add) && file.walk(cursor, found->fields.size, add);
    std::lock_guard lock(mutex_);
    if ((whole && sum == found->fields.checksum) || !table_.remove(item, wall_ns(), found->version)) {
      item.status = Status::kOk;
    }
    ++checksum_failures_;
  }
}

template <class Visit>
u32 Store::scan(u32 cursor, std::optional<std::string_view> space, Visit visit) {
  constexpr u64 kStepBytes = 256 * kKiB;
  for (u64 bytes = 0, now = wall_ns(); cursor < table_.slots_used(); ++cursor, bytes += kLineBytes) {
    if (bytes >= kStepBytes) return cursor;
    auto listed = table_.describe(cursor);
    if (!listed || (space && namespace_of(listed->name) != *space)) continue;
    bytes += listed->name.size();
    if (!listed->expires_ns || listed->expires_ns > now) visit(cursor, *listed);
  }
  return 0;
}

u32 Store::list(u32 cursor, std::optional<std::string_view> space, std::vector<Table::Listed>& listed) {
  std::lock_guard lock(mutex_);
  return scan(cursor, space, [&](u32, Table::Listed& entry) { listed.push_back(std::move(entry)); });
}

u32 Store::clear(u32 writer, u32 cursor, std::string_view space, u64& removed) {
  auto lock = lock_for(writer);
  return scan(cursor, space, [&, now = wall_ns()](u32 slot, Table::Listed&) {
    table_.remove_slot(slot, now);
    ++removed;
  });
}

Store::Usage Store::usage() {
  std::lock_guard lock(mutex_);
  reclaim(wall_ns());
  table_.remove_expired(wall_ns());
  return {table_.totals(), reserved_bytes_, checksum_failures_};
}

std::unique_lock<std::mutex> Store::lock_for(u32 writer) {
  std::unique_lock lock(mutex_);
  check_fence(writer);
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

Grant Store::grant(u32 writer, u64 bytes, u64 own_keys, bool in_advance) {
  u64 now = wall_ns();
  // With no slack, holes would be filled as soon as they appear and never merge.
  while (!free_.has_room(bytes, file.shape.arena_bytes / 64) && table_.evict_spare(now, own_keys)) {
  }
  while (!free_.has_room(bytes, 0)) {
    // A put that may never come is no reason to break a lease.
    if (in_advance || !table_.evict_any(now, own_keys)) return {};
  }
  auto extents = free_.take(bytes);
  for (u64 i = 0; i + 1 < extents.size(); ++i) {
    Link link{extents[i + 1]};
    link.check = link.computed_check(extents[i].end());
    std::memcpy(file.arena() + extents[i].end(), &link, sizeof link);
  }
  Reservation& reservation = file.control().writers[writer];
  reservation.first = extents.front();
  reservation.bytes = bytes;
  Grant granted{extents.front(), bytes};
  hold(writer, std::move(extents), bytes, in_advance);
  return granted;
}

void Store::hold(u32 number, std::vector<Extent> extents, u64 bytes, bool in_advance) {
  Writer& writer = writers_[number];
  reserved_bytes_ += bytes, reserved_extents_ += extents.size(), advance_bytes_ += in_advance ? bytes : 0;
  writer.extents = std::move(extents), writer.bytes = bytes, writer.in_advance = in_advance;
}

std::vector<Extent> Store::let_go(u32 number) {
  Writer& writer = writers_[number];
  file.control().writers[number].bytes = 0;
  u64 bytes = std::exchange(writer.bytes, 0);
  reserved_bytes_ -= bytes, reserved_extents_ -= writer.extents.size();
  advance_bytes_ -= writer.in_advance ? bytes : 0;
  if (bytes) released_.notify_all();
  return std::exchange(writer.extents, {});
}

}  // namespace tensorway
