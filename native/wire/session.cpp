#include "wire/session.h"

#include <utility>

namespace tensorway {
namespace {

u64 value_bytes(std::span<const Item> items) {
  u64 bytes = 0;
  for (const Item& item : items) bytes += item.size;
  return bytes;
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

void Session::use_ucx(std::shared_ptr<RemoteMemory> client) {
  if (via_ != kTcp) fail(EPROTO, "this connection has its transport");
  client_ = std::move(client), via_ = kUcx;
  read_client({});
}

void Session::answer(const Frame& request) {
  const FrameHeader& header = request.header;
  std::vector<Item> items = request.questions();
  PutTerms terms{header.duration_ns, header.own_keys, via_, header.membership_revision};
  u64 patience_ns = std::min(header.patience_ns, 30 * kSecond);
  for (const Item& item : items) {
    if (header.op != Op::kGet && header.op != Op::kFetch && item.size > store_.max_value_bytes())
      fail(EPROTO, "a value is too large");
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
      find_prefix(store_.file, items, reply.header.stamps, header.duration_ns, via_);
      break;
    case Op::kDelete:
      store_.remove(writer_, items, terms.revision);
      break;
    case Op::kVerify:
      store_.verify(items);
      break;
    case Op::kPut:
      receive_values(items, terms, header.follows && found_no_room_ ? 0 : patience_ns);
      counters.puts_took.add_since(started);
      break;
    case Op::kReserve:
      reply.header.grant = store_.reserve(writer_, header.grant.bytes, terms, patience_ns);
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

// Sent straight from the arena with nothing pinned, so a stalled reader withholds no space.
void Session::send_values(const FrameHeader& request, std::span<Item> items) {
  Frame reply{{.op = Op::kGet, .stamps = request.stamps}};
  store_.fetch(items, request.any_size);
  Reading reading(store_.file, items, reply.header.stamps, {request.any_size != 0, request.hold != 0});
  reply.set_answers(items);
  if (client_ && !reading.spans.empty()) {
    std::vector<WireExtent> extents;
    for (const Span& span : reading.spans) extents.push_back({u64(span.data - store_.file.arena()), span.size});
    reply.header.extents = extents.size();
    reply.send(socket_, {{bytes_of(extents)}}, {}, false);
    await_signal(socket_);
  } else {
    reply.send(socket_, reading.spans);
  }
  reading.confirm(via_);
  std::vector<Status> statuses(items.size());
  std::ranges::transform(items, statuses.begin(), &Item::status);
  socket_.send({{bytes_of(statuses)}});
}

void Session::receive_values(std::span<Item> items, PutTerms terms, u64 patience_ns) {
  std::vector<u32> sums = name_sums(items), sent_sums(items.size());
  Grant grant = store_.reserve(writer_, records_bytes(items), terms, patience_ns);
  found_no_room_ = grant.bytes == 0;
  std::vector<Span> spans = grant.bytes ? store_.file.lay_out(grant.first, items) : std::vector<Span>();
  if (client_) {
    read_slots(items, std::exchange(spans, {}), sums);
  } else if (grant.bytes == 0) {
    std::vector<u8> discarded(64 * kKiB);
    for (u64 left = value_bytes(items), size; left > 0; left -= size) {
      socket_.receive({{{discarded.data(), size = std::min(left, discarded.size())}}});
    }
  }
  spans.push_back(bytes_of(sent_sums));
  socket_.receive(spans, sums);
  if (grant.bytes == 0) {
    for (Item& item : items) item.status = Status::kNoSpace;
    return;
  }
  for (u64 i = 0; i < items.size(); ++i) {
    items[i].checksum = sent_sums[i];
    if (sums[i] != sent_sums[i]) items[i].status = Status::kUnavailable;
  }
  try {
    store_.commit(writer_, items, terms, 0);
  } catch (const Moved&) {
    store_.reserve(writer_, 0, terms, 0);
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
