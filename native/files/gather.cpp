#include "files/gather.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <csetjmp>
#include <csignal>
#include <mutex>

#include "files/xxh3.h"

namespace tensorway {
namespace {

constexpr u64 kRangesAhead = 12;
constexpr u64 kPrefetchBytes = kKiB;

// Signals are the process's, so one thread gathers at a time.
std::mutex turn;
std::atomic<pthread_t> gatherer;
sigjmp_buf escape;
struct sigaction earlier;

[[maybe_unused]] const int no_fork_meanwhile =
    pthread_atfork([] { turn.lock(); }, [] { turn.unlock(); }, [] { turn.unlock(); });

void on_bus_error(int, siginfo_t* info, void*) {
  bool is_fault = info->si_code > 0;
  if (is_fault && pthread_equal(pthread_self(), gatherer)) siglongjmp(escape, 1);
  // Someone else's. A fault comes again when this returns.
  sigaction(SIGBUS, &earlier, nullptr);
  if (!is_fault) raise(SIGBUS);
}

bool copy(std::span<const Range> ranges) {
  for (u64 i = 0; i < ranges.size(); ++i) {
    if (i + kRangesAhead < ranges.size()) {
      const Range& coming = ranges[i + kRangesAhead];
      prefetch(coming.from, std::min(coming.size, kPrefetchBytes));
    }
    const Range& range = ranges[i];
    std::memcpy(range.to, range.from, range.size);
    if (u32(xxh3(range.to, range.size)) != range.checksum) return false;
  }
  return true;
}

}  // namespace

bool gather(std::span<const Range> ranges) {
  std::lock_guard held(turn);
  struct sigaction ours{}, found{};
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_NODEFER;
  gatherer = pthread_self();
  sigaction(SIGBUS, &ours, &earlier);
  volatile bool is_whole = false;
  if (sigsetjmp(escape, 0) == 0) is_whole = copy(ranges);
  sigaction(SIGBUS, &earlier, &found);
  // Another thread has put in a handler meanwhile, which must stay.
  if (found.sa_sigaction != on_bus_error) sigaction(SIGBUS, &found, nullptr);
  gatherer = pthread_t{};
  return is_whole;
}

}  // namespace tensorway
