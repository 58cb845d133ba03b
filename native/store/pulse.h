// Tells a reader whether the file's node still runs, with no system call.
//
// The node holds a robust mutex in the file, whose word the kernel marks when its owner dies, however that happens.
// Only the node ever locks it.
#pragma once

#include <linux/futex.h>
#include <pthread.h>

#include <atomic>

#include "base.h"

namespace tensorway {

class Pulse {
 public:
  // The calling thread must outlive the service, and call stop() before the file is unmapped.
  void start() {
    word().store(0);
    ++life_;
#ifdef __GLIBC__
    pthread_mutexattr_t terms;
    pthread_mutexattr_init(&terms);
    pthread_mutexattr_setpshared(&terms, PTHREAD_PROCESS_SHARED);
    // Without robust futexes the word stays zero, and readers poll the socket instead.
    if (pthread_mutexattr_setrobust(&terms, PTHREAD_MUTEX_ROBUST) == 0 && pthread_mutex_init(&mutex_, &terms) == 0) {
      pthread_mutex_lock(&mutex_);
    }
#endif
  }
  void stop() { pthread_mutex_unlock(&mutex_); }

  // Whether any node has ever served from the file.
  bool has_started() const { return life_ != 0; }
  // Differs for each node that has had the file. Zero if none is known to have it now.
  u64 life() const {
    u32 owner = word().load();
    return (owner & FUTEX_TID_MASK) && !(owner & FUTEX_OWNER_DIED) ? life_.load() : 0;
  }

 private:
  // glibc keeps the futex first.
  std::atomic_ref<u32> word() const { return std::atomic_ref(*reinterpret_cast<u32*>(&mutex_)); }

  std::atomic<u64> life_;
  union {
    mutable pthread_mutex_t mutex_;
    u8 room_[56];
  };
};

static_assert(sizeof(Pulse) == kLineBytes);

}  // namespace tensorway
