// Reading the store with no lock and no help from the node. Clients and the node's own threads share this.
#pragma once

#include <optional>

#include "store/memory_file.h"

namespace tensorway {

constexpr u64 kMaxLease = 24 * 3600 * kSecond;

// A call takes one stamp for each of its keys, the highest for the first, so earlier keys outlive later ones.
struct Stamps {
  u64 top = 0;  // zero until the call's first round
  u64 keys = 0;

  void take(const MemoryFile& file);
  u64 of(u64 position) const { return top - std::min(top, position); }
};

struct Found {
  u32 slot;
  u64 version;
  EntryFields fields;
};

inline u64 home_bucket(const Shape& shape, u32 hash) {
  // A CRC is linear in its input, and keys are often regular: the multiplication spreads them.
  return u64(u32(hash * 0x9E3779B1u)) * shape.buckets() >> 32;
}
inline u64 next_bucket(const Shape& shape, u64 number) { return number + 1 == shape.buckets() ? 0 : number + 1; }
inline u64 index_word(u32 hash, u32 slot) { return u64(hash) << 32 | (slot + 1); }
inline u32 slot_of(u64 word) { return u32(word) - 1; }

// Throws Moved, unless the node serves this revision. Zero is a client that knows of no cluster.
inline void check_revision(const MemoryFile& file, u64 revision) {
  if (revision && revision != file.control().served_revision.load(std::memory_order_acquire)) throw Moved();
}

// The published entry of this name, expired or not. A key that is being replaced is never missed.
std::optional<Found> find(const MemoryFile& file, const Item& item);
// Whether everything read from this entry's record so far belongs to it.
bool is_steady(const MemoryFile& file, const Found& found);
// Loads what find() will need for the next few items, their cache misses overlapping. Call it for each item.
void look_ahead(const MemoryFile& file, std::span<const Item> items, u64 number);

void find_existing(const MemoryFile& file, std::span<Item> items);
// Marks the leading run that is present as kOk, used and leased, and the rest as kMiss.
void find_prefix(const MemoryFile& file, std::span<Item> items, Stamps& stamps, u64 lease_ns, Transport via,
                 Counting counting);

// One round of a get: construct, copy `spans`, then confirm(). A value on disk is left as kOnDisk.
class Reading {
 public:
  struct Options {
    bool any_size;
    bool hold;  // an earlier round was disturbed
    Counting counting;
  };
  Reading(const MemoryFile& file, std::span<Item> items, Stamps& stamps, Options options);
  // Turns kOk into kDisturbed for each value that changed under the copy.
  void confirm(Transport via);
  // Whether all that has been copied of this item's spans so far belongs to it.
  bool is_undisturbed(u32 item) const { return is_steady(file_, found_[item]); }

  std::vector<Span> spans;  // of the items that are kOk

 private:
  const MemoryFile& file_;
  std::span<Item> items_;
  std::vector<Found> found_;
  bool hold_;
  Counting counting_;
};

}  // namespace tensorway
