// Moves lists of spans through a connected socket that someone else owns, with their checksums.
// A failure throws, and leaves the stream unusable.
#pragma once

#include <array>
#include <span>

#include "base.h"

namespace tensorway {

class Socket {
 public:
  enum Side { kClient, kNode };
  // Fails with ETIMEDOUT after `timeout_ns` without progress. `interrupt` is called during long waits, and
  // may throw.
  Socket(Side side, int fd, u64 timeout_ns, void (*interrupt)() = nullptr)
      : side_(side), fd_(fd), timeout_ns_(timeout_ns), interrupt_(interrupt) {}

  // sums[span.item] is extended with the bytes of each span that has an item. `more` holds back a partial
  // packet.
  void send(std::span<const Span> spans, std::span<u32> sums = {}, bool more = false);
  void receive(std::span<const Span> spans, std::span<u32> sums = {});
  void discard(u64 bytes);
  // Waits, with no limit, for the next message. False if the peer closes instead.
  bool await_message();
  // The number of a socket that is ready for this poll event. They share the first one's timeout.
  static u64 await_any(std::span<Socket* const> sockets, short event);

 private:
  friend class Streams;
  template <class Call>
  void transfer(std::span<const Span> spans, std::span<u32> sums, short event, Call call);
  void send_in_place(std::span<const Span> spans, std::span<u32> sums, bool more);
  // `left` counts down the bytes of the whole message.
  void receive_in_place(std::span<const Span> spans, std::span<u32> sums, u64& left);
  u64 take_buffered(u8* to, u64 size);
  void wake_in_bulk(bool in_bulk);
  bool arrives_soon();
  void wait(short event);

  const Side side_;
  const int fd_;
  const u64 timeout_ns_;
  void (*const interrupt_)();
  std::span<const int> siblings_;  // every stream of its connection, if there are several
  // Lets a small message and its values arrive in one system call.
  std::array<u8, 16 * kKiB> buffer_;
  std::span<const u8> buffered_;
  bool in_bulk_ = false;
  u64 sleeps_ = 0, sleeps_left_ = 0;  // between two spins
  u64 last_sleep_ns_ = 0;
};

bool has_hung_up(int fd);

}  // namespace tensorway
