#include "ucx/inbound.h"

#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

// They leave 700 KB behind. A second worker costs 4 MB, so replacing one sooner would save nothing.
constexpr u64 kPeersPerWorker = 4096;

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
    : context_(context), sockets_(sockets), name_(context.has_shared_memory ? random_id() | 1 : 0) {
  add_shared_worker();
  if (!name_) return;
  listener_ = Socket::listen(name_);
  sockets.add(*listener_, [this] {
    while (auto socket = listener_->accept()) accept(std::move(socket));
  });
}

void Inbound::close() { listener_.reset(), local_peers_.clear(), shared_.clear(); }

Inbound::Address Inbound::address_for_new_peer() {
  // Twice as many for each older worker that lasting peers still hold, so that those stay few.
  if (++peers_of_last_ > kPeersPerWorker << (shared_.size() - 1)) add_shared_worker();
  Address address = shared_.back().address;
  shared_.remove_if([](const Shared& shared) { return shared.address.use_count() == 1; });
  return address;
}

void Inbound::add_shared_worker() {
  auto worker = create_worker();
  std::string address(reinterpret_cast<const char*>(&name_), sizeof name_);
  address += address_of(worker.get(), name_ ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0);
  shared_.push_back({std::move(worker), std::make_shared<std::string>(std::move(address))});
  peers_of_last_ = 0;
}

std::shared_ptr<ucp_worker> Inbound::create_worker() const {
  auto worker = context_.create_worker();
  serve_peers(worker.get(), context_);
  return worker;
}

void Inbound::accept(std::unique_ptr<Socket> socket) {
  // It gave up while this process was stopped.
  if (socket->receive()) return;
  auto peer = local_peers_.emplace(local_peers_.end(), std::move(socket));
  try {
    peer->worker = create_worker();
    // The peer sends nothing, so any event is its end.
    sockets_.add(*peer->socket, [this, peer] { local_peers_.erase(peer); });
    if (peer->socket->send(address_of(peer->worker.get(), 0))) return;
  } catch (const std::runtime_error&) {
    // Out of descriptors or segments. UCX has logged which, and the peer's transfers fail as the socket closes.
  }
  local_peers_.erase(peer);
}

}  // namespace tensorway::ucx
