// The UCP workers that peers connect to. Only one thread comes here.
//
// Over shared memory a UCP worker has one queue for all who send to it, and a process that is stopped or killed as it
// copies into that queue blocks it. So no address that we publish has that lane. A peer on this host asks on a local
// socket instead, and gets a UCP worker of its own, which lasts as long as that connection.
//
// The others share a UCP worker, which keeps about 170 bytes for each peer that has ever connected. So new peers are
// sent to a new one from time to time, and an old one ends when nobody holds its address any more.
#pragma once

#include <list>

#include "ucx/context.h"
#include "ucx/sockets.h"

namespace tensorway::ucx {

class Inbound {
 public:
  // The socket's name, or zero, and then UCX's address for the network. It works for as long as a copy is held.
  using Address = std::shared_ptr<const std::string>;

  Inbound(Context& context, SocketSet& sockets);
  Address address_for_new_peer();
  void close();

  template <class Visit>
  void for_each_worker(Visit visit) const {
    for (const Shared& shared : shared_) visit(shared.worker.get());
    for (const LocalPeer& peer : local_peers_) visit(peer.worker.get());
  }

 private:
  struct Shared {
    std::shared_ptr<ucp_worker> worker;
    Address address;
  };
  struct LocalPeer {
    std::unique_ptr<Socket> socket;
    std::shared_ptr<ucp_worker> worker;
  };

  std::shared_ptr<ucp_worker> create_worker() const;
  void add_shared_worker();
  void accept(std::unique_ptr<Socket> socket);

  Context& context_;
  SocketSet& sockets_;
  const Socket::Name name_;
  std::list<Shared> shared_;  // the last takes new peers
  u64 peers_of_last_ = 0;
  std::unique_ptr<Socket> listener_;
  std::list<LocalPeer> local_peers_;
};

}  // namespace tensorway::ucx
