#include "store/liveness.h"

#include <sys/syscall.h>
#include <unistd.h>

namespace tensorway {

LivenessOwner::LivenessOwner(Liveness& liveness)
    : head_{{&entry_}, long(u64(&liveness.futex) - u64(&entry_)), nullptr}, entry_{&head_.list} {
  liveness.futex = 0;
  ++liveness.starts;
  thread_ = std::thread([this, &liveness] {
    // Where the kernel refuses, the word stays zero, and readers poll the socket instead.
    if (syscall(SYS_set_robust_list, &head_, sizeof head_) == 0) liveness.futex = syscall(SYS_gettid);
    started_ = true, started_.notify_one();
    stopped_.wait(false);
  });
  started_.wait(false);
}

LivenessOwner::~LivenessOwner() {
  stopped_ = true, stopped_.notify_one();
  thread_.join();
}

}  // namespace tensorway
