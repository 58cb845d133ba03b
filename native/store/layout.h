// The memory file's format. Any change to what a field means needs a new kFileVersion.
//
//   header, writers | buckets | entries     written by the node alone; read-only in clients
//   shared | hints                          written by anyone; damage costs only hit rate or statistics
//   arena                                   records: a name, then a value, each padded to a line
//
// The record of a value on disk is a stub: its name, then the list of its extents in the disk file.
//
// Regions are zero when the file is made, and zero means empty everywhere.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

#include "base.h"
#include "copy/crc32c.h"
#include "store/liveness.h"

namespace tensorway {

constexpr u32 kFileVersion = 1;
constexpr u64 kFileMagic = 0x004d454d59415754;  // "TWAYMEM"
constexpr u32 kMaxWriters = 4096;
constexpr u32 kMaxIndexKeys = 1 << 30;

struct Shape {
  u64 memory_bytes;  // the most that the values in memory may add up to
  u64 arena_bytes;
  u64 max_keys;  // of every tier

  // A put fills a spare entry before the one that it replaces or evicts is free.
  u64 slots() const { return max_keys + 1; }
  u64 buckets() const { return max_keys / 4 + 1; }
};

// The magic and the version keep their places in every version.
struct Header {
  u64 magic;
  u32 version;
  u32 check;  // of what follows
  Shape shape;
  u8 boot_id[16];  // of the boot whose page cache holds the file; zero once it is flushed and closed

  u32 computed_check() const { return crc32c(&shape, sizeof(Header) - offsetof(Header, shape)); }
};

// A piece of the arena. A record or reservation that outruns it continues at the Link in the line after it.
struct Extent {
  u64 offset;
  u64 length;
  u64 end() const { return offset + length; }
};

struct Link {
  Extent next;
  u32 check;
  u32 computed_check(u64 own_offset) const { return crc32c(&next, sizeof next, crc32c(&own_offset, 8)); }
};

// The space that one writer may be copying into. Writer n holds an OFD lock on byte n of the file. Until the commit,
// the place of its first name holds the hash of the namespace that it counts against.
struct Reservation {
  Extent first;
  std::atomic<u64> bytes;
};

// Under which terms the values were stored. It is zero outside a cluster.
struct Membership {
  u64 node_id;
  u64 revision;  // in which the node owns every key that it holds
};

struct Control {
  Header header;
  u64 started_ns;  // when the last node to use the file started, or zero. Python keeps it, as it does the header.
  alignas(kLineBytes) std::atomic<u64> last_version;
  alignas(kLineBytes) std::atomic<u64> served_revision;  // zero outside a cluster, and between two revisions
  Membership membership;
  u64 disk_id;  // of the disk file that the stubs point into
  alignas(kLineBytes) Liveness liveness;
  alignas(4096) Reservation writers[kMaxWriters];
};

// Entries never move: one that finds its bucket full goes to the next, and is counted in each that it passed.
struct Bucket {
  static constexpr u32 kWidth = 7;
  std::atomic<u64> words[kWidth];  // hash << 32 | (slot + 1)
  std::atomic<u64> passed;
};

enum Tier : u8 { kMemoryTier, kDiskTier, kTiers };

struct EntryFields {
  Extent first;
  u64 size;
  u64 expires_ns;    // wall clock; zero is never
  u64 disk_extents;  // how many its stub lists; zero in memory
  u32 hash;
  u32 checksum;  // of the name and the value
  u16 name_bytes;
  Tier tier;
  u8 pin;     // zero: it may be evicted. Otherwise the number of copies that its writer wants in a cluster.
  u32 check;  // of what precedes

  u32 computed_check() const { return crc32c(this, offsetof(EntryFields, check)); }
  bool has_expired(u64 now) const { return expires_ns && expires_ns <= now; }
};

// The fields and the record are steady while the version is the same and not zero. Versions never repeat.
struct Entry {
  std::atomic<u64> version;
  EntryFields fields;
};

struct Hint {
  std::atomic<u64> stamp;          // of its last use; the lowest is evicted first
  std::atomic<u64> leased_until;   // wall clock
  std::atomic<u64> reading_until;  // wall clock: if it is replaced, a slow reader wants its bytes left alone
};

enum Transport : u8 { kShm, kTcp, kUcx, kTransports };

struct Latency {
  // Bucket n counts what took under 2^n microseconds of 1,024 ns, and the last one the rest.
  static constexpr u32 kBuckets = 23;
  std::atomic<u64> buckets[kBuckets], total_ns;

  void add_since(u64 started_ns) {
    u64 ns = steady_ns() - started_ns;
    buckets[std::min<u32>(std::bit_width(ns >> 10), kBuckets - 1)].fetch_add(1, std::memory_order_relaxed);
    total_ns.fetch_add(ns, std::memory_order_relaxed);
  }
};

// Whoever does the work counts it, so reads that make no round trip are counted too. The padding is room for
// more counters.
struct alignas(512) Counters {
  std::atomic<u64> hits[kTiers], read_bytes[kTiers], misses;
  std::atomic<u64> puts, written_bytes;
  std::atomic<u64> prefix_keys, prefix_hits;
  Latency gets_took, puts_took;
  std::atomic<u64> further_hits;  // of write-once keys, past the first node of their order
};

struct Shared {
  std::atomic<u64> last_stamp;
  Counters counters[kTransports];
};

static_assert(sizeof(Header) == 56 && sizeof(Bucket) == kLineBytes && sizeof(Entry) == kLineBytes);
static_assert(sizeof(Counters) == 512 && offsetof(Control, liveness) == 192);
static_assert(std::atomic<u64>::is_always_lock_free);

struct Offsets {
  // The largest page size, so that regions can be protected apart on any kernel.
  static constexpr u64 kAlignment = 64 * kKiB;
  u64 buckets, entries, shared, hints, arena, end;

  explicit Offsets(const Shape& shape)
      : buckets(sizeof(Control)),
        entries(buckets + shape.buckets() * sizeof(Bucket)),
        shared(round_up(entries + shape.slots() * sizeof(Entry), kAlignment)),
        hints(shared + sizeof(Shared)),
        arena(round_up(hints + shape.slots() * sizeof(Hint), kAlignment)),
        end(round_up(arena + shape.arena_bytes, kAlignment)) {}
};

constexpr u64 padded(u64 bytes) { return round_up(bytes, kLineBytes); }
constexpr u64 record_bytes(u64 name_bytes, u64 size) { return padded(name_bytes) + padded(size); }

inline u64 records_bytes(std::span<const Item> items) {
  u64 bytes = 0;
  for (const Item& item : items) bytes += record_bytes(item.name.size(), item.size);
  return bytes;
}

}  // namespace tensorway
