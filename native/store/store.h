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
  u8 pin;
};

struct DiskTerms {
  int fd = -1;
  u64 bytes = 0;       // for values; zero without a disk
  u64 spill_room = 0;  // of the arena, kept for evicted values to wait in
  // Only an index or a manifest that knows the file's id describes it. Any other index gives it the fresh one.
  u64 id = 0, fresh_id = 0;
};

// Which keys a scan is about.
struct Selection {
  std::optional<std::string_view> space;  // none: every namespace
  bool plain = true, write_once = true;
  bool only_pinned = false;
};

class CacheStore {
 public:
  struct Usage {
    IndexWriter::Totals totals;
    u64 reserved_bytes, checksum_failures, disk_errors, disk_stalls, disk_writes, disk_written_bytes;
    bool is_disk_stalled;
    u64 pinnable_bytes;  // how much more the namespaces without a quota may pin
  };
  struct NamespaceUsage {
    Namespace space;
    u64 quota, pinnable_bytes;  // the quota is zero if it has none
  };
  struct Saved {
    u64 keys, pinned_keys;
  };

  // Recovers what the file holds. `fd` must stay open, and have no locks of its own.
  CacheStore(int fd, DiskTerms disk, const Quotas& quotas = {}, int read_counts_fd = -1);
  const MemoryFile file;
  std::optional<LivenessOwner> alive;

  u64 max_value_bytes() const;

  // A writer in another process is given a `lock_fd` of its own, which is locked here on its behalf. The
  // node's own threads pass -1. Fails with EUSERS past kMaxWriters.
  u32 open_writer(int lock_fd);
  void close_writer(u32 writer);
  // From now on its commits and deletes fail with ECANCELED.
  void fence(u32 writer);

  // From now on, requests of any other revision throw Moved. Zero refuses them all.
  void serve_revision(u64 revision);
  // Drops the plain keys that member zero does not own, or all of them. Returns how many.
  u64 keep_owned(const Placement* placement);

  // Replaces the writer's reservation, evicting for it. If other writers hold too much, it waits for them, and evicts
  // nothing in vain. It counts against the namespace of `items`, or without them, of the writer's last put.
  Grant reserve(u32 writer, u64 bytes, std::span<const Item> items, PutTerms terms, u64 max_wait_ns);
  // Answers a put that got no reservation: kNoSpace, or kOk for a write-once key that needs none.
  void turn_away(std::span<Item> items, u8 pin);
  // Publishes the items that are kOk, from records laid out in order in the reservation, and frees the rest of it.
  // Those that their pool cannot keep become kNoSpace. Returns a reservation of `next_bytes`, if advance reservations
  // are below their cap.
  Grant commit(u32 writer, std::span<Item> items, PutTerms terms, u64 next_bytes);
  // This and clear() wait a moment for the values to be erased from the disk.
  void remove(u32 writer, std::span<Item> items, u64 revision);
  // Drops each value that fails its checksum. Those that pass are kOk, and count as damaged on their way only if
  // the client is trusted to say so.
  void verify(std::span<Item> items, bool is_trusted = true);

  // These take a bounded step from `cursor`, and return the next one, or zero at the end.
  u32 list(u32 cursor, const Selection& wanted, std::vector<IndexWriter::Listed>& listed);
  u32 clear(u32 writer, u32 cursor, const Selection& wanted, u64 revision, u64& removed);
  Usage usage();
  std::vector<NamespaceUsage> namespaces();

  // spilling.cpp

  // Writes evicted values to disk, and erases freed ones, until it is stopped.
  void spill();
  // Waits until the disk has a fault to report, and returns its errno: ETIMEDOUT if it has stalled. Empty once stopped.
  std::optional<int> await_disk_fault();
  void stop_spilling();
  // Brings the first few of these values that are on disk into memory, and marks them as from there. While earlier
  // reads hold their share of the memory, or one has stalled, it brings none.
  void fetch(std::span<Item> items, bool any_size);

  // saving.cpp. These are for a clean stop and a start, when nothing else uses the store.

  // Copies values to disk for at most about `max_ns`, and lists all that are there. If the memory is kept too, no value
  // on disk is dropped for a copy.
  Saved save(int manifest_fd, u64 folder_bytes, u64 max_ns, bool keeps_memory);
  // Fills an empty store from a manifest. False if that is damaged, or another disk file's; and how many of its pinned
  // values found no room.
  std::pair<bool, u64> load(int manifest_fd);
  // Drops every value that is not pinned, and gives its memory back to the system.
  void keep_only_pinned();

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum Purpose { kPut, kAdvance, kFetch };
  struct WriterState {
    bool open, fenced, in_advance;
    u32 pool;
    Chain extents;
    u64 bytes;
  };

  Lock lock_for(u32 writer, u64 revision);
  bool is_locked(u32 writer) const;
  void reclaim(u64 now);
  bool drop_dead_pins();
  void check_fence(u32 writer) const;
  bool could_fit(u32 pool, u64 bytes, bool beside_reservations) const;
  bool has_its_turn(const Pool& pool, u64 bytes) const;
  void make_room_in_pool(u64 bytes, std::span<const Item> items, Claimant claimant);
  Stamps take_stamps(u64 keys);
  void keep_spill_room(u64 bytes, Claimant claimant);
  bool make_room(u64 bytes, Claimant claimant, Purpose purpose);
  Grant grant(u32 writer, u64 bytes, u64 own_keys, Purpose purpose);
  void hold(u32 writer, Chain extents, u64 bytes, bool in_advance);
  Chain let_go(u32 writer);
  void count_reserved(u32 pool, u64 bytes, u64 extents, bool in_advance, int sign);
  template <class Visit>
  u32 scan(u32 cursor, Visit visit);
  template <class Visit>
  u32 scan_selection(u32 cursor, const Selection& wanted, Visit visit);

  void wake_spiller();
  void spill_batch(Lock& lock, u64 bytes);
  void erase_freed(Lock& lock);
  void await_erasure(Lock& lock);
  template <class Work>
  void on_disk(Lock& lock, std::multiset<u64>& deadlines, u64 allowed_ns, Work work);
  bool is_disk_stalled() const;
  void note_disk_fault(int error);
  void allocate_manifest(class Manifest& manifest, u64 max_bytes);
  void copy_to_disk(std::span<const u32> slots, u64 deadline, bool may_evict);

  const int fd_;
  const DiskTerms disk_terms_;
  const u64 spill_room_;
  std::mutex mutex_;
  std::condition_variable released_;
  FreeSpace free_;
  DiskSpace disk_space_;
  Pools pools_;
  IndexWriter index_;
  std::vector<WriterState> writers_;
  std::vector<u32> lingering_;  // closed, but perhaps still copying
  u32 next_writer_ = 0;
  u64 reserved_bytes_ = 0, reserved_extents_ = 0, advance_bytes_ = 0;
  u64 reclaimed_at_ = 0, next_pin_search_ = 0, last_stamp_ = 0, checksum_failures_ = 0;

  DiskFile disk_;
  std::condition_variable spill_wanted_, erased_, watch_wanted_;
  u64 spill_at_ = 0;  // how many bytes the waiting spiller wants
  bool spiller_sleeps_ = false, watcher_sleeps_ = false;
  u64 erasures_wanted_ = 0, erasures_done_ = 0;
  std::multiset<u64> read_deadlines_, write_deadlines_;  // of what is under way; past them, the disk has stalled
  u64 fetching_bytes_ = 0;
  u64 full_since_ = 0, disk_errors_ = 0, disk_stalls_ = 0;
  int disk_news_ = 0;
  bool was_stalled_ = false, stopping_ = false;
};

}  // namespace tensorway
