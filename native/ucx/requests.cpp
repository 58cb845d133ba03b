// How a transfer becomes UCX's requests, and how their ends are counted.
#include <utility>

#include "ucx/endpoints.h"
#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

// Each request that completes counts as progress, so a long transfer on a slow lane does not time out.
constexpr u64 kMaxRequestBytes = 4 * kMiB;

}  // namespace

void Endpoints::issue_one_sided(Operation& operation) {
  Endpoint& endpoint = *operation.endpoint;
  for (const Piece& piece : operation.transfer.pieces) {
    ucp_request_param_t param = param_for(operation, piece.cuda);
    if (piece.region) param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH, param.memh = piece.region->handle;
    for (u64 at = 0; at < piece.size && endpoint.fault == UCS_OK; at += kMaxRequestBytes) {
      u64 size = std::min(piece.size - at, kMaxRequestBytes), remote = piece.remote + at;
      count(operation, operation.transfer.is_read
                           ? ucp_get_nbx(endpoint.handle, piece.local + at, size, remote, operation.key.get(), &param)
                           : ucp_put_nbx(endpoint.handle, piece.local + at, size, remote, operation.key.get(), &param));
    }
  }
  await_answers(operation, !operation.transfer.is_read);
  if (!operation.transfer.is_read) endpoint.unflushed.push_back(operation.ticket);
}

void Endpoints::issue_messages(Operation& operation, u64 region) {
  const u64 limit = operation.endpoint->on_shm ? kMaxShmMessageBytes : kMaxTcpMessageBytes;
  for (const Piece& piece : operation.transfer.pieces) {
    for (u64 at = 0, size; at < piece.size; at += size) {
      Part* part = operation.parts.empty() ? nullptr : &operation.parts.back();
      if (!part || part->cuda || piece.cuda || part->size == limit || part->remote + part->size != piece.remote + at) {
        part = &operation.parts.emplace_back(piece.remote + at, 0, piece.cuda);
      }
      size = std::min(piece.size - at, limit - part->size);
      part->local.push_back({piece.local + at, size});
      part->size += size;
    }
  }

  await_answers(operation, operation.parts.size());
  for (u64 number = 0; number < operation.parts.size() && operation.endpoint->fault == UCS_OK; ++number) {
    const Part& part = operation.parts[number];
    MessageHeader header{operation.ticket, number, region, part.remote, part.size};
    ucp_request_param_t param = param_for(operation, part.cuda);
    ucp_ep_h to = operation.endpoint->handle;
    if (operation.transfer.is_read) {
      count(operation, send_message(to, kRead, header, nullptr, 0, param));
    } else if (part.local.size() == 1) {
      count(operation, send_message(to, kWrite, header, part.local[0].buffer, part.size, param));
    } else {
      param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE, param.datatype = ucp_dt_make_iov();
      count(operation, send_message(to, kWrite, header, part.local.data(), part.local.size(), param));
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

  Operation& operation = *place->second;
  const Part& part = operation.parts[header.part];
  bool refused = header.refused || size != (operation.transfer.is_read ? part.size : 0);
  for (u64 i = 0, at = 0; !refused && at < size; at += part.local[i++].length) {
    std::memcpy(part.local[i].buffer, static_cast<u8*>(data) + at, part.local[i].length);
  }
  if (refused) operation.refusal = UCS_ERR_INVALID_ADDR;
  --operation.unanswered;
  note_progress(operation, UCS_OK);
  return UCS_OK;
}

// A put completes once its source is free. Only a flush says that it has arrived, and one serves a whole group.
void Endpoints::flush(Endpoint& endpoint) {
  // UCX 1.19 crashes if an endpoint closes under a flush that was issued while it connected. No put completes before.
  endpoint.connected |= endpoint.operations.front().requests == 0;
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

void Endpoints::await_answers(Operation& operation, u64 answers) {
  operation.unanswered = answers;
  awaiting_answers_.emplace(operation.ticket, &operation);
}

ucp_request_param_t Endpoints::param_for(Operation& operation, bool cuda) {
  ucp_request_param_t param{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .user_data = &operation,
      .memory_type = cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
  param.cb.send = [](void* request, ucs_status_t status, void* given) {
    ucp_request_free(request);
    auto& operation = *static_cast<Operation*>(given);
    --operation.requests, note_progress(operation, status);
  };
  return param;
}

void Endpoints::count(Operation& operation, void* request) {
  if (UCS_PTR_IS_ERR(request)) wake(*operation.endpoint, UCS_PTR_STATUS(request));
  operation.requests += UCS_PTR_IS_PTR(request);
}

void Endpoints::note_progress(Operation& operation, ucs_status_t status) {
  Endpoint& endpoint = *operation.endpoint;
  // Only what the oldest waits for counts: later writes go on completing into a buffer while the peer is stopped.
  const Operation& oldest = endpoint.operations.front();
  if (operation.ticket <= std::max(oldest.ticket, oldest.flushed_with)) endpoint.progress_at = steady_ns();
  endpoint.owner->wake(endpoint, status);
}

}  // namespace tensorway::ucx
