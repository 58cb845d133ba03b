#include "wire/socket.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "copy/copy.h"
#include "copy/crc32c.h"
#include "copy/helpers.h"
#include "wire/remote_memory.h"

namespace tensorway {
namespace {

// Small enough to be in the CPU's cache still when its checksum is taken; smaller calls cost the sender more.
constexpr u64 kCallBytes = 1 * kMiB;
constexpr u64 kBulkBytes = 512 * kKiB;
constexpr u64 kCallSpans = IOV_MAX - 1;
constexpr u64 kBounceBytes = 256 * kKiB;

// The kernel waits for memory at the start of each piece, which for small ones costs more than a second copy.
bool is_worth_joining(u64 bytes, u64 pieces) { return bytes >= kBounceBytes && bytes / pieces <= 2 * kKiB; }

}  // namespace

// `call` is given the next vectors, and whether they are the last; it returns what the system call does.
template <class Call>
void Socket::transfer(std::span<const Span> spans, std::span<u32> sums, short event, Call call) {
  for (u64 first = 0, done = 0;;) {
    while (first < spans.size() && done == spans[first].size) ++first, done = 0;
    if (first == spans.size()) return;

    iovec vectors[kCallSpans + 1];
    u64 count = 0, room = kCallBytes, left = 0;
    for (u64 skip = done; first + count < spans.size() && count < kCallSpans && room > 0; ++count, skip = 0) {
      const Span& span = spans[first + count];
      vectors[count] = {span.data + skip, std::min(span.size - skip, room)};
      room -= vectors[count].iov_len;
      left = span.size - skip - vectors[count].iov_len;
    }
    msghdr message{};
    message.msg_iov = vectors, message.msg_iovlen = count;
    ssize_t moved = call(message, kCallBytes - room, first + count == spans.size() && left == 0);
    if (moved == 0) fail(ECONNRESET, "the connection was closed");
    if (moved < 0 && errno != EAGAIN && errno != EINTR) fail(errno, "the connection");
    if (moved < 0) wait(event);

    while (moved > 0) {
      const Span& span = spans[first];
      u64 size = std::min<u64>(moved, span.size - done);
      if (!sums.empty() && span.item != Span::kNoItem) {
        sums[span.item] = crc32c(span.data + done, size, sums[span.item]);
      }
      moved -= size;
      if ((done += size) == span.size) ++first, done = 0;
    }
  }
}

void Socket::send(std::span<const Span> spans, std::span<u32> sums, bool more) {
  u64 left = total_bytes(spans);
  if (!is_worth_joining(left, spans.size())) return send_in_place(spans, sums, more);
  auto bounce = std::make_unique_for_overwrite<u8[]>(kBounceBytes);
  for (SpanCursor source({spans.begin(), spans.end()}); left > 0;) {
    std::vector<Span> pieces = source.take(kBounceBytes);
    join_pieces(bounce.get(), pieces, sums);
    u64 size = total_bytes(pieces);
    left -= size;
    send_in_place({{{bounce.get(), size}}}, {}, more || left > 0);
  }
}

void Socket::receive(std::span<const Span> spans, std::span<u32> sums) {
  u64 left = total_bytes(spans);
  // The kernel copies into a buffer that stays in the core's cache. With the checksum fused into the second copy, that
  // takes a tenth less CPU time for whole values than a copy into cold memory, and under half for small pieces.
  if (left >= kBounceBytes) {
    auto bounce = std::make_unique_for_overwrite<u8[]>(kBounceBytes);
    for (SpanCursor destination({spans.begin(), spans.end()}); !destination.done();) {
      std::vector<Span> pieces = destination.take(kBounceBytes);
      receive_in_place({{{bounce.get(), total_bytes(pieces)}}}, {}, left);
      split_into_pieces(pieces, bounce.get(), sums);
    }
  } else {
    receive_in_place(spans, sums, left);
  }
  wake_in_bulk(false);
}

void Socket::send_in_place(std::span<const Span> spans, std::span<u32> sums, bool more) {
  transfer(spans, sums, POLLOUT, [&](msghdr& message, u64, bool last) {
    return sendmsg(fd_, &message, MSG_DONTWAIT | MSG_NOSIGNAL | (more || !last ? MSG_MORE : 0));
  });
}

void Socket::receive_in_place(std::span<const Span> spans, std::span<u32> sums, u64& left) {
  auto receive_some = [&](msghdr& message, u64 wanted) -> ssize_t {
    if (!buffered_.empty()) return take_buffered(static_cast<u8*>(message.msg_iov->iov_base), message.msg_iov->iov_len);
    if (wanted < buffer_.size()) message.msg_iov[message.msg_iovlen++] = {buffer_.data(), buffer_.size()};
    ssize_t moved = recvmsg(fd_, &message, MSG_DONTWAIT);
    if (moved <= ssize_t(wanted)) return moved;
    buffered_ = {buffer_.data(), moved - wanted};
    return wanted;
  };
  transfer(spans, sums, POLLIN, [&](msghdr& message, u64 wanted, bool) {
    // Not near the end, where the copy should keep up with what arrives.
    wake_in_bulk(left >= 4 * kBulkBytes);
    ssize_t moved = receive_some(message, wanted);
    if (moved > 0) left -= moved;
    return moved;
  });
}

void Socket::discard(u64 bytes) {
  std::vector<u8> ignored(64 * kKiB);
  for (u64 size; bytes > 0; bytes -= size) receive({{{ignored.data(), size = std::min(bytes, ignored.size())}}});
}

// Each wake-up costs the sending CPU an interrupt, and by default there is one for each packet.
void Socket::wake_in_bulk(bool in_bulk) {
  int bytes = in_bulk ? kBulkBytes : 1;
  if (std::exchange(in_bulk_, in_bulk) != in_bulk) setsockopt(fd_, SOL_SOCKET, SO_RCVLOWAT, &bytes, sizeof bytes);
}

u64 Socket::take_buffered(u8* to, u64 size) {
  size = std::min(size, buffered_.size());
  std::memcpy(to, buffered_.data(), size);
  buffered_ = buffered_.subspan(size);
  return size;
}

bool Socket::await_message() {
  while (buffered_.empty()) {
    pollfd watched{fd_, POLLIN};
    poll(&watched, 1, -1);
    ssize_t moved = recv(fd_, buffer_.data(), buffer_.size(), MSG_DONTWAIT);
    if (moved == 0 || (moved < 0 && errno != EAGAIN && errno != EINTR)) return false;
    if (moved > 0) buffered_ = {buffer_.data(), u64(moved)};
  }
  return true;
}

// Sleeping and waking takes longer than a local node's answer. Where the answer is slower, because the node is far or
// the CPUs are busy, this is tried ever more rarely, and never after a long sleep.
bool Socket::arrives_soon() {
  constexpr u64 kSpinNs = 120'000, kMaxSleeps = 256;
  if (side_ != kClient || in_bulk_ || copy_threads() < 2 || last_sleep_ns_ > 4 * kSpinNs) return false;
  if (sleeps_left_ > 0) return --sleeps_left_, false;
  for (u64 until = steady_ns() + kSpinNs; steady_ns() < until;) {
    if (pollfd watched{fd_, POLLIN}; poll(&watched, 1, 0) > 0) return sleeps_ /= 2, true;
  }
  sleeps_left_ = sleeps_ = std::min(2 * sleeps_ + 1, kMaxSleeps);
  return false;
}

void Socket::wait(short event) {
  Socket* self = this;
  if (event == POLLIN && arrives_soon()) return;
  u64 started = steady_ns();
  await_any({&self, 1}, event);
  last_sleep_ns_ = steady_ns() - started;
}

u64 Socket::await_any(std::span<Socket* const> sockets, short event) {
  const Socket& terms = *sockets.front();
  std::vector<pollfd> watched;
  for (const Socket* socket : sockets) watched.push_back({socket->fd_, event});
  u64 deadline = steady_ns() + terms.timeout_ns_;
  for (std::optional<u64> before;;) {
    u64 unsent = 0;
    u64 now = steady_ns();
    u64 slice = std::min({deadline - std::min(deadline, now), terms.timeout_ns_ / 4, 100 * kMillisecond});
    timespec duration{0, long(slice)};
    ppoll(watched.data(), watched.size(), &duration, nullptr);
    auto ready = std::ranges::find_if(watched, [](const pollfd& each) { return each.revents != 0; });
    if (ready != watched.end()) return ready - watched.begin();
    if (terms.interrupt_) terms.interrupt_();
    for (u64 i = 0; i < watched.size(); ++i) {
      int bytes = 0;
      // Less than wakes a bulk receiver is progress too.
      if (event == POLLIN && ioctl(watched[i].fd, SIOCINQ, &bytes) == 0 && bytes > 0) return i;
      for (int fd : sockets[i]->siblings_.empty() ? std::span<const int>(&watched[i].fd, 1) : sockets[i]->siblings_) {
        if (ioctl(fd, SIOCOUTQ, &bytes) == 0) unsent += bytes;
      }
    }
    if (now >= deadline) fail(ETIMEDOUT, "the other end made no progress");
    // On a slow link the kernel may be sending for longer than the timeout, and that is progress. So is another
    // stream's.
    if (before.value_or(unsent) != unsent) deadline = steady_ns() + terms.timeout_ns_;
    before = unsent;
  }
}

bool has_hung_up(int fd) {
  pollfd watched{fd, POLLRDHUP};
  int ready;
  while ((ready = poll(&watched, 1, 0)) < 0 && errno == EINTR) {
  }
  return ready != 0;
}

}  // namespace tensorway
