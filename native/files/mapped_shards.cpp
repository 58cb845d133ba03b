#include "files/mapped_shards.h"

#include <sys/mman.h>

#include <algorithm>

namespace tensorway {

u64 Column::operator[](u64 i) const {
  return width == 1 ? *at(i) : width == 2 ? load<u16>(at(i)) : width == 4 ? load<u32>(at(i)) : load<u64>(at(i));
}

MappedShards::~MappedShards() {
  for (const Shard& shard : shards_) munmap(const_cast<u8*>(shard.data), shard.size);
}

void MappedShards::add(int fd, u64 size, u64 records) {
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) fail(errno, "mmap");
  shards_.push_back({static_cast<u8*>(data), size});
  ends_.push_back((ends_.empty() ? 0 : ends_.back()) + records);
}

bool MappedShards::locate(std::span<const std::int64_t> records, Plan& plan) const {
  plan.fields.reserve(4 * records.size());
  // Each record's rows are far from the last one's, and the loop below would wait for them one by one.
  for (u64 record : records) {
    if (ends_.empty() || record >= std::min(ends_.back(), table_.base.count)) return false;
    u64 row = table_.first[record];
    if (std::max(row, table_.first[record + 1]) > table_.size.count) return false;
    for (auto address : {table_.base.at(record), table_.distance.at(row), table_.size.at(row), table_.checksum.at(row)})
      __builtin_prefetch(address);
  }
  for (u64 record : records) {
    u64 number = std::ranges::upper_bound(ends_, record) - ends_.begin();
    const Shard& shard = shards_[number];
    u64 base = table_.base[record];
    for (u64 row = table_.first[record], end = table_.first[record + 1]; row < end; ++row) {
      u64 offset = base + table_.distance[row], size = table_.size[row];
      if (offset > shard.size || size > shard.size - offset) return false;
      plan.fields.push_back({shard.data + offset, nullptr, size, u32(table_.checksum[row])});
      plan.total_bytes += size;
    }
  }
  return true;
}

}  // namespace tensorway
