#include "ucx/sockets.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

namespace tensorway::ucx {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

std::unique_ptr<Socket> open(int (*attach)(int, const sockaddr*, socklen_t), Socket::Name name) {
  // An abstract name, which ends with its socket.
  sockaddr_un address{AF_UNIX};
  int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "tensorway-ucx-%016lx", name);
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0);
  if (fd < 0) fail(errno, "opening a socket");
  auto opened = std::make_unique<Socket>(fd);
  if (attach(fd, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length)) return nullptr;
  return opened;
}

// UCX opens its segments to their owner and group.
bool shares_memory(const Socket& socket) {
  ucred other;
  socklen_t size = sizeof other;
  return !getsockopt(socket.fd, SOL_SOCKET, SO_PEERCRED, &other, &size) &&
         (other.uid == geteuid() || other.gid == getegid());
}

}  // namespace

std::unique_ptr<Socket> Socket::listen(Name name) {
  auto socket = open(bind, name);
  if (!socket || ::listen(socket->fd, SOMAXCONN)) fail(errno, "listening for processes of this host");
  return socket;
}

std::unique_ptr<Socket> Socket::connect(Name name) {
  auto socket = open(::connect, name);
  return socket && shares_memory(*socket) ? std::move(socket) : nullptr;
}

// Closing alone would do neither of these while a forked child has a copy.
Socket::~Socket() {
  if (watched_by_ >= 0) epoll_ctl(watched_by_, EPOLL_CTL_DEL, fd, nullptr);
  shutdown(fd, SHUT_RDWR);
  close(fd);
}

std::unique_ptr<Socket> Socket::accept() const {
  for (int accepted; (accepted = accept4(fd, nullptr, nullptr, kFlags)) >= 0;) {
    if (auto socket = std::make_unique<Socket>(accepted); shares_memory(*socket)) return socket;
  }
  return nullptr;
}

bool Socket::send(const std::string& message) const {
  return ::send(fd, message.data(), message.size(), MSG_NOSIGNAL) >= 0;
}

std::optional<std::string> Socket::receive() const {
  ssize_t size = recv(fd, nullptr, 0, MSG_PEEK | MSG_TRUNC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  std::string message(std::max<ssize_t>(size, 0), 0);
  return recv(fd, message.data(), message.size(), 0) == size ? message : "";
}

SocketSet::SocketSet() : fd(epoll_create1(EPOLL_CLOEXEC)) {
  if (fd < 0) fail(errno, "creating a worker");
}

SocketSet::~SocketSet() { close(fd); }

void SocketSet::add(Socket& socket, std::function<void()> on_change) {
  // By edge, so that a listener which has run out of descriptors does not keep the thread awake.
  epoll_event event{EPOLLIN | EPOLLET, {&socket}};
  if (epoll_ctl(fd, EPOLL_CTL_ADD, socket.fd, &event)) fail(errno, "watching a socket");
  socket.watched_by_ = fd, socket.on_change_ = std::move(on_change);
}

bool SocketSet::dispatch() {
  bool any = false;
  for (epoll_event event; epoll_wait(fd, &event, 1, 0) == 1; any = true) {
    auto on_change = static_cast<Socket*>(event.data.ptr)->on_change_;
    on_change();
  }
  return any;
}

}  // namespace tensorway::ucx
