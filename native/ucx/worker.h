// A progress thread, which sleeps while there is nothing to do. Every method is thread-safe.
//
// The UCP workers that peers connect to are never those of its own endpoints. On a single one UCX would pair
// our endpoint to a peer with the peer's endpoint to us, and closing either would fail the other's transfers.
#pragma once

#include <future>
#include <mutex>

#include "ucx/endpoints.h"
#include "ucx/inbound.h"

namespace tensorway::ucx {

class Worker {
 public:
  using Task = std::function<void(Endpoints&, Inbound&)>;

  // The thread shares the worker until it ends.
  static std::shared_ptr<Worker> launch(std::shared_ptr<Context> context, u64 timeout_ns);
  Worker(std::shared_ptr<Context> context, u64 timeout_ns);
  ~Worker();

  // Runs the task on the thread, in order. False if the worker has been stopped.
  bool post(Task task);
  // After stop() it fails with UCS_ERR_CANCELED.
  void start(Transfer transfer);
  // Fails every transfer, and ends the thread.
  void stop();
  // Whether the thread has ended, so that UCX touches no memory on this worker's behalf any more.
  bool wait_until_stopped(u64 ns) const;

 private:
  void run();
  bool progress();
  bool run_tasks();
  // False if UCX has work that no event would announce.
  bool sleep();

  const std::shared_ptr<Context> context_;
  SocketSet sockets_;
  Inbound inbound_;
  Endpoints endpoints_;
  int wakeup_fd_;
  u64 sockets_due_at_ = 0;
  std::mutex mutex_;
  std::vector<Task> tasks_;
  std::atomic<bool> has_tasks_ = false, stopping_ = false;
  std::shared_future<void> stopped_;
};

}  // namespace tensorway::ucx
