// Named steps at which the fault campaign kills the node. They are nothing unless CMake's TENSORWAY_FAULT_POINTS is on.
#pragma once

#ifdef TENSORWAY_FAULT_POINTS
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <string_view>
#endif

namespace tensorway {

#ifdef TENSORWAY_FAULT_POINTS
// With TENSORWAY_KILL_AT=NAME:COUNT, the process dies when it comes to that step for the COUNTth time.
inline void fault_point(std::string_view name) {
  static const std::string_view armed = std::getenv("TENSORWAY_KILL_AT") ?: "";
  static std::atomic<long> passes;
  if (!armed.starts_with(name) || !armed.substr(name.size()).starts_with(':')) return;
  if (++passes == std::atol(armed.data() + name.size() + 1)) std::raise(SIGKILL);
}
#else
constexpr void fault_point(const char*) {}
#endif

}  // namespace tensorway
