// Shards mapped into memory, with the columns of shards/storage/records.py that say where their records lie.
#pragma once

#include <span>
#include <vector>

#include "files/gather.h"

namespace tensorway {

// Unsigned numbers of 1, 2, 4 or 8 bytes.
struct Column {
  const void* data;
  u64 width, count;
  const u8* at(u64 i) const { return static_cast<const u8*>(data) + i * width; }
  u64 operator[](u64 i) const;
};

class MappedShards {
 public:
  // Record i has the fields from first[i] to first[i + 1], each at its distance from base[i]. The columns must outlive
  // this. What they hold is not trusted.
  struct Table {
    Column first, base, distance, size, checksum;
  };

  explicit MappedShards(Table table) : table_(table) {}
  MappedShards(const MappedShards&) = delete;
  ~MappedShards();

  // Maps the shard that has the next `records` records. The descriptor is not kept.
  void add(int fd, u64 size, u64 records);

  struct Plan {
    std::vector<Range> fields;
    u64 total_bytes = 0;
  };
  // False if there is no such record, or a field lies outside its shard.
  bool locate(std::span<const std::int64_t> records, Plan& plan) const;

 private:
  struct Shard {
    const u8* data;
    u64 size;
  };

  const Table table_;
  std::vector<Shard> shards_;
  std::vector<u64> ends_;  // for each shard, the records in it and in those before
};

}  // namespace tensorway
