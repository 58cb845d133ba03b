// Shards mapped into memory, with the columns of src/tensorway/shards/table.py that say where their samples lie.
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
  // Sample i has the fields from first[i] to first[i + 1], each at its distance from base[i]. The columns must outlive
  // this. What they hold is not trusted.
  struct Table {
    Column first, base, distance, size;
  };

  explicit MappedShards(Table table) : table_(table) {}
  MappedShards(const MappedShards&) = delete;
  ~MappedShards();

  // Maps the shard that has the next `samples` samples. The descriptor is not kept.
  void add(int fd, u64 size, u64 samples);

  struct Plan {
    std::vector<Range> fields;
    std::vector<u32> shards;
    u64 total_bytes = 0;
  };
  // False if there is no such sample, or a field lies outside its shard.
  bool locate(std::span<const std::int64_t> samples, Plan& plan) const;
  // Fills each field's `to`. False if a shard has been cut, or cannot be read.
  bool read(const Plan& plan) const;

 private:
  struct Shard {
    const u8* data;
    u64 size;
    // The rest of the page in which a file was cut reads as zeros, so each read ends with its last byte that was not.
    u64 witness_offset;
    u8 witness;
  };

  const Table table_;
  std::vector<Shard> shards_;
  std::vector<u64> ends_;  // for each shard, the samples in it and in those before
};

}  // namespace tensorway
