#include "store/read_counts.h"

#include <sys/mman.h>

#include <algorithm>

namespace tensorway {

ReadCounts::ReadCounts(int fd) {
  if (fd < 0) return;
  void* mapped = mmap(nullptr, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) fail(errno, "mapping the namespaces' counts");
  rows_ = static_cast<Row*>(mapped);
}

ReadCounts::~ReadCounts() {
  if (rows_) munmap(rows_, kFileBytes);
}

void ReadCounts::add(std::string_view space, u64 hits, u64 misses) const {
  if (!rows_ || hits + misses == 0) return;
  u64 hash = namespace_hash(space);
  Row* row;
  while (!(row = row_of(hash))) {
    // An empty row, or else the least used: namespaces that are only ever read must not fill the file.
    auto use = [](const Row& row) { return row.hash ? 1 + row.hits + row.misses : 0; };
    row = std::ranges::min_element(set_of(hash), set_of(hash) + kWays, {}, use);
    u64 earlier = row->hash;
    if (!row_of(hash) && row->hash.compare_exchange_strong(earlier, hash) && earlier) row->hits = 0, row->misses = 0;
  }
  if (hits) row->hits.fetch_add(hits, std::memory_order_relaxed);
  if (misses) row->misses.fetch_add(misses, std::memory_order_relaxed);
}

const ReadCounts::Row* ReadCounts::find(std::string_view space) const { return row_of(namespace_hash(space)); }

void ReadCounts::forget(std::string_view space) const {
  if (Row* row = row_of(namespace_hash(space))) row->hits = 0, row->misses = 0, row->hash = 0;
}

ReadCounts::Row* ReadCounts::row_of(u64 hash) const {
  for (u64 way = 0; rows_ && way < kWays; ++way) {
    if (set_of(hash)[way].hash.load(std::memory_order_relaxed) == hash) return set_of(hash) + way;
  }
  return nullptr;
}

}  // namespace tensorway
