#include "copy/helpers.h"

#include <pthread.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace tensorway {
namespace {

struct Job {
  const std::function<void(u64)>& task;
  const u64 count;
  std::atomic<u64> next{0};

  void work() {
    for (u64 i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) task(i);
  }
};

struct Pool {
  std::mutex owner;
  u64 started = 0;
  std::atomic<Job*> job{nullptr};
  std::atomic<u32> posted{0};
  std::atomic<u32> working{0};
};

std::atomic<u32> thread_limit{1};
// Never destroyed, since its threads never end.
Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);

void* help(void*) {
  sigset_t all;
  sigfillset(&all);
  for (int fault : {SIGSEGV, SIGBUS}) sigdelset(&all, fault);  // or a bad buffer would bypass faulthandler
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  pthread_setname_np(pthread_self(), "tensorway-copy");
  for (;;) {
    u32 seen = pool->posted.load();
    // Counted before the job is loaded, so that its owner cannot leave while this thread holds it.
    pool->working.fetch_add(1);
    if (Job* job = pool->job.load()) job->work();
    if (pool->working.fetch_sub(1) == 1) pool->working.notify_one();
    pool->posted.wait(seen);
  }
}

}  // namespace

void set_copy_threads(u32 threads) { thread_limit = std::max(threads, 1u); }
u32 copy_threads() { return thread_limit; }

void share_tasks(u64 count, u64 helpers, const std::function<void(u64)>& task) {
  Job job{task, count};
  helpers = std::min<u64>(helpers, copy_threads() - 1);
  std::unique_lock owner(pool->owner, std::defer_lock);
  if (helpers == 0 || !owner.try_lock()) return job.work();

  pthread_t thread;
  while (pool->started < helpers && pthread_create(&thread, nullptr, help, nullptr) == 0) ++pool->started;
  pool->job.store(&job);
  pool->posted.fetch_add(1);
  while (helpers--) pool->posted.notify_one();
  job.work();
  pool->job.store(nullptr);

  // A helper's last task ends sooner than this thread could sleep and wake.
  u64 spin_until = steady_ns() + 30'000;
  while (u32 working = pool->working.load()) {
    if (steady_ns() >= spin_until) pool->working.wait(working);
    spin_pause();
  }
}

}  // namespace tensorway
