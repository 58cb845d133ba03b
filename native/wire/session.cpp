#include "wire/session.h"

#include <utility>

namespace tensorway {
namespace {

u64 value_bytes(std::span<const Item> items) {
  u64 bytes = 0;
  for (const Item& item : items) bytes += item.size;
  return bytes;
}

// A value may be evicted while it is sent, and its space given to another namespace's. So a scoped client gets only
// bytes that were copied out and then found to be its own, and zeros for the rest.
void send_checked(Socket& socket, const Reading& reading, std::span<const Span> spans, bool more) {
  constexpr u64 kBufferBytes = 256 * kKiB;
  auto buffer = std::make_unique_for_overwrite<u8[]>(kBufferBytes);
  for (SpanCursor source({spans.begin(), spans.end()}); !source.done();) {
    u64 filled = 0;
    for (const Span& span : source.take(kBufferBytes)) {
      std::memcpy(&buffer[filled], span.data, span.size);
      if (!reading.is_undisturbed(span.item)) std::memset(&buffer[filled], 0, span.size);
      filled += span.size;
    }
    socket.send({{{buffer.get(), filled}}}, {}, more || !source.done());
  }
}

}  // namespace

std::optional<std::string> Session::serve() {
  while (socket_.await_message()) {
    Frame request;
    request.receive(socket_);
    if (request.header.op == Op::kControl) return std::move(request.body);
    try {
      answer(request);
    } catch (const Moved&) {
      Frame{{.op = Op::kMoved}}.send(socket_);
    }
  }
  return {};
}

void Session::reply_control(std::string body) { Frame{{.op = Op::kControl}, std::move(body)}.send(socket_); }

void Session::tally(std::string_view space, u64 misses, u64 prefix_keys, u64 prefix_hits, u64 further_hits) {
  store_.file.read_counts.add(space, 0, misses);
  Counters& counters = store_.file.shared().counters[via_];
  counters.misses += misses, counters.further_hits += further_hits;
  counters.prefix_keys += prefix_keys, counters.prefix_hits += prefix_hits;
}

void Session::use_ucx(std::shared_ptr<RemoteMemory> client) {
  if (scope_) fail(EACCES, "UCX is outside its token's scope");
  if (via_ != kTcp) fail(EPROTO, "this connection has its transport");
  client_ = std::move(client), via_ = kUcx;
  read_client({});
}

void Session::answer(const Frame& request) {
  const FrameHeader& header = request.header;
  std::vector<Item> items = request.questions();
  check_scope(header.op, items);
  PutTerms terms{header.duration_ns, header.own_keys, via_, header.membership_revision, header.pin};
  u64 max_wait_ns = std::min(header.max_wait_ns, 30 * kSecond);
  if (header.op == Op::kPut || header.op == Op::kReserve || header.op == Op::kCommit) {
    for (const Item& item : items) {
      if (item.size > store_.max_value_bytes()) fail(EPROTO, "a value is too large");
    }
  }
  if (via_ != kShm && (header.op == Op::kReserve || header.op == Op::kCommit)) {
    fail(EPROTO, "a reservation needs shared memory");
  }

  Frame reply{{.op = header.op, .stamps = header.stamps}};
  Counters& counters = store_.file.shared().counters[via_];
  u64 started = steady_ns();
  // A put's values must be taken off the stream first. Every write is checked under the store's lock.
  if (header.op != Op::kPut) check_revision(store_.file, terms.revision);
  switch (header.op) {
    case Op::kGet:
      send_values(header, items);
      return counters.gets_took.add_since(started);
    case Op::kFetch:
      store_.fetch(items, header.any_size);
      for (Item& item : items) item.status = item.from_disk ? Status::kOk : Status::kMiss;
      break;
    case Op::kExists:
      find_existing(store_.file, items);
      break;
    case Op::kMatch:
      // A lease holds memory, which a read-only token may not.
      find_prefix(store_.file, items, reply.header.stamps, scope_ && scope_->is_read_only ? 0 : header.duration_ns,
                  via_, header.counting);
      break;
    case Op::kDelete:
      store_.remove(writer_, items, terms.revision);
      break;
    case Op::kVerify:
      store_.verify(items, !scope_);
      break;
    case Op::kPut:
      receive_values(items, terms, header.follows && found_no_room_ ? 0 : max_wait_ns, header.striped);
      counters.puts_took.add_since(started);
      break;
    case Op::kReserve:
      reply.header.grant = store_.reserve(writer_, header.grant.bytes, items, terms, max_wait_ns);
      if (reply.header.grant.bytes == 0) store_.turn_away(items, terms.pin);
      break;
    case Op::kCommit:
      reply.header.grant = store_.commit(writer_, items, terms, header.grant.bytes);
      break;
    default:
      fail(EPROTO, "an unknown request");
  }
  reply.set_answers(items);
  reply.send(socket_);
}

void Session::check_scope(Op op, std::span<const Item> items) const {
  if (!scope_) return;
  bool reads = op == Op::kGet || op == Op::kExists || op == Op::kMatch || op == Op::kFetch || op == Op::kVerify;
  auto is_open = [&](const Item& item) { return scope_->namespaces.contains(namespace_of(item.name)); };
  if ((scope_->is_read_only && !reads) || !std::ranges::all_of(items, is_open)) {
    fail(EACCES, "a request is outside its token's scope");
  }
}

// Sent straight from the arena with nothing held, so a stalled reader withholds no space.
void Session::send_values(const FrameHeader& request, std::span<Item> items) {
  Frame reply{{.op = Op::kGet, .stamps = request.stamps}};
  store_.fetch(items, request.any_size);
  Reading reading(store_.file, items, reply.header.stamps,
                  {request.any_size != 0, request.hold != 0, request.counting});
  reply.set_answers(items);
  if (client_ && !reading.spans.empty()) {
    std::vector<WireExtent> extents;
    for (const Span& span : reading.spans) extents.push_back({u64(span.data - store_.file.arena()), span.size});
    reply.header.extents = extents.size();
    reply.send(socket_, {{bytes_of(extents)}}, {}, false);
    await_signal(socket_);
  } else if (streams_.are_several() && total_bytes(reading.spans) >= kStripeFromBytes) {
    reply.header.striped = true;
    reply.send(socket_);
    streams_.transfer(reading.spans, {}, [&](Socket& socket, auto stripe, auto) {
      scope_ ? send_checked(socket, reading, stripe, false) : socket.send(stripe);
    });
  } else if (scope_ && !reading.spans.empty()) {
    reply.send(socket_);
    send_checked(socket_, reading, reading.spans, true);
  } else {
    reply.send(socket_, reading.spans);
  }
  reading.confirm(via_);
  std::vector<Status> statuses(items.size());
  std::ranges::transform(items, statuses.begin(), &Item::status);
  socket_.send({{bytes_of(statuses)}});
}

void Session::receive_values(std::span<Item> items, PutTerms terms, u64 max_wait_ns, bool striped) {
  std::vector<u32> sums = name_sums(items), sent_sums(items.size());
  Grant grant = store_.reserve(writer_, records_bytes(items), items, terms, max_wait_ns);
  found_no_room_ = grant.bytes == 0;
  std::vector<Span> spans = grant.bytes ? store_.file.lay_out(grant.first, items) : std::vector<Span>();
  if (client_) {
    read_slots(items, std::exchange(spans, {}), sums);
  } else if (grant.bytes == 0) {
    striped ? streams_.discard(value_bytes(items)) : socket_.discard(value_bytes(items));
  } else if (striped) {
    streams_.receive(std::exchange(spans, {}), sums);
  }
  spans.push_back(bytes_of(sent_sums));
  socket_.receive(spans, sums);
  if (grant.bytes == 0) return store_.turn_away(items, terms.pin);
  for (u64 i = 0; i < items.size(); ++i) {
    items[i].checksum = sent_sums[i];
    if (sums[i] != sent_sums[i]) items[i].status = Status::kUnavailable;
  }
  try {
    store_.commit(writer_, items, terms, 0);
  } catch (const Moved&) {
    store_.reserve(writer_, 0, {}, terms, 0);
    throw;
  }
}

// With no spans, the values are passed over.
void Session::read_slots(std::span<const Item> items, std::vector<Span> to, std::span<u32> sums) {
  SpanCursor destination(std::move(to));
  for (u64 slot = 0, slots = round_up(value_bytes(items), kSlotBytes) / kSlotBytes; slot < slots; ++slot) {
    await_signal(socket_);
    std::vector<Span> spans = destination.take(kSlotBytes);
    std::vector<RemoteMemory::Move> moves;
    for (u64 at = slot % 2 * kSlotBytes; const Span& span : spans)
      moves.push_back({span.data, at, span.size}), at += span.size;
    if (!moves.empty()) read_client(moves);
    if (slot + 2 < slots) send_signal(socket_);
    // A client that has given up may have reused the slot by now.
    for (const Span& span : spans) sums[span.item] = crc32c(span.data, span.size, sums[span.item]);
  }
}

// Never returns while bytes may still land, since the reservation is freed then. The pool has the deadline.
void Session::read_client(std::span<const RemoteMemory::Move> moves) {
  client_->start(moves);
  while (!client_->wait(100 * kMillisecond)) {
    if (has_hung_up(fd_)) client_->cancel();
  }
}

}  // namespace tensorway
