#include "store/pools.h"

namespace tensorway {
namespace {

// An emptied namespace keeps its figures until this many others have come.
constexpr u64 kEmptyNamespacesKept = 4096;
// What a node has beyond a ninth of its arena, for names and reservations. A pool has the same.
constexpr u64 kHeadroom = 256 * kKiB;

u64 part_of(u64 whole, u64 part, u64 of) { return of ? u64(static_cast<unsigned __int128>(whole) * part / of) : 0; }
u64 less(u64 from, u64 amount) { return from - std::min(from, amount); }

Amount pin_limits(u64 bytes, u64 keys) { return {keys, bytes, bytes + bytes / 8 + kHeadroom / 4}; }

}  // namespace

Pools::Pools(const MemoryFile& file, const Quotas& quotas, u64 spill_room, u64 disk_bytes)
    : file_(file), pools_(1 + quotas.size()), forget_at_(quotas.size() + kEmptyNamespacesKept) {
  const auto [memory, arena, max_keys] = file.shape;
  u64 usable = std::min(less(arena, arena / 64 + spill_room), memory + memory / 8 + kHeadroom);
  u64 all_quotas = 0, all_arenas = 0;
  for (u32 number = 1; const auto& [space, quota] : quotas) {
    spaces_[intern(space)].pool = number;
    Pool& pool = pools_[number++];
    pool.hash = namespace_hash(space), pool.quota = quota;
    pool.max_arena_bytes =
        std::clamp(part_of(quota, usable, memory), quota + quota / 16, quota + quota / 8) + kHeadroom;
    pool.max_advance_bytes = quota / 32 + kHeadroom / 2;
    all_quotas += quota, all_arenas += pool.max_arena_bytes;
  }
  u64 rest = less(memory, all_quotas), left[kResources] = {usable, max_keys, disk_bytes - disk_bytes / 32};
  const u64 arenas = std::min(all_arenas, less(usable, rest / 2)), disk = left[kDisk];
  for (Pool& pool : std::span(pools_).subspan(1)) {
    pool.share[kArena] = part_of(arenas, pool.max_arena_bytes, all_arenas);
    pool.share[kKeys] = part_of(max_keys, pool.quota, memory);
    // A clean stop moves the memory to the disk, so on a small disk the quotas come first.
    pool.share[kDisk] = part_of(disk, pool.quota, std::max(all_quotas, std::min(memory, disk)));
    pool.max_pinned = pin_limits(pool.quota, pool.share[kKeys]);
    for (Resource resource : {kArena, kKeys, kDisk}) left[resource] = less(left[resource], pool.share[resource]);
  }
  if (!quotas.empty()) std::ranges::copy(left, pools_[kCommon].share);
  pools_[kCommon].max_pinned = pin_limits(rest / 2, left[kKeys] / 2);
}

u32 Pools::pool_of(std::string_view space) const {
  auto number = size() > 1 ? find(space) : std::nullopt;
  return number ? spaces_[*number].pool : kCommon;
}

u32 Pools::pool_of_hash(u64 hash) const {
  auto found = std::ranges::find(pools_, hash, &Pool::hash);
  return found == pools_.end() ? kCommon : found - pools_.begin();
}

std::optional<u32> Pools::find(std::string_view space) const {
  if (is_last(space)) return last_interned_;
  auto found = numbers_.find(space);
  return found == numbers_.end() ? std::nullopt : std::optional(found->second);
}

u32 Pools::find_or_add(std::string_view space) {
  if (auto number = find(space)) return *number;
  if (numbers_.size() >= forget_at_) forget_empty();
  if (free_numbers_.empty()) free_numbers_.push_back(spaces_.size()), spaces_.emplace_back();
  u32 number = free_numbers_.back();
  free_numbers_.pop_back();
  spaces_[number] = {std::string(space), kCommon};
  numbers_.emplace(space, number);
  return number;
}

void Pools::forget_empty() {
  std::erase_if(numbers_, [&](const auto& pair) {
    if (spaces_[pair.second].keys || spaces_[pair.second].pool != kCommon) return false;
    file_.read_counts.forget(pair.first);
    free_numbers_.push_back(pair.second);
    return true;
  });
  forget_at_ = numbers_.size() + std::max<u64>(numbers_.size(), kEmptyNamespacesKept);
}

std::vector<Namespace> Pools::spaces() const {
  std::vector<Namespace> all;
  all.reserve(numbers_.size());
  for (const auto& [name, number] : numbers_) all.push_back(spaces_[number]);
  return all;
}

bool Pools::admits(u32 number, const Amount& value, bool pin, const Amount& replaced) const {
  const Pool& pool = pools_[number];
  Amount pinned = pool.pinned;
  pinned.add(value, 1), pinned.add(replaced, -1);
  const Amount& limit = pool.max_pinned;
  if (pin && (pinned.keys > limit.keys || pinned.value_bytes > limit.value_bytes ||
              pinned.record_bytes > limit.record_bytes)) {
    return false;
  }
  return pinned.value_bytes <= pool.quota && pinned_.keys - replaced.keys < file_.shape.max_keys &&
         protected_from(number).value_bytes + value.value_bytes <= file_.shape.memory_bytes + replaced.value_bytes;
}

Amount Pools::protected_from(u32 pool) const {
  Amount held = in_memory_;
  held.add(pools_[kCommon].evictable, -1);
  if (pool != kCommon) held.add(pools_[pool].evictable, -1);
  return held;
}

u64 Pools::protected_bytes(u32 pool) const { return protected_from(pool).record_bytes; }

u64 Pools::borrowed_bytes(u32 wanting) const {
  u64 bytes = 0;
  for (u32 number = 1; number < size(); ++number) {
    const Pool& pool = pools_[number];
    if (number != wanting) bytes += std::min(pool.evictable.record_bytes, less(pool.used(kArena), pool.share[kArena]));
  }
  return bytes;
}

}  // namespace tensorway
