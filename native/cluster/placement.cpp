#include "cluster/placement.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "copy/crc32c.h"

namespace tensorway {
namespace {

// The finaliser of SplitMix64.
u64 mix(u64 x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

}  // namespace

Placement::Placement(const std::vector<Member>& members) {
  for (auto [id, weight] : members) {
    if (weight == 0) fail(EINVAL, "a member has no weight");
    ids_.push_back(mix(id));
    per_weight_.push_back(1.0 / weight);
    is_even_ &= weight == members.front().weight;
  }
  if (ids_.empty()) fail(EINVAL, "a cluster has no members");
}

// Each member draws a waiting time, exponential at the rate of its weight, and the shortest wins.
u32 Placement::owner(u32 hash) const {
  const u64 key = mix(hash + 0x9e3779b97f4a7c15);
  u32 owner = 0;
  if (is_even_) {
    // The lowest draw is then the shortest time.
    for (u64 number = 0, lowest = ~u64{0}; number < ids_.size(); ++number) {
      u64 draw = mix(key ^ ids_[number]);
      owner += (number - owner) * (draw < lowest), lowest = std::min(lowest, draw);
    }
    return owner;
  }
  double shortest = INFINITY;
  for (u32 number = 0; number < ids_.size(); ++number) {
    double draw = double(std::int64_t(mix(key ^ ids_[number]) >> 11)) * 0x1p-53;
    // The time is no less than this, which spares nearly all of them the logarithm.
    if (draw * per_weight_[number] > shortest) continue;
    double time = -std::log1p(-draw) * per_weight_[number];
    if (time < shortest || (time == shortest && ids_[number] < ids_[owner])) shortest = time, owner = number;
  }
  return owner;
}

void Placement::order(u32 hash, std::span<const u32> down, u32 count, std::vector<u32>& members) const {
  if (count == 1 && down.empty()) return members.assign(1, owner(hash));
  const u64 key = mix(hash + 0x9e3779b97f4a7c15);
  std::vector<std::tuple<double, u64, u32>> times;
  times.reserve(ids_.size());
  for (u32 number = 0; number < ids_.size(); ++number) {
    if (std::ranges::binary_search(down, number)) continue;
    double draw = double(std::int64_t(mix(key ^ ids_[number]) >> 11)) * 0x1p-53;
    times.emplace_back(is_even_ ? draw : -std::log1p(-draw) * per_weight_[number], ids_[number], number);
  }
  members.resize(std::min<u64>(count, times.size()));
  std::ranges::partial_sort(times, times.begin() + members.size());
  for (u64 i = 0; i < members.size(); ++i) members[i] = std::get<2>(times[i]);
}

u32 placement_hash(const Item& item) {
  u64 key_at = sizeof(NameHeader) + load<NameHeader>(item.name.data()).namespace_bytes;
  u64 open = item.name.find('{', key_at), close = item.name.find('}', open);
  if (close == item.name.npos || close == open + 1) return item.hash;
  return crc32c(&item.name[open + 1], close - open - 1);
}

}  // namespace tensorway
