#include "wire/streams.h"

#include <sys/socket.h>

#include <algorithm>
#include <future>
#include <mutex>

#include "copy/crc32c.h"
#include "wire/remote_memory.h"

namespace tensorway {
namespace {

constexpr u64 kMinStripeBytes = 256 * kKiB;

}  // namespace

void Streams::add(std::span<const int> fds) {
  if (fds.empty()) return;
  if (are_several() || fds.size() >= kMaxStreams) fail(EPROTO, "a connection has too many streams");
  fds_ = {first_.fd_};
  fds_.insert(fds_.end(), fds.begin(), fds.end());
  // They run on threads of their own, where there is nothing to gain by spinning and no signal to check for.
  for (int fd : fds) others_.emplace_back(Socket::kNode, fd, first_.timeout_ns_).siblings_ = fds_;
  first_.siblings_ = fds_;
}

bool Streams::has_lost_one() const { return std::ranges::any_of(others_, has_hung_up, &Socket::fd_); }

void Streams::send(std::vector<Span> spans, std::span<u32> sums) {
  transfer(std::move(spans), sums, [](Socket& socket, auto stripe, auto sums) { socket.send(stripe, sums); });
}

void Streams::receive(std::vector<Span> spans, std::span<u32> sums) {
  transfer(std::move(spans), sums, [](Socket& socket, auto stripe, auto sums) { socket.receive(stripe, sums); });
}

void Streams::discard(u64 bytes) {
  std::vector<u64> sizes = stripe_sizes(bytes);
  on_each(sizes.size(), [&](u64 number, Socket& socket) { socket.discard(sizes[number]); });
}

void Streams::transfer(std::vector<Span> spans, std::span<u32> sums, const Move& move) {
  const u64 bytes = total_bytes(spans);
  SpanCursor cursor(std::move(spans));
  std::vector<std::vector<Span>> stripes;
  for (u64 size : stripe_sizes(bytes)) stripes.push_back(cursor.take(size));
  std::vector stripe_sums(stripes.size(), std::vector<u32>(sums.size()));
  on_each(stripes.size(), [&](u64 number, Socket& socket) { move(socket, stripes[number], stripe_sums[number]); });

  for (u64 number = 0; number < stripes.size() && !sums.empty(); ++number) {
    std::vector<u64> sizes(sums.size());
    for (const Span& span : stripes[number]) sizes[span.item] += span.size;
    for (u64 i = 0; i < sums.size(); ++i) sums[i] = crc32c_join(sums[i], stripe_sums[number][i], sizes[i]);
  }
}

// Part of the protocol: both ends must cut alike.
std::vector<u64> Streams::stripe_sizes(u64 bytes) const {
  const u64 count = std::clamp<u64>(bytes / kMinStripeBytes, 1, others_.size() + 1);
  std::vector<u64> sizes(count, bytes / count);
  sizes.front() += bytes % count;
  return sizes;
}

void Streams::on_each(u64 count, const std::function<void(u64, Socket&)>& work) {
  std::mutex mutex;
  std::exception_ptr failure;
  // The first failure is the cause. It ends the other streams at once, at both ends.
  auto guarded = [&](auto step) {
    try {
      step();
    } catch (...) {
      std::lock_guard lock(mutex);
      if (!failure) failure = std::current_exception();
      for (int fd : fds_) shutdown(fd, SHUT_RDWR);
    }
  };
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  guarded([&] {
    for (u64 number = 1; number < count; ++number) {
      threads.push_back(std::async(std::launch::async, guarded, [&, number] { work(number, others_[number - 1]); }));
    }
    work(0, first_);
    for (auto& thread : threads) {
      while (thread.wait_for(std::chrono::milliseconds(100)) != std::future_status::ready) {
        if (first_.interrupt_) first_.interrupt_();
      }
    }
  });
  threads.clear();  // which waits for them
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorway
