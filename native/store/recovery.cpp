// Rebuilds the index writer's records from a file that an earlier node left, or from its manifest.
//
// There may be tens of millions of keys, so each pass goes through memory in order, and space is claimed all at once.
#include "store/index_writer.h"

namespace tensorway {

void IndexWriter::recover(bool trusts_stubs) {
  find_published();
  std::vector<bool> refused(records_.size());
  {
    std::vector<FreeSpace::Claim> claims;
    reserve_huge(claims, records_.size());
    Chain scratch;
    std::string bytes;
    for (u32 slot = 0; slot < records_.size(); ++slot) {
      if (u32 ahead = slot + 16; ahead < records_.size()) {
        prefetch(file_.arena() + std::min(file_.entry(ahead).fields.first.offset, file_.shape.arena_bytes), 128);
      }
      if (!records_[slot].place) continue;
      refused[slot] = !read_entry(slot, trusts_stubs, scratch, bytes);
      if (!refused[slot]) add_claims(claims, in_arena_.get(slot), slot);
    }
    free_.check_claims(claims, refused);
    claim_disk_room(refused);
    free_.take_claims(claims, refused);
  }

  u64 last_version = file_.control().last_version;
  for (u32 slot = 0; slot < records_.size(); ++slot) {
    Record& record = records_[slot];
    if (!record.place) continue;
    if (!in_arena_.get(slot).empty()) --pools_.space(record.space).keys;
    if (refused[slot]) {
      file_.bucket(record.bucket).words[record.word] = 0;
      in_arena_.erase(slot), on_disk_.erase(slot), record.place = kNowhere;
      continue;
    }
    track(slot, file_.entry(slot).fields, stamp_of(slot));
    count_passed(record, +1);
    last_version = std::max<u64>(last_version, file_.entry(slot).version);
    fault_point("recover.entry_adopted");
  }
  file_.control().last_version = last_version;
  for (u32 slot = file_.shape.slots(); slot--;) {
    if (slot < records_.size() && records_[slot].place) continue;
    file_.entry(slot).version.store(0, std::memory_order_relaxed);
    if (slot < records_.size()) free_slots_.push_back(slot);
  }
  fault_point("recover.slots_cleared");
  // A put may have been killed between its publish and its eviction, values may have been waiting for the disk, and
  // the quotas may have changed. The common pool comes last, since it takes what the others leave.
  u64 now = wall_ns();
  for (u32 pool = 1; pool < pools_.size(); ++pool) {
    while (totals_.keys > file_.shape.max_keys && evict_key(now, {})) {
    }
    while (pools_[pool].in_memory.value_bytes > pools_[pool].quota && evict_from(pool, now, {})) {
    }
  }
  evict_to_limits(now, {});
}

// Gives each slot that the buckets name a record with its place in them.
void IndexWriter::find_published() {
  u64 end = 0;
  for (u32 number = 0; number < file_.shape.buckets(); ++number) {
    file_.bucket(number).passed.store(0, std::memory_order_relaxed);
    for (auto& word : file_.bucket(number).words) {
      if (slot_of(word) < file_.shape.slots()) {
        end = std::max<u64>(end, slot_of(word) + 1);
      } else if (word) {
        word = 0;
      }
    }
  }
  fault_point("recover.counts_cleared");
  records_.resize(end);
  for (u32 number = 0; number < file_.shape.buckets(); ++number) {
    if (number + 4 < file_.shape.buckets()) {
      for (u64 word : file_.bucket(number + 4).words) {
        if (word) __builtin_prefetch(&records_[slot_of(word)], 1);
      }
    }
    for (u8 place = 0; place < Bucket::kWidth; ++place) {
      auto& word = file_.bucket(number).words[place];
      if (!word) continue;
      Record& record = records_[slot_of(word)];
      // Of two words that name one slot, one is damaged.
      if (record.place && record.hash == file_.entry(slot_of(word)).fields.hash) {
        word = 0;
        continue;
      }
      if (record.place) file_.bucket(record.bucket).words[record.word] = 0;
      record = {.hash = u32(word >> 32), .bucket = number, .word = place, .place = kInMemory};
    }
  }
}

// Notes the entry's extents and namespace, if it is whole.
bool IndexWriter::read_entry(u32 slot, bool trusts_stubs, Chain& chain, std::string& bytes) {
  const EntryFields fields = file_.entry(slot).fields;
  if (!file_.entry(slot).version || fields.check != fields.computed_check() || fields.hash != records_[slot].hash) {
    return false;
  }
  bool is_stub = fields.tier == kDiskTier;
  if (is_stub ? !trusts_stubs || fields.size > disk_.bytes : fields.tier != kMemoryTier) return false;
  u64 listed = is_stub ? std::min(fields.disk_extents, file_.shape.arena_bytes) * sizeof(Extent) : 0;
  u64 held = is_stub ? listed : fields.size;
  if (held > file_.shape.arena_bytes || fields.name_bytes < sizeof(NameHeader) ||
      !read_chain(file_, fields.first, record_bytes(fields.name_bytes, held), chain)) {
    return false;
  }
  bytes.clear();
  Extent cursor = fields.first;
  auto append = [&](u8* data, u64 size) { bytes.append(reinterpret_cast<char*>(data), size); };
  if (!file_.walk(cursor, fields.name_bytes, append) || !file_.walk(cursor, listed, append) ||
      crc32c(bytes.data(), fields.name_bytes) != fields.hash) {
    return false;
  }
  in_arena_.set(slot, chain);
  records_[slot].is_write_once = load<NameHeader>(bytes.data()).is_write_once;
  // Counted for now, so that the namespace is not forgotten as empty.
  records_[slot].space = pools_.intern(namespace_of(std::string_view(bytes).substr(0, fields.name_bytes)));
  ++pools_.space(records_[slot].space).keys;
  chain.resize(listed / sizeof(Extent));
  bytes.copy(reinterpret_cast<char*>(chain.data()), listed, fields.name_bytes);
  if (is_stub && !adds_up(chain, padded(fields.size))) return false;
  on_disk_.set(slot, chain);
  return true;
}

// Takes the disk's room for each slot that is not refused, and refuses those whose room is not theirs alone.
void IndexWriter::claim_disk_room(std::vector<bool>& refused) {
  if (!disk_.bytes) return;
  std::vector<FreeSpace::Claim> claims;
  reserve_huge(claims, records_.size());
  for (u32 slot = 0; slot < records_.size(); ++slot) {
    if (!refused[slot]) add_claims(claims, on_disk_.get(slot), slot);
  }
  disk_.free.check_claims(claims, refused);
  disk_.free.take_claims(claims, refused);
}

void IndexWriter::adopt_stub(Listed& value, std::span<const Extent> on_disk, u64 stamp) {
  if (value.fields.size <= std::min(disk_.bytes, file_.shape.memory_bytes) &&
      adds_up(on_disk, padded(value.fields.size)) && !find(file_, {value.name, value.fields.hash})) {
    publish_stub(value, on_disk, stamp, {}, 0);
  }
}

void IndexWriter::claim_stubs() {
  std::vector<bool> refused(records_.size());
  claim_disk_room(refused);
  for (u32 slot = 0; slot < records_.size(); ++slot) {
    if (refused[slot]) on_disk_.erase(slot), discard(slot);
  }
}

}  // namespace tensorway
