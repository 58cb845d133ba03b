#include "files/mapped_shards.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace tensorway {
namespace {

constexpr u64 kMaxTailBytes = 128 * kKiB;

// The offset and value of the last byte that is not zero, if it is near the end, as in a tar.
std::pair<u64, u8> find_witness(int fd, u64 size) {
  u8 block[16 * kKiB];
  u64 end = size;
  while (end > 0 && size - end < kMaxTailBytes) {
    u64 count = std::min<u64>(end, sizeof block);
    end -= count;
    if (pread(fd, block, count, end) != ssize_t(count)) fail(EIO, "pread");
    while (count--) {
      if (block[count]) return {end + count, block[count]};
    }
  }
  return {end, 0};
}

}  // namespace

u64 Column::operator[](u64 i) const {
  return width == 1 ? *at(i) : width == 2 ? load<u16>(at(i)) : width == 4 ? load<u32>(at(i)) : load<u64>(at(i));
}

MappedShards::~MappedShards() {
  for (const Shard& shard : shards_) munmap(const_cast<u8*>(shard.data), shard.size);
}

void MappedShards::add(int fd, u64 size, u64 samples) {
  auto [offset, witness] = find_witness(fd, size);
  void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, fd, 0);
  if (data == MAP_FAILED) fail(errno, "mmap");
  shards_.push_back({static_cast<u8*>(data), size, offset, witness});
  ends_.push_back((ends_.empty() ? 0 : ends_.back()) + samples);
}

bool MappedShards::locate(std::span<const std::int64_t> samples, Plan& plan) const {
  plan.fields.reserve(4 * samples.size());
  std::vector<bool> is_used(shards_.size());
  // Each sample's rows are far from the last one's, and the loop below would wait for them one by one.
  for (u64 sample : samples) {
    if (ends_.empty() || sample >= std::min(ends_.back(), table_.base.count)) return false;
    u64 row = table_.first[sample];
    if (std::max(row, table_.first[sample + 1]) > table_.size.count) return false;
    for (auto address : {table_.base.at(sample), table_.distance.at(row), table_.size.at(row)})
      __builtin_prefetch(address);
  }
  for (u64 sample : samples) {
    u64 number = std::ranges::upper_bound(ends_, sample) - ends_.begin();
    if (!is_used[number]) plan.shards.push_back(number);
    is_used[number] = true;
    const Shard& shard = shards_[number];
    u64 base = table_.base[sample];
    for (u64 row = table_.first[sample], end = table_.first[sample + 1]; row < end; ++row) {
      u64 offset = base + table_.distance[row], size = table_.size[row];
      if (offset > shard.size || size > shard.size - offset) return false;
      plan.fields.push_back({shard.data + offset, nullptr, size});
      plan.total_bytes += size;
    }
  }
  return true;
}

bool MappedShards::read(const Plan& plan) const {
  std::vector<u8> found(plan.shards.size());
  std::vector<Range> witnesses;
  for (u32 number : plan.shards) {
    witnesses.push_back({shards_[number].data + shards_[number].witness_offset, &found[witnesses.size()], 1});
  }
  auto witness = [&](u32 number) { return shards_[number].witness; };
  return gather({plan.fields, witnesses}) && std::ranges::equal(found, plan.shards, {}, {}, witness);
}

}  // namespace tensorway
