// Tells a reader whether the file's node still runs, with no system call.
//
// A thread of the node owns a robust futex in the file, which the kernel marks when that thread ends, however that
// happens. It registers the futex itself, so nothing depends on how a C library lays out its mutexes.
#pragma once

#include <linux/futex.h>

#include <atomic>
#include <thread>

#include "base.h"

namespace tensorway {

struct Liveness {
  std::atomic<u64> starts;  // how many nodes have served from the file
  std::atomic<u32> futex;

  // Differs for each node that has had the file. Zero if none is known to have it now.
  u64 generation() const {
    u32 owner = futex.load();
    return (owner & FUTEX_TID_MASK) && !(owner & FUTEX_OWNER_DIED) ? starts.load() : 0;
  }
};

// The node is alive for as long as this is. The file must stay mapped until then.
class LivenessOwner {
 public:
  explicit LivenessOwner(Liveness& liveness);
  ~LivenessOwner();

 private:
  robust_list_head head_;
  robust_list entry_;
  std::atomic<bool> started_ = false, stopped_ = false;
  std::thread thread_;
};

}  // namespace tensorway
