// What the sanitizers must be told. In a build without them, all of it is nothing.
#pragma once

#include "base.h"

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/common_interface_defs.h>
#elif defined(__SANITIZE_THREAD__)
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* start, long bytes,
                                        const char* reason);
#endif

namespace tensorway {

// For memory that other processes write too, so that TSan cannot see what orders the accesses.
inline void expect_races([[maybe_unused]] const void* start, [[maybe_unused]] u64 bytes) {
#ifdef __SANITIZE_THREAD__
  AnnotateBenignRaceSized(__FILE__, __LINE__, start, bytes, "shared with other processes");
#endif
}

// Announces the switches between a thread's own stack and one other. Each switch has a call on either side of it.
class StackSwitches {
 public:
#if defined(__SANITIZE_ADDRESS__)
  void entering(const void* stack, u64 bytes) { __sanitizer_start_switch_fiber(&thread_state_, stack, bytes); }
  void entered() { __sanitizer_finish_switch_fiber(own_state_, &thread_stack_, &thread_stack_bytes_); }
  void leaving() { __sanitizer_start_switch_fiber(&own_state_, thread_stack_, thread_stack_bytes_); }
  void left() { __sanitizer_finish_switch_fiber(thread_state_, nullptr, nullptr); }

 private:
  void *thread_state_ = nullptr, *own_state_ = nullptr;
  const void* thread_stack_;
  size_t thread_stack_bytes_;
#else
  // TSan needs no telling: the stacks share one thread, and it only mixes up their frames in a report.
  void entering(const void*, u64) {}
  void entered() {}
  void leaving() {}
  void left() {}
#endif
};

}  // namespace tensorway
