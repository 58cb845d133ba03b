// A chain is the extents that hold one record or reservation. Each but the last is followed by a line for its link.
#pragma once

#include <string>
#include <unordered_map>

#include "store/free_space.h"
#include "store/huge_vector.h"
#include "store/memory_file.h"

namespace tensorway {

using Chain = std::vector<Extent>;

// The extents of `bytes` that start at `first`, by the file's links. False if one is bad, or there is none.
bool read_chain(const MemoryFile& file, Extent first, u64 bytes, Chain& chain);
// Takes `bytes` of the arena, which must have room, and writes the links.
Chain take_linked(const MemoryFile& file, FreeSpace& free, u64 bytes);
// These take and give a chain's extents together with the lines of their links.
bool claim_chain(FreeSpace& free, std::span<const Extent> chain);
void give_chain(FreeSpace& free, std::span<const Extent> chain);
void add_claims(std::vector<FreeSpace::Claim>& claims, std::span<const Extent> chain, u32 owner);
// Whether these are whole lines that add up to `bytes`.
bool adds_up(std::span<const Extent> chain, u64 bytes);
void write_to_chain(const MemoryFile& file, std::span<const Extent> chain, std::string_view bytes);

// Cuts a chain into shorter ones, and frees what is left at the end.
class ChainCutter {
 public:
  ChainCutter(FreeSpace& free, Chain whole) : free_(free), whole_(std::move(whole)), rest_(whole_) {}
  ~ChainCutter() { give_chain(free_, rest_); }

  // Good until the next cut.
  std::span<const Extent> cut(u64 bytes);
  u64 next_offset() const { return rest_.front().offset; }

 private:
  FreeSpace& free_;
  Chain whole_, piece_;
  std::span<Extent> rest_;
};

// The node's own record of a chain for each slot. Most are one extent, and cost no allocation.
class Chains {
 public:
  void reserve(u64 slots) { reserve_huge(first_, slots); }
  void set(u32 slot, std::span<const Extent> chain);
  std::span<const Extent> get(u32 slot) const;
  u64 bytes(u32 slot) const;
  void erase(u32 slot);
  void prefetch(u32 slot) const {
    if (slot < first_.size()) __builtin_prefetch(&first_[slot]);
  }

 private:
  static constexpr u64 kScattered = ~u64{0};
  std::vector<Extent> first_;
  std::unordered_map<u32, Chain> scattered_;
};

}  // namespace tensorway
