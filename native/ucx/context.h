// A UCP context, and memory that is registered with it.
#pragma once

#include <ucp/api/ucp.h>

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>

#include "base.h"

namespace tensorway::ucx {

// Throws std::runtime_error, with UCX's words for the status.
void check(ucs_status_t status, const char* what);
// UCX's objects must be neither used nor destroyed in a forked child: either breaks the parent.
bool is_inherited(pid_t owner);
u64 random_id();
// What the environment and UCX's configuration files ask for, as lines of NAME=VALUE.
std::string configuration();

class Region;

// The regions that peers may reach through our own messages, by id.
class Directory {
 public:
  void add(u64 id, const Region* region) {
    std::lock_guard lock(mutex_);
    regions_.emplace(id, region);
  }
  // Waits for any visit to it.
  void remove(u64 id) {
    std::lock_guard lock(mutex_);
    regions_.erase(id);
  }
  template <class Visit>
  void visit(u64 id, Visit visit) {
    std::shared_lock lock(mutex_);
    if (auto place = regions_.find(id); place != regions_.end()) visit(*place->second);
  }

 private:
  std::shared_mutex mutex_;
  std::map<u64, const Region*> regions_;
};

class Context {
 public:
  explicit Context(const std::map<std::string, std::string>& settings);
  ~Context();
  Context(const Context&) = delete;

  std::string describe() const;
  bool has_cuda() const;

  // For one thread at a time.
  std::shared_ptr<ucp_worker> create_worker() const;

  const pid_t owner;
  ucp_context_h handle;
  bool has_shared_memory;
  Directory regions;
};

class Region {
 public:
  // The start of a key. UCX's own follows.
  struct Label {
    u64 id, cuda;
  };

  // Peers may read it, and if it is `writable` write to it. With no `data`, it is new memory of its own.
  Region(std::shared_ptr<Context> context, u8* data, u64 size, bool cuda, bool writable);
  ~Region();
  Region(const Region&) = delete;

  bool holds(const u8* start, u64 bytes) const {
    return start >= data && bytes <= size && u64(start - data) <= size - bytes;
  }

  // From now on our own messages do not reach it.
  void withdraw() { context_->regions.remove(id_); }

  u8* data;
  const u64 size;
  const bool cuda, writable;
  ucp_mem_h handle = nullptr;
  std::string key;

 private:
  const std::shared_ptr<Context> context_;
  const u64 id_;
  std::shared_ptr<void> own_memory_;
};

}  // namespace tensorway::ucx
