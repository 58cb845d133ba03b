// Hits and misses for each namespace, in a small file of its own that readers share with the node. Whoever reads
// counts, so damage costs only statistics. The file ends with the node's process.
#pragma once

#include <atomic>

#include "base.h"

namespace tensorway {

// FNV-1a, and never zero. A CRC would do for the index, but would let two of a few thousand namespaces collide.
inline u64 namespace_hash(std::string_view space) {
  u64 hash = 0xcbf29ce484222325;
  for (u8 byte : space) hash = (hash ^ byte) * 0x100000001b3;
  return hash | 1;
}

class ReadCounts {
 public:
  struct alignas(32) Row {
    std::atomic<u64> hash, hits, misses;
  };
  static constexpr u64 kSetBits = 12, kWays = 8, kFileBytes = (kWays << kSetBits) * sizeof(Row);

  // The mapping outlives `fd`. With -1, nothing is counted.
  explicit ReadCounts(int fd);
  ~ReadCounts();
  ReadCounts(const ReadCounts&) = delete;

  void add(std::string_view space, u64 hits, u64 misses) const;
  const Row* find(std::string_view space) const;
  void forget(std::string_view space) const;

 private:
  Row* set_of(u64 hash) const { return rows_ + (hash * 0x9E3779B97F4A7C15 >> (64 - kSetBits)) * kWays; }
  Row* row_of(u64 hash) const;

  Row* rows_ = nullptr;
};

}  // namespace tensorway
