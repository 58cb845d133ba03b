#include "client/transports.h"

#include <utility>

#include "copy/copy.h"

namespace tensorway {

bool ShmConnection::send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) {
  window_started_ns_ = steady_ns();
  if (u64 bytes = records_bytes(window); grant_.bytes < bytes) {
    header.op = Op::kReserve, header.grant.bytes = bytes;
    // With the window's keys, so that the node knows whose reservation it is. No reply may change what is copied.
    std::vector<Item> answers(window.begin(), window.end());
    grant_ = exchange(header, answers, batch).grant;
    if (grant_.bytes < bytes) {
      // The node says which write-once keys it has. One of the first release leaves every status at kOk.
      for (u64 i = 0; i < window.size(); ++i) {
        window[i].status = is_write_once_name(window[i].name) ? answers[i].status : Status::kNoSpace;
      }
      return false;
    }
  }
  auto sums = name_sums(window);
  copy_spans(file_->lay_out(grant_.first, window), batch.spans_of(window), sums);
  for (u64 i = 0; i < window.size(); ++i) window[i].checksum = sums[i];
  header.op = Op::kCommit, header.grant.bytes = next_bytes;
  make_request(header, window, batch).send(socket_);
  return true;
}

void ShmConnection::window_answered(const FrameHeader& reply) {
  grant_ = reply.grant;
  file_->shared().counters[kShm].puts_took.add_since(window_started_ns_);
}

// Only values on disk come this way: a LocalReader gets the others.
void ShmConnection::read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) {
  u64 started = steady_ns();
  std::vector<Item> fetched(round.begin(), round.end());
  exchange({.op = Op::kFetch, .any_size = batch.allocates}, fetched, batch);
  for (u64 i = 0; i < round.size(); ++i) round[i].from_disk = fetched[i].status == Status::kOk;
  read_mapped(*file_, batch, round, sums, hold, started);
}

// A proxy may close a further stream for being idle while small calls keep the first one busy.
void TcpConnection::check_alive() const {
  Connection::check_alive();
  if (streams_.has_lost_one()) fail(ESTALE, "a stream was closed");
}

bool TcpConnection::send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64) {
  auto sums = name_sums(window);
  // A small node takes a large batch in small windows, which follow one another.
  bool is_large = window.size() < batch.items.size() || records_bytes(window) >= kStripeFromBytes;
  header.striped = is_large && streams_.are_several();
  if (header.striped) {
    make_request(header, window, batch).send(socket_);
    streams_.send(batch.spans_of(window), sums);
  } else {
    make_request(header, window, batch).send(socket_, batch.spans_of(window), sums);
  }
  socket_.send({{bytes_of(sums)}});
  return true;
}

void TcpConnection::read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) {
  FrameHeader reply = exchange({.op = Op::kGet, .any_size = batch.allocates, .hold = hold}, round, batch);
  for (const Item& item : round) {
    bool fits = batch.allocates ? item.size <= max_value_bytes_ : item.size == batch.items[item.position].size;
    if (item.status == Status::kOk && !fits) fail(EPROTO, "the node sent a value of the wrong size");
  }
  if (batch.allocates) batch.allocate(round);
  std::vector<Status> confirmed(round.size());
  auto spans = fetch(reply, batch.spans_of(round), sums);
  has_read_much_ = has_read_much_ || total_bytes(spans) >= kStripeFromBytes;
  if (reply.striped) streams_.receive(std::exchange(spans, {}), sums);
  spans.push_back(bytes_of(confirmed));
  socket_.receive(spans, sums);
  for (u64 i = 0; i < round.size(); ++i) {
    if (round[i].status == Status::kOk && confirmed[i] != Status::kOk) round[i].status = Status::kDisturbed;
  }
}

UcxConnection::UcxConnection(Terms terms, std::shared_ptr<RemoteMemory> node)
    : TcpConnection(terms), staging_(std::move(node), terms.timeout_ns, terms.interrupt) {
  staging_.probe();
}

bool UcxConnection::send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64) {
  auto sums = name_sums(window);
  // First, so that the node makes room during the first copy.
  make_request(header, window, batch).send(socket_);
  SpanCursor source(batch.spans_of(window));
  for (u64 slot = 0; !source.done(); ++slot) {
    if (slot >= 2) await_signal(socket_);
    staging_.fill_slot(slot, source, sums);
    send_signal(socket_);
  }
  socket_.send({{bytes_of(sums)}});
  return true;
}

std::vector<Span> UcxConnection::fetch(const FrameHeader& reply, std::vector<Span> spans, std::span<u32> sums) {
  if (!reply.extents) return spans;
  if (reply.extents > max_value_bytes_ / kLineBytes + kMaxFrameKeys) fail(EPROTO, "the node named too many extents");
  std::vector<WireExtent> extents(reply.extents);
  socket_.receive({{bytes_of(extents)}});
  staging_.fetch(extents, std::move(spans), sums);
  send_signal(socket_);
  return {};
}

}  // namespace tensorway
