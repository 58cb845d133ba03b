// The UCP workers that peers connect to. Only one thread comes here.
//
// Over shared memory a UCP worker has one queue for all who send to it, and a process that is stopped or killed as it
// copies into that queue blocks it. So no address that we publish has that lane. A peer on this host asks on a local
// socket instead, and gets a UCP worker of its own, which lasts as long as that connection.
#pragma once

#include <list>

#include "ucx/context.h"
#include "ucx/sockets.h"

namespace tensorway::ucx {

class Inbound {
 public:
  Inbound(Context& context, SocketSet& sockets);
  void close();

  template <class Visit>
  void for_each_worker(Visit visit) const {
    if (shared_) visit(shared_.get());
    for (const Guest& guest : guests_) visit(guest.worker.get());
  }

  // The socket's name, or zero, and then UCX's address for the network.
  std::string address;

 private:
  struct Guest {
    std::unique_ptr<Socket> socket;
    std::shared_ptr<ucp_worker> worker;
  };

  std::shared_ptr<ucp_worker> create_worker() const;
  void admit(std::unique_ptr<Socket> socket);

  Context& context_;
  SocketSet& sockets_;
  std::shared_ptr<ucp_worker> shared_;
  std::unique_ptr<Socket> listener_;
  std::list<Guest> guests_;
};

}  // namespace tensorway::ucx
