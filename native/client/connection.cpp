#include "client/connection.h"

#include <utility>

#include "copy/copy.h"

namespace tensorway {
namespace {

constexpr u64 kMaxWindowBytes = 32 * kMiB;
// Beside a larger copy, the round trip that an advance reservation saves is not worth an idle client's
// holding it.
constexpr u64 kMaxIdleReservationBytes = 8 * kMiB;
// With one reply more, this fits the sockets' buffers, so the node never waits for a client that is still sending.
constexpr u64 kMaxUnreadReplyBytes = 32 * kKiB;

Frame make_request(FrameHeader header, std::span<const Item> items, const Batch& batch) {
  header.stamps = batch.stamps, header.membership_revision = batch.revision;
  Frame request{header};
  request.set_questions(items);
  return request;
}

}  // namespace

Connection::Connection(int fd, std::shared_ptr<const MemoryFile> file, u64 max_value_bytes, u64 timeout_ns,
                       void (*interrupt)())
    : Reader(fd, timeout_ns),
      socket_(Socket::kClient, fd, timeout_ns, interrupt),
      file_(std::move(file)),
      max_value_bytes_(max_value_bytes),
      interrupt_(interrupt) {}

void Connection::use_ucx(std::shared_ptr<RemoteMemory> node) {
  staging_.emplace(std::move(node), timeout_ns_, interrupt_).probe();
}

// Windows go last to first, so that in a batch too large for the cache the earlier keys push out the later.
void Connection::put(Batch& batch, u32 begin, u32 end, u64 ttl_ns) {
  check_alive();
  auto windows = plan_windows(batch, begin, end);
  if (batch.winners.empty() && (windows.size() > 1 || end - begin < batch.items.size())) {
    batch.find_winners(max_value_bytes_);
    windows = plan_windows(batch, begin, end);
  }
  u64 total = 0;
  for (const Item& item : batch.items) total += item.size > max_value_bytes_ ? 0 : item.size;

  std::ranges::reverse(windows);
  PutPlan plan{ttl_ns, total <= max_value_bytes_};
  if (file_ || staging_) {
    for (u64 i = 0; i < windows.size(); ++i) {
      // After the last window, room for a next call like this one.
      u64 next_bytes = records_bytes(windows[(i + 1) % windows.size()]);
      if (i + 1 == windows.size() && next_bytes > kMaxIdleReservationBytes) next_bytes = 0;
      FrameHeader header = put_header(batch, plan, 0);
      file_ ? put_shared(batch, windows[i], header, next_bytes) : put_staged(batch, windows[i], header);
      record_put(batch, windows[i]);
    }
  } else {
    put_streamed(batch, windows, plan);
  }
  for (u32 i = begin; i < end && !batch.winners.empty(); ++i) {
    batch.items[i].status = batch.items[batch.winners[i]].status;
  }
}

FrameHeader Connection::put_header(const Batch& batch, PutPlan plan, u64 unanswered_keys) const {
  return {.own_keys = plan.can_all_stay ? batch.stored + unanswered_keys : 0,
          .duration_ns = plan.ttl_ns,
          .patience_ns = batch.waited_in_vain ? 0 : timeout_ns_ / 2};
}

void Connection::record_put(Batch& batch, std::span<const Item> window) {
  batch.stored += std::ranges::count(window, Status::kOk, &Item::status);
  batch.waited_in_vain |= window[0].status == Status::kNoSpace;
  record(batch, window);
}

std::vector<std::vector<Item>> Connection::plan_windows(Batch& batch, u32 begin, u32 end) const {
  const u64 limit = std::min(max_value_bytes_ / 32, kMaxWindowBytes + kMiB);
  std::vector<std::vector<Item>> windows;
  for (u64 i = begin, bytes = 0, body = 0; i < end; ++i) {
    Item& item = batch.items[i];
    if (item.size > max_value_bytes_) item.status = Status::kNoSpace;
    if (item.status != Status::kUnavailable || (!batch.winners.empty() && batch.winners[i] != i)) continue;
    u64 item_bytes = record_bytes(item.name.size(), item.size), item_body = sizeof(WireItem) + item.name.size();
    bytes += item_bytes, body += item_body;
    if (windows.empty() || windows.back().size() == kMaxFrameKeys || bytes > limit || body > kMaxBodyBytes) {
      windows.emplace_back().reserve(std::min({u64(end - i), kMaxFrameKeys, limit / item_bytes + 1}));
      bytes = item_bytes, body = item_body;
    }
    windows.back().emplace_back(item).status = Status::kOk;
  }
  return windows;
}

void Connection::put_shared(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) {
  u64 started = steady_ns();
  if (u64 bytes = records_bytes(window); grant_.bytes < bytes) {
    header.op = Op::kReserve, header.grant.bytes = bytes;
    grant_ = exchange(header, {}, batch).grant;
    if (grant_.bytes < bytes) {
      for (Item& item : window) item.status = Status::kNoSpace;
      return;
    }
  }
  auto sums = name_sums(window);
  copy_spans(file_->lay_out(grant_.first, window), batch.spans_of(window), sums);
  for (u64 i = 0; i < window.size(); ++i) window[i].checksum = sums[i];
  header.op = Op::kCommit, header.grant.bytes = next_bytes;
  grant_ = exchange(header, window, batch).grant;
  file_->shared().counters[kShm].puts_took.add_since(started);
}

// Windows follow one another without waiting for their replies, or each would cost a round trip.
void Connection::put_streamed(Batch& batch, std::span<std::vector<Item>> windows, PutPlan plan) {
  u64 sent = 0, answered = 0, unanswered_keys = 0;
  bool moved = false;
  auto reply_bytes = [&] { return (sent - answered) * sizeof(FrameHeader) + unanswered_keys * sizeof(WireItem); };
  while (answered < (moved ? sent : windows.size())) {
    if (!moved && sent < windows.size() && reply_bytes() < kMaxUnreadReplyBytes) {
      auto& window = windows[sent];
      FrameHeader header = put_header(batch, plan, unanswered_keys);
      header.op = Op::kPut, header.follows = sent++ > answered;
      auto sums = name_sums(window);
      make_request(header, window, batch).send(socket_, batch.spans_of(window), sums);
      socket_.send({{bytes_of(sums)}});
      unanswered_keys += window.size();
      continue;
    }
    auto& window = windows[answered++];
    unanswered_keys -= window.size();
    try {
      receive_reply(Op::kPut, window, batch);
      record_put(batch, window);
    } catch (const Moved&) {
      moved = true;
    }
  }
  if (moved) throw Moved();
}

void Connection::put_staged(Batch& batch, std::span<Item> window, FrameHeader header) {
  header.op = Op::kPut;
  auto sums = name_sums(window);
  // First, so that the node makes room during the first copy.
  make_request(header, window, batch).send(socket_);
  SpanCursor source(batch.spans_of(window));
  for (u64 slot = 0; !source.done(); ++slot) {
    if (slot >= 2) await_signal(socket_);
    staging_->fill_slot(slot, source, sums);
    send_signal(socket_);
  }
  socket_.send({{bytes_of(sums)}});
  receive_reply(Op::kPut, window, batch);
}

void Connection::remove(Batch& batch) {
  check_alive();
  for (u32 next = 0, end = batch.items.size(); next < end;) {
    auto round = next_round(batch, next, end, Status::kUnavailable);
    exchange({.op = Op::kDelete}, round, batch);
    record(batch, round);
  }
}

void Connection::report_damage(Batch& batch) {
  for (u32 next = 0, end = batch.items.size(); next < end;) {
    auto round = next_round(batch, next, end, Status::kDamaged);
    exchange({.op = Op::kVerify}, round, batch);
    for (Item& item : round) item.status = item.status == Status::kMiss ? Status::kMiss : Status::kUnavailable;
    record(batch, round);
  }
}

std::string Connection::control(std::string message) {
  check_alive();
  Frame frame{{.op = Op::kControl}, std::move(message)};
  frame.send(socket_);
  frame.receive(socket_);
  return std::move(frame.body);
}

void Connection::look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) {
  exchange({.op = op, .duration_ns = lease_ns}, round, batch);
}

