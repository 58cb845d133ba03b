// How a transfer becomes UCX's requests, and how their ends are counted.
#include <utility>

#include "ucx/endpoints.h"
#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

// Each request that completes counts as progress, so a long transfer on a slow lane does not time out.
constexpr u64 kMaxRequestBytes = 4 * kMiB;

}  // namespace

void Endpoints::issue_one_sided(Flight& flight) {
  Endpoint& endpoint = *flight.endpoint;
  for (const Piece& piece : flight.transfer.pieces) {
    ucp_request_param_t param = param_for(flight, piece.cuda);
    if (piece.region) param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH, param.memh = piece.region->handle;
    for (u64 at = 0; at < piece.size && endpoint.fault == UCS_OK; at += kMaxRequestBytes) {
      u64 size = std::min(piece.size - at, kMaxRequestBytes), remote = piece.remote + at;
      count(flight, flight.transfer.is_read
                        ? ucp_get_nbx(endpoint.handle, piece.local + at, size, remote, flight.key.get(), &param)
                        : ucp_put_nbx(endpoint.handle, piece.local + at, size, remote, flight.key.get(), &param));
    }
  }
  await_answers(flight, !flight.transfer.is_read);
  if (!flight.transfer.is_read) endpoint.unflushed.push_back(flight.ticket);
}

void Endpoints::issue_messages(Flight& flight, u64 region) {
  const u64 limit = flight.endpoint->on_shm ? kMaxShmMessageBytes : kMaxTcpMessageBytes;
  for (const Piece& piece : flight.transfer.pieces) {
    for (u64 at = 0, size; at < piece.size; at += size) {
      Part* part = flight.parts.empty() ? nullptr : &flight.parts.back();
      if (!part || part->cuda || piece.cuda || part->size == limit || part->remote + part->size != piece.remote + at) {
        part = &flight.parts.emplace_back(piece.remote + at, 0, piece.cuda);
      }
      size = std::min(piece.size - at, limit - part->size);
      part->local.push_back({piece.local + at, size});
      part->size += size;
    }
  }

  await_answers(flight, flight.parts.size());
  for (u64 number = 0; number < flight.parts.size() && flight.endpoint->fault == UCS_OK; ++number) {
    const Part& part = flight.parts[number];
    MessageHeader header{flight.ticket, number, region, part.remote, part.size};
    ucp_request_param_t param = param_for(flight, part.cuda);
    ucp_ep_h to = flight.endpoint->handle;
    if (flight.transfer.is_read) {
      count(flight, send_message(to, kRead, header, nullptr, 0, param));
    } else if (part.local.size() == 1) {
      count(flight, send_message(to, kWrite, header, part.local[0].buffer, part.size, param));
    } else {
      param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE, param.datatype = ucp_dt_make_iov();
      count(flight, send_message(to, kWrite, header, part.local.data(), part.local.size(), param));
    }
  }
}

ucs_status_t Endpoints::on_answer(void* self, const void* given, size_t header_bytes, void* data, size_t size,
                                  const ucp_am_recv_param_t* message) {
  if (header_bytes != sizeof(MessageHeader) || message->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) return UCS_OK;
  auto header = load<MessageHeader>(given);
  auto& awaiting = static_cast<Endpoints*>(self)->awaiting_answers_;
  auto place = awaiting.find(header.ticket);
  // A late answer lands nowhere.
  if (place == awaiting.end() || header.part >= place->second->parts.size()) return UCS_OK;

  Flight& flight = *place->second;
  const Part& part = flight.parts[header.part];
  bool refused = header.refused || size != (flight.transfer.is_read ? part.size : 0);
  for (u64 i = 0, at = 0; !refused && at < size; at += part.local[i++].length) {
    std::memcpy(part.local[i].buffer, static_cast<u8*>(data) + at, part.local[i].length);
  }
  if (refused) flight.refusal = UCS_ERR_INVALID_ADDR;
  --flight.unanswered;
  note_progress(flight, UCS_OK);
  return UCS_OK;
}

// A put completes once its source is free. Only a flush says that it has arrived, and one serves a whole group.
void Endpoints::flush(Endpoint& endpoint) {
  // UCX 1.19 crashes if an endpoint closes under a flush that was issued while it connected. No put completes before.
  endpoint.connected |= endpoint.flights.front().requests == 0;
  if (!endpoint.connected) return;
  for (u64 ticket : endpoint.unflushed) awaiting_answers_.at(ticket)->flushed_with = endpoint.unflushed.back();

  // By ticket, since UCX may never complete the flush of an endpoint that has closed.
  struct Group {
    Endpoints* owner;
    std::vector<u64> tickets;
  };
  auto on_flushed = [](void* request, ucs_status_t status, void* given) {
    if (request) ucp_request_free(request);
    std::unique_ptr<Group> group(static_cast<Group*>(given));
    const auto& awaiting = group->owner->awaiting_answers_;
    for (u64 ticket : group->tickets) {
      auto place = awaiting.find(ticket);
      if (place != awaiting.end()) --place->second->unanswered, note_progress(*place->second, status);
    }
  };
  ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                            .user_data = new Group{this, std::exchange(endpoint.unflushed, {})}};
  param.cb.send = on_flushed;
  void* request = ucp_ep_flush_nbx(endpoint.handle, &param);
  if (!UCS_PTR_IS_PTR(request)) on_flushed(nullptr, UCS_PTR_RAW_STATUS(request), param.user_data);
}

void Endpoints::await_answers(Flight& flight, u64 answers) {
  flight.unanswered = answers;
  awaiting_answers_.emplace(flight.ticket, &flight);
}

ucp_request_param_t Endpoints::param_for(Flight& flight, bool cuda) {
  ucp_request_param_t param{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .user_data = &flight,
      .memory_type = cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
  param.cb.send = [](void* request, ucs_status_t status, void* given) {
    ucp_request_free(request);
    auto& flight = *static_cast<Flight*>(given);
    --flight.requests, note_progress(flight, status);
  };
  return param;
}

void Endpoints::count(Flight& flight, void* request) {
  if (UCS_PTR_IS_ERR(request)) wake(*flight.endpoint, UCS_PTR_STATUS(request));
  flight.requests += UCS_PTR_IS_PTR(request);
}

void Endpoints::note_progress(Flight& flight, ucs_status_t status) {
  Endpoint& endpoint = *flight.endpoint;
  // Only what the oldest waits for counts: later writes go on completing into a buffer while the peer is stopped.
  const Flight& oldest = endpoint.flights.front();
  if (flight.ticket <= std::max(oldest.ticket, oldest.flushed_with)) endpoint.progress_at = steady_ns();
  endpoint.owner->wake(endpoint, status);
}

}  // namespace tensorway::ucx
