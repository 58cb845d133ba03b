// The local sockets on which processes of one host find each other's UCP workers, and see each other end.
// They carry one address, and no data.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base.h"

namespace tensorway::ucx {

class Socket {
 public:
  using Name = u64;

  static std::unique_ptr<Socket> listen(Name name);
  // Null unless a process listens there whose shared memory this one may use.
  static std::unique_ptr<Socket> connect(Name name);
  explicit Socket(int fd) : fd(fd) {}
  ~Socket();
  Socket(const Socket&) = delete;

  // Null once no such process is waiting.
  std::unique_ptr<Socket> accept() const;
  bool send(const std::string& message) const;
  // Nothing if no message is waiting, and an empty one if the other end has gone.
  std::optional<std::string> receive() const;

  const int fd;

 private:
  friend class SocketSet;
  int watched_by_ = -1;
  std::function<void()> on_change_;
};

// Sockets for one thread to wait on. One leaves as it is destroyed.
class SocketSet {
 public:
  SocketSet();
  ~SocketSet();
  SocketSet(const SocketSet&) = delete;

  // `on_change` must take all that is waiting, and may destroy the socket.
  void add(Socket& socket, std::function<void()> on_change);
  // Calls it for those that have events. False if none had.
  bool dispatch();

  const int fd;
};

}  // namespace tensorway::ucx
