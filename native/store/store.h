// The node's side of the memory file: reserve, commit, delete. Every method is thread-safe.
//
// A reservation is recorded in the file before it is granted. It is reused only once its writer is provably
// gone, never after a timeout: a writer that was only paused would finish its copy into whoever got the space
// next.
#pragma once

#include <condition_variable>
#include <mutex>

#include "cluster/placement.h"
#include "store/disk_file.h"

namespace tensorway {

struct Grant {
  Extent first;
  u64 bytes;  // zero: there is no room
};

struct PutTerms {
  u64 ttl_ns;
  u64 own_keys;  // that the put's earlier windows stored, and that outlive leased values as this window's will
  Transport via;
  u64 revision;
};

struct DiskTerms {
  int fd = -1;
  u64 bytes = 0;       // for values; zero without a disk
  u64 spill_room = 0;  // of the arena, kept for evicted values to wait in
  // Only an index or a manifest that knows the file's id describes it. Any other index gives it the fresh one.
  u64 id = 0, fresh_id = 0;
};

class Store {
 public:
  struct Usage {
    Table::Totals totals;
    u64 reserved_bytes, checksum_failures, disk_errors, disk_writes, disk_written_bytes;
  };

  // Recovers what the file holds. `fd` must stay open, and have no locks of its own.
  Store(int fd, DiskTerms disk);
  const MemoryFile file;

  u64 max_value_bytes() const;

  // A writer in another process is given a `lock_fd` of its own, which is locked here on its behalf. The
  // node's own threads pass -1. Fails with EUSERS past kMaxWriters.
  u32 open_writer(int lock_fd);
  void close_writer(u32 writer);
  // From now on its commits and deletes fail with ECANCELED.
  void fence(u32 writer);

  // From now on, requests of any other revision throw Moved. Zero refuses them all.
  void serve_revision(u64 revision);
  // Drops the keys that member zero does not own, or all of them. Returns how many.
  u64 keep_owned(const Placement* placement);

  // Replaces the writer's reservation, evicting for it. If other writers hold too much, it waits for them,
  // and evicts nothing in vain.
  Grant reserve(u32 writer, u64 bytes, PutTerms terms, u64 patience_ns);
  // Publishes the items that are kOk, from records laid out in order in the reservation, and frees the rest
  // of it. Returns a reservation of `next_bytes`, if advance reservations are below their cap.
  Grant commit(u32 writer, std::span<const Item> items, PutTerms terms, u64 next_bytes);
  void remove(u32 writer, std::span<Item> items, u64 revision);
  // Drops each value that fails its checksum. Those that pass are kOk.
  void verify(std::span<Item> items);

  // These take a bounded step from `cursor`, and return the next one, or zero at the end.
  u32 list(u32 cursor, std::optional<std::string_view> space, std::vector<Table::Listed>& listed);
  u32 clear(u32 writer, u32 cursor, std::string_view space, u64 revision, u64& removed);
  Usage usage();

  // Writes evicted values to disk, until the disk has a fault to report, whose errno it returns, or until it is
  // stopped.
  std::optional<int> spill();
  void stop_spilling();
  // Brings the first few of these values that are on disk into memory, and marks them as from there.
  void fetch(std::span<Item> items, bool any_size);
  // For a clean stop, once nothing else uses the store: copies values to disk for at most about `patience_ns`, and
  // lists all that are there. Returns how many. If the memory is kept too, no value on disk is dropped for a copy.
  u64 save(int manifest_fd, u64 folder_bytes, u64 patience_ns, bool keeps_memory);
  // Fills an empty store from a manifest. False if that is damaged, or another disk file's.
  bool load(int manifest_fd);

 private:
  struct Writer {
    bool open, fenced, in_advance;
    Chain extents;
    u64 bytes;
  };

  std::unique_lock<std::mutex> lock_for(u32 writer, u64 revision);
  bool is_locked(u32 writer) const;
  void reclaim(u64 now);
  void check_fence(u32 writer) const;
  bool could_fit(u64 bytes) const;
  Stamps take_stamps(u64 keys);
  bool make_room(u64 bytes, u64 own_keys, bool in_advance);
  Grant grant(u32 writer, u64 bytes, u64 own_keys, bool in_advance);
  void hold(u32 writer, Chain extents, u64 bytes, bool in_advance);
  Chain let_go(u32 writer);
  template <class Visit>
  u32 scan(u32 cursor, Visit visit);
  template <class Visit>
  u32 scan_names(u32 cursor, std::optional<std::string_view> space, Visit visit);
  void wake_spiller();
  void note_disk_fault(int error);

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

  const DiskTerms disk_terms_;
  const u64 spill_room_;
  DiskFile disk_;
  std::condition_variable spill_wanted_;
  u64 spill_at_ = 0;  // how many bytes the sleeping spiller waits for
  u64 full_since_ = 0, disk_errors_ = 0;
  int disk_news_ = 0;
  bool stopping_ = false;
};

}  // namespace tensorway
