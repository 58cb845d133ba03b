// Our own active messages.
//
// TCP has no one-sided transfers, and UCX's emulation of them aborts the target if the other end dies at the wrong
// moment (seen in 1.19; 1.22 has the same code). So on that lane a transfer is a series of kWrite or kRead messages,
// each of which gets a kAnswer. The target can then check the range too, so writes over shared memory go this way as
// well: there UCX's emulation would write to a region that has been closed and freed.
#pragma once

#include "ucx/context.h"

namespace tensorway::ucx {

enum Message : unsigned { kWrite = 1, kRead, kAnswer };

// With UCX's headers each fits one segment of its lane, as src/tensorway/ucx/lanes.py sets them. UCX would copy a
// longer message once more, to join its segments.
constexpr u64 kMaxTcpMessageBytes = 255 * kKiB;
constexpr u64 kMaxShmMessageBytes = 62 * kKiB;

struct MessageHeader {
  u64 ticket, part;  // for the sender to recognise the answer
  u64 region, address, size;
  u64 refused;
};

using MessageHandler = ucp_am_recv_callback_t;
void on_message(ucp_worker_h worker, Message message, MessageHandler handler, void* argument);
void* send_message(ucp_ep_h to, Message message, const MessageHeader& header, const void* data, u64 count,
                   ucp_request_param_t param = {});
// Has a worker that peers connect to serve the context's regions.
void serve_peers(ucp_worker_h inbound, Context& context);

}  // namespace tensorway::ucx
