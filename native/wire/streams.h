// A connection's TCP streams. One stream holds only a few megabytes in flight and is copied by one core, so it cannot
// fill a long or fast link. The values of a large transfer are cut into equal stripes, one for each stream, and
// everything else stays on the first. So requests keep their order, and one large value is spread too.
#pragma once

#include <deque>
#include <functional>

#include "wire/socket.h"

namespace tensorway {

// A call that moves less is not worth the threads.
constexpr u64 kStripeFromBytes = 4 * kMiB;
constexpr u64 kMaxStreams = 8;

class Streams {
 public:
  explicit Streams(Socket& first) : first_(first) {}

  // Both ends add the same sockets in the same order, once, between two requests. Someone else owns them.
  void add(std::span<const int> fds);
  bool are_several() const { return !others_.empty(); }
  bool has_lost_one() const;

  // As a Socket's calls. None returns or throws while any stream still uses the spans, none of which is empty.
  void send(std::vector<Span> spans, std::span<u32> sums);
  void receive(std::vector<Span> spans, std::span<u32> sums);
  void discard(u64 bytes);
  // Gives each stream its stripe of the spans, and sums that start at zero.
  using Move = std::function<void(Socket&, std::span<const Span>, std::span<u32>)>;
  void transfer(std::vector<Span> spans, std::span<u32> sums, const Move& move);

 private:
  std::vector<u64> stripe_sizes(u64 bytes) const;
  void on_each(u64 count, const std::function<void(u64, Socket&)>& work);

  Socket& first_;
  std::deque<Socket> others_;
  std::vector<int> fds_;
};

}  // namespace tensorway
