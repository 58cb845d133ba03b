#include "wire/session.h"

namespace tensorway {

std::optional<std::string> Session::serve() {
  while (socket_.await_message()) {
    Frame request;
    request.receive(socket_);
    if (request.header.op == Op::kControl) return std::move(request.body);
    answer(request);
  }
  return {};
}

void Session::reply_control(std::string body) { Frame{{.op = Op::kControl}, std::move(body)}.send(socket_); }

void Session::answer(const Frame& request) {
  const FrameHeader& header = request.header;
  std::vector<Item> items = request.questions();
  PutTerms terms{header.duration_ns, header.own_keys, via_};
  u64 patience_ns = std::min(header.patience_ns, 30 * kSecond);
  for (const Item& item : items) {
    if (header.op != Op::kGet && item.size > store_.max_value_bytes()) fail(EPROTO, "a value is too large");
  }
  if (via_ != kShm && (header.op == Op::kReserve || header.op == Op::kCommit)) {
    fail(EPROTO, "a reservation needs shared memory");
  }

  Frame reply{{.op = header.op, .stamps = header.stamps}};
  switch (header.op) {
    case Op::kGet:
      return send_values(header, items);
    case Op::kExists:
      find_existing(store_.file, items);
      break;
    case Op::kMatch:
      find_prefix(store_.file, items, reply.header.stamps, header.duration_ns, via_);
      break;
    case Op::kDelete:
      store_.remove(writer_, items);
      break;
    case Op::kVerify:
      store_.verify(items);
      break;
    case Op::kPut:
      receive_values(items, terms, patience_ns);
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
  Reading reading(store_.file, items, reply.header.stamps, {request.any_size != 0, request.hold != 0});
  reply.set_answers(items);
  reply.send(socket_, reading.spans);
  reading.confirm(via_);
  std::vector<Status> statuses(items.size());
  std::ranges::transform(items, statuses.begin(), &Item::status);
  socket_.send({{bytes_of(statuses)}});
}

void Session::receive_values(std::span<Item> items, PutTerms terms, u64 patience_ns) {
  std::vector<u32> sums = name_sums(items), sent_sums(items.size());
  Grant grant = store_.reserve(writer_, records_bytes(items), terms, patience_ns);
  if (grant.bytes == 0) {
    std::vector<u8> discarded(64 * kKiB);
    for (Item& item : items) {
      item.status = Status::kNoSpace;
      for (u64 left = item.size + sizeof(u32), size; left > 0; left -= size) {
        socket_.receive({{{discarded.data(), size = std::min(left, discarded.size())}}});
      }
    }
    return;
  }
  std::vector<Span> spans = store_.file.lay_out(grant.first, items);
  spans.push_back(bytes_of(sent_sums));
  socket_.receive(spans, sums);
  for (u64 i = 0; i < items.size(); ++i) {
    items[i].checksum = sent_sums[i];
    if (sums[i] != sent_sums[i]) items[i].status = Status::kUnavailable;
  }
  store_.commit(writer_, items, terms, 0);
}

}  // namespace tensorway
