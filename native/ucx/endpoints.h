// One worker's connections to its peers, and the transfers on them. Only that worker's thread comes here.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "ucx/context.h"

namespace tensorway::ucx {

// UCX parses `worker` and `key` with no bounds, so they must be exactly what a peer's UCX gave.
struct Target {
  std::string peer, worker, key;
};

struct Piece {
  u8* local;
  u64 remote;
  u64 size;
  bool cuda;
  std::shared_ptr<Region> region;  // that holds `local`, if one does
};

struct Transfer {
  std::shared_ptr<const Target> target;
  bool is_read;
  std::vector<Piece> pieces;
  // Called once, when UCX has let go of the pieces. UCS_OK means that every byte is in place.
  std::function<void(ucs_status_t)> done;
};

class Endpoints {
 public:
  struct Stats {
    u64 transfers, endpoints, keys;
  };

  // An endpoint whose oldest transfer makes no progress for `timeout_ns` is closed.
  Endpoints(ucp_worker_h worker, u64 timeout_ns) : worker_(worker), timeout_ns_(timeout_ns) {}

  // A write is not done until a later tend().
  void start(Transfer transfer);
  // Flushes the new writes, reports what has finished, and closes what has failed. Call it after any progress.
  void tend();
  // Their transfers fail with UCS_ERR_CANCELED.
  void close(const std::string& peer);
  void close_all();
  // For when the worker has been destroyed with transfers still on it.
  void abandon();

  bool busy() const { return !busy_.empty(); }
  bool has_news() const { return has_news_; }
  Stats stats() const;
  std::vector<std::string> lanes(const std::string& peer) const;

 private:
  using Key = std::shared_ptr<ucp_rkey>;
  struct Endpoint;
  struct Flight {
    Transfer transfer;
    Endpoint* endpoint;
    Key key;
    u64 requests = 0;
    ucs_status_t status = UCS_OK;
  };
  struct Endpoint {
    Endpoints* owner;
    std::pair<std::string, std::string> name;  // peer and worker
    ucp_ep_h handle;                           // null once it is being closed
    ucs_status_t fault = UCS_OK;
    std::map<std::string, Key> keys;
    std::list<Flight> flights;  // oldest first
    std::vector<Flight*> unflushed;
    u64 progress_at = 0;
    void* closing = nullptr;
    bool listed_busy = false;
  };

  ucs_status_t find(const Target& target, std::shared_ptr<Endpoint>& found, Key& key);
  void issue(Flight& flight, const Piece& piece);
  void flush(Endpoint& endpoint);
  // Whether it still needs tending.
  bool tend(Endpoint& endpoint, u64 now);
  void wake(Endpoint& endpoint, ucs_status_t fault);
  static void complete(Flight& flight, ucs_status_t status);

  const ucp_worker_h worker_;
  const u64 timeout_ns_;
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Endpoint>> open_;
  std::list<std::shared_ptr<Endpoint>> busy_;  // with transfers, or failed, or being closed
  bool has_news_ = false;
  u64 transfers_ = 0;
};

}  // namespace tensorway::ucx
