// One worker's connections to its peers, and the transfers on them. Only that worker's thread comes here.
//
// Closing an endpoint does not free all of it. Over shared memory the peer keeps its half, so it is sent a goodbye.
// Over TCP the socket stays open as long as its UCP worker, so that worker is replaced from time to time.
// It is also replaced when a transfer over shared memory fails: all peers there answer into one queue, and one that
// dies as it writes blocks that queue for good.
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
  Endpoints(const Context& context, u64 timeout_ns);

  // A write is not done until a later tend().
  void start(Transfer transfer);
  // Flushes the new writes, reports what has finished, and closes what has failed. Call it after any progress.
  void tend();
  // Their transfers fail with UCS_ERR_CANCELED.
  void close(const std::string& peer);
  void close_all();
  // Destroys the UCP workers, and fails any transfer that is still on them.
  void abandon();

  // Those that need progress.
  const std::vector<std::shared_ptr<ucp_worker>>& workers() const { return workers_; }

  bool busy() const { return !busy_.empty() || stale_sockets_ > open_.size(); }
  bool has_news() const { return has_news_; }
  Stats stats() const;
  std::vector<std::string> lanes(const std::string& peer) const;

 private:
  using Key = std::shared_ptr<ucp_rkey>;
  struct Endpoint;
  // One message's range at the peer.
  struct Part {
    u64 remote, size;
    bool cuda;
    std::vector<ucp_dt_iov_t> local;
  };
  struct Flight {
    Transfer transfer;
    Endpoint* endpoint;
    Key key;
    u64 ticket;
    u64 requests = 0;      // that hold its memory
    u64 unanswered = 0;    // messages, or its flush
    u64 flushed_with = 0;  // the last ticket that its flush waits for
    std::vector<Part> parts;
    bool refused = false;
  };
  struct Endpoint {
    Endpoints* owner;
    std::shared_ptr<ucp_worker> worker;
    std::pair<std::string, std::string> name;  // peer and worker
    ucp_ep_h handle;                           // null once it is being closed
    ucs_status_t fault = UCS_OK;
    std::map<std::string, Key> keys;
    std::list<Flight> flights;   // oldest first
    std::vector<u64> unflushed;  // tickets
    u64 progress_at = 0;
    void* closing = nullptr;
    bool on_tcp = false, on_shm = false, on_rdma = false;
    bool connected = false, listed_busy = false;
    bool retiring = false;  // takes no new transfers, and closes after its last
  };

  ucs_status_t find(const Target& target, std::shared_ptr<Endpoint>& found, Key& key);
  // Whether it still needs tending.
  bool tend(Endpoint& endpoint, u64 now);
  void wake(Endpoint& endpoint, ucs_status_t fault);
  void close(Endpoint& endpoint);
  void replace_worker();
  static std::vector<std::string> lanes(const Endpoint& endpoint);
  void add_worker();

  // In requests.cpp.
  void issue_one_sided(Flight& flight);
  void issue_messages(Flight& flight, u64 region);
  void flush(Endpoint& endpoint);
  void await_answers(Flight& flight, u64 answers);
  void count(Flight& flight, void* request);
  static ucs_status_t on_answer(void* self, const void* header, size_t header_bytes, void* data, size_t size,
                                const ucp_am_recv_param_t* message);
  static ucp_request_param_t param_for(Flight& flight, bool cuda);
  static void note_progress(Flight& flight, ucs_status_t status);

  const Context& context_;
  const u64 timeout_ns_;
  std::vector<std::shared_ptr<ucp_worker>> workers_;
  std::shared_ptr<ucp_worker> current_;  // for new endpoints; made on demand
  u64 stale_sockets_ = 0;                // on the current worker
  bool may_be_jammed_ = false;           // likewise
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Endpoint>> open_;
  std::list<std::shared_ptr<Endpoint>> busy_;  // with transfers, or failed, or being closed
  std::map<u64, Flight*> awaiting_answers_;    // by ticket
  bool has_news_ = false;
  u64 transfers_ = 0, replaced_at_ = 0;
};

}  // namespace tensorway::ucx
