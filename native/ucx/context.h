// A UCP context, and memory that is registered with it.
#pragma once

#include <ucp/api/ucp.h>

#include <map>
#include <memory>
#include <string>

#include "base.h"

namespace tensorway::ucx {

// Throws std::runtime_error, with UCX's words for the status.
void check(ucs_status_t status, const char* what);
// UCX's objects must be neither used nor destroyed in a forked child: either breaks the parent.
bool is_inherited(pid_t owner);
// What the environment and UCX's configuration files ask for, as lines of NAME=VALUE.
std::string configuration();

class Context {
 public:
  explicit Context(const std::map<std::string, std::string>& settings);
  ~Context();
  Context(const Context&) = delete;

  std::string describe() const;
  bool has_cuda() const;

  const pid_t owner;
  ucp_context_h handle;
};

class Region {
 public:
  // Peers may read it, and if it is `writable` write to it. With no `data`, it is new memory of its own.
  Region(std::shared_ptr<Context> context, u8* data, u64 size, bool cuda, bool writable);
  ~Region();
  Region(const Region&) = delete;

  bool holds(const u8* start, u64 bytes) const {
    return start >= data && bytes <= size && u64(start - data) <= size - bytes;
  }

  u8* data;
  const u64 size;
  ucp_mem_h handle = nullptr;
  std::string key;

 private:
  const std::shared_ptr<Context> context_;
  std::shared_ptr<void> own_memory_;
};

}  // namespace tensorway::ucx
