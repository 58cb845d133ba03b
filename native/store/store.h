// The node's side of the memory file: reserve, commit, delete. Every method is thread-safe.
//
// A reservation is recorded in the file before it is granted. It is reused only once its writer is provably
// gone, never after a timeout: a writer that was only paused would finish its copy into whoever got the space
// next.
#pragma once

#include <condition_variable>
#include <mutex>

#include "store/table.h"

namespace tensorway {

struct Grant {
  Extent first;
  u64 bytes;  // zero: there is no room
};

struct PutTerms {
  u64 ttl_ns;
  u64 own_keys;  // that the put's earlier windows stored, and that outlive leased values as this window's will
  Transport via;
};

class Store {
 public:
  struct Usage {
    Table::Totals totals;
    u64 reserved_bytes, checksum_failures;
  };

  // Recovers what the file holds. `fd` must stay open, and have no locks of its own.
  explicit Store(int fd);
  const MemoryFile file;

  u64 max_value_bytes() const;

  // A writer in another process is given a `lock_fd` of its own, which is locked here on its behalf. The
  // node's own threads pass -1. Fails with EUSERS past kMaxWriters.
  u32 open_writer(int lock_fd);
  void close_writer(u32 writer);
  // From now on its commits and deletes fail with ECANCELED.
  void fence(u32 writer);

  // Replaces the writer's reservation, evicting for it. If other writers hold too much, it waits for them,
  // and evicts nothing in vain.
  Grant reserve(u32 writer, u64 bytes, PutTerms terms, u64 patience_ns);
  // Publishes the items that are kOk, from records laid out in order in the reservation, and frees the rest
  // of it. Returns a reservation of `next_bytes`, if advance reservations are below their cap.
  Grant commit(u32 writer, std::span<const Item> items, PutTerms terms, u64 next_bytes);
  void remove(u32 writer, std::span<Item> items);
  // Drops each value that fails its checksum. Those that pass are kOk.
  void verify(std::span<Item> items);

  // These take a bounded step from `cursor`, and return the next one, or zero at the end.
  u32 list(u32 cursor, std::optional<std::string_view> space, std::vector<Table::Listed>& listed);
  u32 clear(u32 writer, u32 cursor, std::string_view space, u64& removed);
  Usage usage();

 private:
  struct Writer {
    bool open, fenced, in_advance;
    std::vector<Extent> extents;
    u64 bytes;
  };

  std::unique_lock<std::mutex> lock_for(u32 writer);
  bool is_locked(u32 writer) const;
  void reclaim(u64 now);
  void check_fence(u32 writer) const;
  bool could_fit(u64 bytes) const;
  Stamps take_stamps(u64 keys);
  Grant grant(u32 writer, u64 bytes, u64 own_keys, bool in_advance);
  void hold(u32 writer, std::vector<Extent> extents, u64 bytes, bool in_advance);
  std::vector<Extent> let_go(u32 writer);
  template <class Visit>
  u32 scan(u32 cursor, std::optional<std::string_view> space, Visit visit);

  const int fd_;
  std::mutex mutex_;
  std::condition_variable released_;
  FreeSpace free_;
  Table table_;
  std::vector<Writer> writers_;
  std::vector<u32> lingering_;  // closed, but perhaps still copying
  u32 next_writer_ = 0;
  u64 reserved_bytes_ = 0, reserved_extents_ = 0, advance_bytes_ = 0;
  u64 reclaimed_at_ = 0, last_stamp_ = 0, checksum_failures_ = 0;
};

}  // namespace tensorway
