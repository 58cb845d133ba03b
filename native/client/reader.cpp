#include "client/reader.h"

#include "copy/copy.h"

namespace tensorway {

std::vector<Item> Reader::next_round(const Batch& batch, u32& begin, u32 end, Status status) {
  std::vector<Item> round;
  round.reserve(std::min<u64>(end - begin, kMaxFrameKeys));
  for (u64 body = 0; begin < end && round.size() < kMaxFrameKeys; ++begin) {
    const Item& item = batch.items[begin];
    if (item.status != status) continue;
    if ((body += sizeof(WireItem) + item.name.size()) > kMaxBodyBytes) break;
    round.push_back(item);
  }
  return round;
}

void Reader::record(Batch& batch, std::span<const Item> round) {
  for (const Item& item : round) batch.items[item.position] = item;
}

bool Reader::get(Batch& batch, u32 begin, u32 end) {
  // When no round settles any key for the whole timeout, they stay kUnavailable: they are rewritten too fast, or
  // writers hold the memory that a value on disk needs.
  u64 progress_at = 0;
  for (bool hold = false, left_on_disk = false, stuck = false;;) {
    u32 next = begin, first_left = end;
    auto round = next_round(batch, next, end, Status::kUnavailable);
    if (round.empty()) return left_on_disk;
    auto sums = name_sums(round);
    read(batch, round, sums, hold);

    bool progress = hold = false;
    for (u64 i = 0; i < round.size(); ++i) {
      Item& item = round[i];
      if (item.status == Status::kOk && sums[i] != item.checksum) item.status = Status::kDamaged;
      if (item.status == Status::kOnDisk && !reaches_disk()) {
        left_on_disk = progress = true;
      } else if (item.status == Status::kDeferred || item.status == Status::kDisturbed ||
                 item.status == Status::kOnDisk) {
        hold |= item.status == Status::kDisturbed;
        first_left = std::min(first_left, item.position);
      } else {
        batch.items[item.position] = item;
        progress = true;
      }
    }
    begin = std::min(first_left, next);
    if (!progress && !stuck) progress_at = steady_ns();
    if ((stuck = !progress) && steady_ns() - progress_at > timeout_ns_) return left_on_disk;
  }
}

void Reader::exists(Batch& batch) {
  for (u32 next = 0, end = batch.items.size(); next < end;) {
    auto round = next_round(batch, next, end, Status::kUnavailable);
    look_up(Op::kExists, round, batch, 0);
    record(batch, round);
  }
}

void Reader::match_prefix(Batch& batch, u64 lease_ns) {
  for (u32 next = 0, end = batch.items.size(); next < end;) {
    auto round = next_round(batch, next, end, Status::kUnavailable);
    look_up(Op::kMatch, round, batch, lease_ns);
    record(batch, round);
    if (round.empty() || round.back().status != Status::kOk) return;
  }
}

bool LocalReader::try_get(Batch& batch) try {
  get(batch, 0, batch.items.size());
  return std::ranges::all_of(batch.items, [](const Item& item) { return item.status < Status::kUnavailable; });
} catch (const std::runtime_error&) {  // a failed system call, or Moved
  return false;
}

void LocalReader::look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) {
  check_mapping(*file, batch);
  if (op == Op::kMatch) find_prefix(*file, round, batch.stamps, lease_ns, kShm, batch.counting);
  if (op == Op::kExists) find_existing(*file, round);
  check_alive();
}

void LocalReader::read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) {
  read_mapped(*file, batch, round, sums, hold, steady_ns());
}

void Reader::read_mapped(const MemoryFile& file, Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold,
                         u64 started_ns) {
  check_mapping(file, batch);
  Reading reading(file, round, batch.stamps, {batch.allocates, hold, batch.counting});
  if (batch.allocates) batch.allocate(round);
  copy_spans(batch.spans_of(round), reading.spans, sums);
  reading.confirm(kShm);
  file.shared().counters[kShm].gets_took.add_since(started_ns);
  check_alive();
}

// A dead node's revision says nothing about the one that follows it.
void Reader::check_mapping(const MemoryFile& file, const Batch& batch) const try {
  check_revision(file, batch.revision);
} catch (const Moved&) {
  check_alive();
  throw;
}

void LocalReader::check_alive() const {
  if (life_ == 0 || life_ != file->control().liveness.generation()) Reader::check_alive();
}

void Reader::check_alive() const {
  if (has_hung_up(socket_fd_)) fail(ESTALE, "the node has gone");
}

}  // namespace tensorway
