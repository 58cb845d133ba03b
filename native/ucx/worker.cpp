#include "ucx/worker.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

namespace tensorway::ucx {
namespace {

// About what a sleep and a wake-up cost, so a stream of messages never pays for one.
constexpr u64 kSpinNs = 20'000;
// How often deadlines are checked while there are transfers.
constexpr int kPollMilliseconds = 20;
// How often the sockets are checked while it is too busy to sleep.
constexpr u64 kSocketsNs = kMillisecond;
constexpr u64 kCloseNs = 2 * kSecond;

}  // namespace

std::shared_ptr<Worker> Worker::launch(std::shared_ptr<Context> context, u64 timeout_ns) {
  auto worker = std::make_shared<Worker>(std::move(context), timeout_ns);
  std::promise<void> ended;
  worker->stopped_ = ended.get_future();
  std::thread([worker, ended = std::move(ended)]() mutable {
    // A send to a dead peer must not end a program that has SIGPIPE at its default.
    sigset_t pipe;
    sigemptyset(&pipe), sigaddset(&pipe, SIGPIPE), pthread_sigmask(SIG_BLOCK, &pipe, nullptr);
    pthread_setname_np(pthread_self(), "tensorway-ucx");
    worker->run();
    worker.reset();
    ended.set_value();
  }).detach();
  return worker;
}

Worker::Worker(std::shared_ptr<Context> context, u64 timeout_ns)
    : context_(std::move(context)), inbound_(*context_, sockets_), endpoints_(*context_, sockets_, timeout_ns) {
  if ((wakeup_fd_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) fail(errno, "creating a worker");
}

Worker::~Worker() { close(wakeup_fd_); }

bool Worker::post(Task task) {
  if (is_inherited(context_->owner)) return false;
  std::unique_lock lock(mutex_);
  if (stopping_) return false;
  tasks_.push_back(std::move(task));
  bool was_woken = has_tasks_.exchange(true);
  lock.unlock();
  if (!was_woken) eventfd_write(wakeup_fd_, 1);
  return true;
}

void Worker::start(Transfer transfer) {
  auto shared = std::make_shared<Transfer>(std::move(transfer));
  if (!post([shared](Endpoints& endpoints, Inbound&) { endpoints.start(std::move(*shared)); }))
    shared->done(UCS_ERR_CANCELED);
}

void Worker::stop() {
  std::lock_guard lock(mutex_);
  stopping_ = true;
  eventfd_write(wakeup_fd_, 1);
}

bool Worker::wait_until_stopped(u64 ns) const {
  return stopped_.wait_for(std::chrono::nanoseconds(ns)) == std::future_status::ready;
}

void Worker::run() {
  for (u64 active_at = 0; !stopping_;) {
    bool active = run_tasks();
    active |= progress();
    // Progress can finish a request and still return zero.
    active |= endpoints_.has_events();
    endpoints_.poll();
    u64 now = steady_ns();
    if (now >= sockets_due_at_) active |= sockets_.dispatch(), sockets_due_at_ = now + kSocketsNs;
    if (active || endpoints_.has_events()) {
      active_at = now;
    } else if (now - active_at < kSpinNs) {
      spin_pause();  // A yield would cost a whole time slice on a busy host.
    } else if (!sleep() && now - active_at > 2 * kSpinNs) {
      // The peer's queue is full. It may need this core to empty it, or be stopped for as long as it likes.
      std::this_thread::sleep_for(std::chrono::nanoseconds(std::min((now - active_at) / 8, 2 * kMillisecond)));
    }
  }

  run_tasks();
  endpoints_.close_all();
  for (u64 deadline = steady_ns() + kCloseNs; endpoints_.busy() && steady_ns() < deadline; endpoints_.poll()) {
    progress();
  }
  endpoints_.abandon();
  inbound_.close();
}

bool Worker::progress() {
  unsigned events = 0;
  inbound_.for_each_worker([&](ucp_worker_h worker) { events += ucp_worker_progress(worker); });
  for (const auto& outbound : endpoints_.workers()) events += ucp_worker_progress(outbound.get());
  return events > 0;
}

bool Worker::run_tasks() {
  if (!has_tasks_) return false;
  std::vector<Task> tasks;
  {
    std::lock_guard lock(mutex_);
    tasks.swap(tasks_);
    has_tasks_ = false;
  }
  for (Task& task : tasks) task(endpoints_, inbound_);
  return true;
}

bool Worker::sleep() {
  std::vector<pollfd> watched{{wakeup_fd_, POLLIN}, {sockets_.fd, POLLIN}};
  bool armed = true;
  auto watch = [&](ucp_worker_h worker) {
    pollfd& events = watched.emplace_back(-1, POLLIN);
    armed = armed && ucp_worker_get_efd(worker, &events.fd) == UCS_OK && ucp_worker_arm(worker) == UCS_OK;
  };
  inbound_.for_each_worker(watch);
  for (const auto& outbound : endpoints_.workers()) watch(outbound.get());
  if (!armed) return false;
  ::poll(watched.data(), watched.size(), endpoints_.busy() ? kPollMilliseconds : -1);
  if (eventfd_t count; watched[0].revents) eventfd_read(wakeup_fd_, &count);
  if (watched[1].revents) sockets_due_at_ = 0;
  return true;
}

}  // namespace tensorway::ucx
