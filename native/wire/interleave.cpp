#include "wire/interleave.h"

#include <poll.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "sanitizers.h"

namespace tensorway {
namespace {

// Only the pages that are touched take memory.
constexpr u64 kStackBytes = 256 * kKiB;

struct Fiber {
  std::unique_ptr<u8[]> stack{new u8[kStackBytes]};
  ucontext_t context, scheduler;
  const std::function<void(u64)>* task;
  u64 number, wake_at;
  pollfd* watched;  // whose descriptor is negative once it has ended
  std::exception_ptr thrown;
  bool cancelled;
  StackSwitches switches;
};

thread_local Fiber* running = nullptr;
thread_local std::vector<std::unique_ptr<Fiber>> spare;

void run_task() {
  Fiber& fiber = *running;
  fiber.switches.entered();
  try {
    (*fiber.task)(fiber.number);
  } catch (...) {
    fiber.thrown = std::current_exception();
  }
  fiber.watched->fd = -1;
  fiber.switches.leaving();
}

void resume(Fiber& fiber) {
  running = &fiber;
  fiber.switches.entering(fiber.stack.get(), kStackBytes);
  swapcontext(&fiber.scheduler, &fiber.context);
  fiber.switches.left();
  running = nullptr;
}

void start(Fiber& fiber) {
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  fiber.context.uc_link = &fiber.scheduler;
  makecontext(&fiber.context, run_task, 0);
  resume(fiber);
}

int poll_for(pollfd* watched, u64 count, u64 ns) {
  timespec limit{time_t(ns / kSecond), long(ns % kSecond)};
  return ppoll(watched, count, &limit, nullptr);
}

}  // namespace

std::vector<std::exception_ptr> interleave(u64 count, const std::function<void(u64)>& task, void (*interrupt)()) {
  std::vector<pollfd> watched(count);
  std::vector<std::exception_ptr> thrown(count);
  std::vector<std::unique_ptr<Fiber>> fibers(count);
  for (auto& fiber : fibers) {
    if (spare.empty()) spare.emplace_back(new Fiber);
    fiber = std::move(spare.back());
    spare.pop_back();
  }
  for (u64 number = 0; number < count; ++number) {
    Fiber& fiber = *fibers[number];
    fiber.task = &task, fiber.number = number, fiber.watched = &watched[number], fiber.cancelled = false;
    start(fiber);
  }

  std::exception_ptr interruption;
  for (;;) {
    u64 wake_at = ~u64{0}, now = steady_ns();
    for (auto& fiber : fibers) wake_at = fiber->watched->fd < 0 ? wake_at : std::min(wake_at, fiber->wake_at);
    if (wake_at == ~u64{0}) break;
    if (poll_for(watched.data(), count, wake_at - std::min(wake_at, now)) <= 0) {
      try {
        interrupt();
      } catch (...) {
        interruption = std::current_exception();
      }
    }
    for (now = steady_ns(); auto& fiber : fibers) {
      fiber->cancelled = bool(interruption);
      if (fiber->watched->fd >= 0 && (fiber->watched->revents || fiber->wake_at <= now || interruption)) resume(*fiber);
    }
  }
  for (auto& fiber : fibers) {
    thrown[fiber->number] = std::exchange(fiber->thrown, nullptr);
    spare.push_back(std::move(fiber));
  }
  if (interruption) std::rethrow_exception(interruption);
  return thrown;
}

bool is_interleaved() { return running != nullptr; }

bool await_socket(int fd, short event, u64 ns, void (*interrupt)()) {
  pollfd watched{fd, event};
  if (Fiber* fiber = running) {
    *fiber->watched = watched, fiber->wake_at = steady_ns() + ns;
    fiber->switches.leaving();
    swapcontext(&fiber->context, &fiber->scheduler);
    fiber->switches.entered();
    if (fiber->cancelled) fail(EINTR, "the call was interrupted");
    // Another fiber may have had the thread since the poll.
    return fiber->watched->revents || poll_for(&watched, 1, 0) > 0;
  }
  if (poll_for(&watched, 1, ns) > 0) return true;
  if (interrupt) interrupt();
  return false;
}

}  // namespace tensorway
