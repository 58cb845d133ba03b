#include "ucx/inbound.h"

#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

std::string address_of(ucp_worker_h worker, u32 flags) {
  ucp_worker_attr_t attributes{.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                               .address_flags = flags};
  check(ucp_worker_query(worker, &attributes), "reading a worker's address");
  std::string address(reinterpret_cast<char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker, attributes.address);
  return address;
}

}  // namespace

Inbound::Inbound(Context& context, SocketSet& sockets)
    : context_(context), sockets_(sockets), shared_(create_worker()) {
  Socket::Name name = context.has_shared_memory ? random_id() | 1 : 0;
  address.assign(reinterpret_cast<char*>(&name), sizeof name);
  address += address_of(shared_.get(), name ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0);
  if (!name) return;
  listener_ = Socket::listen(name);
  sockets.add(*listener_, [this] {
    while (auto socket = listener_->accept()) admit(std::move(socket));
  });
}

void Inbound::close() { listener_.reset(), guests_.clear(), shared_.reset(); }

std::shared_ptr<ucp_worker> Inbound::create_worker() const {
  auto worker = context_.create_worker();
  serve_peers(worker.get(), context_);
  return worker;
}

void Inbound::admit(std::unique_ptr<Socket> socket) {
  // It gave up while this process was stopped.
  if (socket->receive()) return;
  auto guest = guests_.emplace(guests_.end(), std::move(socket));
  try {
    guest->worker = create_worker();
    // A guest sends nothing, so any news is its end.
    sockets_.add(*guest->socket, [this, guest] { guests_.erase(guest); });
    if (guest->socket->send(address_of(guest->worker.get(), 0))) return;
  } catch (const std::runtime_error&) {
    // Out of descriptors or segments. UCX has logged which, and the peer's transfers fail as the socket closes.
  }
  guests_.erase(guest);
}

}  // namespace tensorway::ucx
