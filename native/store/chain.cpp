#include "store/chain.h"

namespace tensorway {
namespace {

Extent with_link(std::span<const Extent> chain, u64 i) {
  return {chain[i].offset, chain[i].length + (i + 1 < chain.size() ? kLineBytes : 0)};
}

}  // namespace

bool read_chain(const MemoryFile& file, Extent first, u64 bytes, Chain& chain) {
  chain.clear();
  auto add = [&](u8* data, u64 size) { chain.push_back({u64(data - file.arena()), padded(size)}); };
  return bytes > 0 && bytes <= file.shape.arena_bytes && file.walk(first, bytes, add);
}

Chain take_linked(const MemoryFile& file, FreeSpace& free, u64 bytes) {
  Chain chain = free.take(bytes);
  for (u64 i = 0; i + 1 < chain.size(); ++i) {
    Link link{chain[i + 1]};
    link.check = link.computed_check(chain[i].end());
    std::memcpy(file.arena() + chain[i].end(), &link, sizeof link);
  }
  return chain;
}

bool claim_chain(FreeSpace& free, std::span<const Extent> chain) {
  for (u64 i = 0; i < chain.size(); ++i) {
    if (free.claim(with_link(chain, i))) continue;
    while (i--) free.give(with_link(chain, i));
    return false;
  }
  return true;
}

void give_chain(FreeSpace& free, std::span<const Extent> chain) {
  for (u64 i = 0; i < chain.size(); ++i) free.give(with_link(chain, i));
}

void add_claims(std::vector<FreeSpace::Claim>& claims, std::span<const Extent> chain, u32 owner) {
  for (u64 i = 0; i < chain.size(); ++i) claims.push_back({with_link(chain, i), owner});
}

bool adds_up(std::span<const Extent> chain, u64 bytes) {
  for (const Extent& extent : chain) {
    if (extent.length == 0 || extent.length > bytes || (extent.offset | extent.length) % kLineBytes) return false;
    bytes -= extent.length;
  }
  return bytes == 0;
}

void write_to_chain(const MemoryFile& file, std::span<const Extent> chain, std::string_view bytes) {
  for (const Extent* extent = chain.data(); !bytes.empty(); ++extent) {
    bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(file.arena() + extent->offset), extent->length));
  }
}

std::span<const Extent> ChainCutter::cut(u64 bytes) {
  piece_.clear();
  for (; bytes > 0; bytes -= piece_.back().length) {
    if (rest_[0].length == 0) {
      if (piece_.empty()) free_.give({rest_[0].offset, kLineBytes});  // a link between two pieces
      rest_ = rest_.subspan(1);
    }
    piece_.push_back({rest_[0].offset, std::min(bytes, rest_[0].length)});
    rest_[0] = {piece_.back().end(), rest_[0].length - piece_.back().length};
  }
  return piece_;
}

void Chains::set(u32 slot, std::span<const Extent> chain) {
  if (chain.empty()) return;
  if (slot >= first_.size()) first_.resize(slot + 1);
  first_[slot] = chain.size() == 1 ? chain.front() : Extent{0, kScattered};
  if (chain.size() > 1) scattered_[slot].assign(chain.begin(), chain.end());
}

std::span<const Extent> Chains::get(u32 slot) const {
  if (slot >= first_.size() || first_[slot].length == 0) return {};
  if (first_[slot].length == kScattered) return scattered_.at(slot);
  return {&first_[slot], 1};
}

u64 Chains::bytes(u32 slot) const {
  u64 bytes = 0;
  for (const Extent& extent : get(slot)) bytes += extent.length;
  return bytes;
}

void Chains::erase(u32 slot) {
  if (slot >= first_.size()) return;
  if (first_[slot].length == kScattered) scattered_.erase(slot);
  first_[slot] = {};
}

}  // namespace tensorway
