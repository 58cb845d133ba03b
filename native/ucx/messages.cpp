#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

template <Message kMessage>
ucs_status_t serve(void* context, const void* given, size_t header_bytes, void* data, size_t size,
                   const ucp_am_recv_param_t* message) {
  if (header_bytes != sizeof(MessageHeader) || !(message->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP)) return UCS_OK;

  auto header = load<MessageHeader>(given);
  auto* place = reinterpret_cast<u8*>(header.address);
  header.refused = true;
  static_cast<Context*>(context)->regions.visit(header.region, [&](const Region& region) {
    // An answer is sent later, so only regions that last as long as the pool may be read.
    if (region.cuda || region.writable != (kMessage == kWrite) || !region.holds(place, header.size)) return;
    if (kMessage == kWrite && (size != header.size || message->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) return;
    if (kMessage == kWrite) std::memcpy(place, data, size);
    header.refused = false;
  });
  bool has_data = kMessage == kRead && !header.refused;
  void* request = send_message(message->reply_ep, kAnswer, header, place, has_data ? header.size : 0);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
  return UCS_OK;
}

}  // namespace

void on_message(ucp_worker_h worker, Message message, MessageHandler handler, void* argument) {
  ucp_am_handler_param_t param{
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = message,
      .cb = handler,
      .arg = argument};
  check(ucp_worker_set_am_recv_handler(worker, &param), "creating a worker");
}

void* send_message(ucp_ep_h to, Message message, const MessageHeader& header, const void* data, u64 count,
                   ucp_request_param_t param) {
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  param.flags = UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_COPY_HEADER;
  if (message != kAnswer) param.flags |= UCP_AM_SEND_FLAG_REPLY;
  return ucp_am_send_nbx(to, message, &header, sizeof header, data, count, &param);
}

void serve_peers(ucp_worker_h inbound, Context& context) {
  on_message(inbound, kWrite, serve<kWrite>, &context);
  on_message(inbound, kRead, serve<kRead>, &context);
}

}  // namespace tensorway::ucx