void Connection::read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) {
  if (file_) {
    u64 started = steady_ns();
    std::vector<Item> fetched(round.begin(), round.end());
    exchange({.op = Op::kFetch, .any_size = batch.allocates}, fetched, batch);
    for (u64 i = 0; i < round.size(); ++i) round[i].from_disk = fetched[i].status == Status::kOk;
    return read_mapped(*file_, batch, round, sums, hold, started);
  }
  FrameHeader reply = exchange({.op = Op::kGet, .any_size = batch.allocates, .hold = hold}, round, batch);
  for (const Item& item : round) {
    bool fits = batch.allocates ? item.size <= max_value_bytes_ : item.size == batch.items[item.position].size;
    if (item.status == Status::kOk && !fits) fail(EPROTO, "the node sent a value of the wrong size");
  }
  if (batch.allocates) batch.allocate(round);
  std::vector<Status> confirmed(round.size());
  auto spans = batch.spans_of(round);
  if (staging_ && reply.extents) {
    if (reply.extents > max_value_bytes_ / kLineBytes + kMaxFrameKeys) fail(EPROTO, "the node named too many extents");
    std::vector<WireExtent> extents(reply.extents);
    socket_.receive({{bytes_of(extents)}});
    staging_->fetch(extents, std::exchange(spans, {}), sums);
    send_signal(socket_);
  }
  spans.push_back(bytes_of(confirmed));
  socket_.receive(spans, sums);
  for (u64 i = 0; i < round.size(); ++i) {
    if (round[i].status == Status::kOk && confirmed[i] != Status::kOk) round[i].status = Status::kDisturbed;
  }
}

FrameHeader Connection::exchange(FrameHeader header, std::span<Item> items, Batch& batch) {
  make_request(header, items, batch).send(socket_);
  return receive_reply(header.op, items, batch);
}

FrameHeader Connection::receive_reply(Op op, std::span<Item> items, Batch& batch) {
  Frame reply;
  reply.receive(socket_);
  if (reply.header.op == Op::kMoved) throw Moved();
  if (reply.header.op != op) fail(EPROTO, "the node answered another request");
  reply.read_answers(items);
  batch.stamps.top = reply.header.stamps.top;
  return reply.header;
}

}  // namespace tensorway
