#include "client/connection.h"

#include <utility>

namespace tensorway {
namespace {

constexpr u64 kMaxWindowBytes = 32 * kMiB;
// Beside a larger copy, the round trip that an advance reservation saves is not worth an idle client's
// holding it.
constexpr u64 kMaxIdleReservationBytes = 8 * kMiB;
// With one reply more, this fits the sockets' buffers, so the node never waits for a client that is still sending.
constexpr u64 kMaxUnreadReplyBytes = 32 * kKiB;

}  // namespace

Connection::Connection(Terms terms)
    : Reader(terms.fd, terms.timeout_ns),
      socket_(Socket::kClient, terms.fd, terms.timeout_ns, terms.interrupt),
      max_value_bytes_(terms.max_value_bytes) {}

bool Connection::send_ahead(Op op, Batch& batch, u64 duration_ns) {
  u32 begin = 0, end = batch.items.size();
  if (op == Op::kPut) {
    Put put = plan_put(batch, begin, end, duration_ns);
    send_windows(batch, put);
    return put_ahead_.emplace(std::move(put)).answered < put_ahead_->sent;
  }
  if (op == Op::kDelete) check_alive();
  auto round = next_round(batch, begin, end, Status::kUnavailable);
  if (round.empty()) return false;
  make_request({.op = op, .any_size = batch.allocates, .duration_ns = duration_ns}, round, batch).send(socket_);
  return request_is_ahead_ = true;
}

void Connection::put(Batch& batch, u32 begin, u32 end, u64 ttl_ns) {
  Put put = put_ahead_ ? *std::exchange(put_ahead_, {}) : plan_put(batch, begin, end, ttl_ns);
  for (bool moved = false;;) {
    if (!moved) send_windows(batch, put);
    if (put.answered == put.sent) {
      if (moved) throw Moved();
      break;
    }
    try {
      window_answered(receive_reply(Op::kPut, put.windows[put.answered], batch));
      record_window(batch, put);
    } catch (const Moved&) {
      moved = true, ++put.answered;  // The replies that are still due must be taken off the stream.
    }
  }
  for (u32 i = begin; i < end && !batch.winners.empty(); ++i) {
    batch.items[i].status = batch.items[batch.winners[i]].status;
  }
}

// Windows go last to first, so that in a batch too large for the cache the earlier keys push out the later.
Connection::Put Connection::plan_put(Batch& batch, u32 begin, u32 end, u64 ttl_ns) const {
  check_alive();
  auto windows = plan_windows(batch, begin, end);
  if (batch.winners.empty() && (windows.size() > 1 || end - begin < batch.items.size())) {
    batch.find_winners(max_value_bytes_);
    windows = plan_windows(batch, begin, end);
  }
  u64 total = 0;
  for (const Item& item : batch.items) total += item.size > max_value_bytes_ ? 0 : item.size;
  std::ranges::reverse(windows);
  return {std::move(windows), ttl_ns, total <= max_value_bytes_};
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

// As many as may go before the next reply.
void Connection::send_windows(Batch& batch, Put& put) {
  while (put.sent < put.windows.size()) {
    u64 unanswered = put.sent - put.answered;
    u64 reply_bytes = unanswered * sizeof(FrameHeader) + put.unanswered_keys * sizeof(WireItem);
    if (unanswered && (!is_pipelined() || reply_bytes >= kMaxUnreadReplyBytes)) return;
    FrameHeader header{.op = Op::kPut,
                       .pin = batch.pin,
                       .follows = unanswered > 0,
                       .own_keys = put.can_all_stay ? batch.stored + put.unanswered_keys : 0,
                       .duration_ns = put.ttl_ns,
                       .max_wait_ns = batch.waited_in_vain ? 0 : timeout_ns_ / 2};
    auto& window = put.windows[put.sent++];
    // After the last window, room for a next call like this one.
    u64 next_bytes = records_bytes(put.windows[put.sent % put.windows.size()]);
    if (put.sent == put.windows.size() && next_bytes > kMaxIdleReservationBytes) next_bytes = 0;
    put.unanswered_keys += window.size();
    if (!send_window(batch, window, header, next_bytes)) record_window(batch, put);
  }
}

void Connection::record_window(Batch& batch, Put& put) {
  const auto& window = put.windows[put.answered++];
  put.unanswered_keys -= window.size();
  batch.stored += std::ranges::count(window, Status::kOk, &Item::status);
  batch.waited_in_vain |= window[0].status == Status::kNoSpace;
  record(batch, window);
}

void Connection::remove(Batch& batch) {
  if (!request_is_ahead_) check_alive();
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

Frame Connection::make_request(FrameHeader header, std::span<const Item> items, const Batch& batch) {
  header.stamps = batch.stamps, header.membership_revision = batch.revision, header.counting = batch.counting;
  Frame request{header};
  request.set_questions(items);
  return request;
}

FrameHeader Connection::exchange(FrameHeader header, std::span<Item> items, Batch& batch) {
  if (!std::exchange(request_is_ahead_, false)) make_request(header, items, batch).send(socket_);
  return receive_reply(header.op, items, batch);
}

FrameHeader Connection::receive_reply(Op op, std::span<Item> items, Batch& batch) {
  Frame reply;
  reply.receive(socket_);
  if (reply.header.op == Op::kMoved) throw Moved();
  // Over shared memory a put ends with a commit.
  if ((reply.header.op == Op::kCommit ? Op::kPut : reply.header.op) != op) {
    fail(EPROTO, "the node answered another request");
  }
  reply.read_answers(items);
  batch.stamps.top = reply.header.stamps.top;
  return reply.header;
}

}  // namespace tensorway
