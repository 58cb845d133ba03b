// One worker's connections to its peers, and the transfers on them. Only that worker's thread comes here.
//
// An endpoint to a process of this host has a UCP worker of its own at each end: inbound.h says why. The others share
// one. Closing an endpoint over TCP leaves its socket open, so that worker is replaced from time to time.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "ucx/context.h"
#include "ucx/sockets.h"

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
  Endpoints(const Context& context, SocketSet& sockets, u64 timeout_ns);

  // A write is not done until a later poll().
  void start(Transfer transfer);
  // Flushes the new writes, reports what has finished, and closes what has failed. Call it after any progress.
  void poll();
  // Their transfers fail with UCS_ERR_CANCELED.
  void close(const std::string& peer);
  void close_all();
  // Destroys the UCP workers, and fails any transfer that is still on them.
  void abandon();

  // Those that need progress.
  const std::vector<std::shared_ptr<ucp_worker>>& workers() const { return workers_; }

  bool busy() const { return !busy_.empty() || stale_sockets_ > open_.size(); }
  bool has_events() const { return has_events_; }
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
  struct Operation {
    Transfer transfer;
    Endpoint* endpoint;
    u64 ticket;
    Key key;
    u64 requests = 0;      // that hold its memory
    u64 unanswered = 1;    // messages, or its flush
    u64 flushed_with = 0;  // the last ticket that its flush waits for
    std::vector<Part> parts;
    ucs_status_t refusal = UCS_OK;  // a fault of its own, which leaves the endpoint open
  };
  struct Endpoint {
    Endpoints* owner;
    std::pair<std::string, std::string> name;  // peer and worker
    std::shared_ptr<ucp_worker> worker;
    std::unique_ptr<Socket> socket;  // to a process of this host
    ucp_ep_h handle = nullptr;       // null until that process has sent its address, and once it is being closed
    ucs_status_t fault = UCS_OK;
    std::map<std::string, Key> keys;
    std::list<Operation> operations;  // oldest first
    std::vector<u64> unflushed;       // tickets
    u64 progress_at = 0;
    void* closing = nullptr;
    bool on_tcp = false, on_shm = false, on_rdma = false;
    bool connected = false, listed_busy = false, hung_up = false;
    bool retiring = false;  // takes no new transfers, and closes after its last
  };

  std::shared_ptr<Endpoint> find(const Target& target);
  void connect(Endpoint& endpoint, const char* address);
  void on_socket(Endpoint& endpoint);
  void issue(Operation& operation);
  // Whether it still needs polling.
  bool poll(Endpoint& endpoint, u64 now);
  void wake(Endpoint& endpoint, ucs_status_t fault);
  void close(Endpoint& endpoint);
  void replace_worker();
  static std::vector<std::string> lanes(const Endpoint& endpoint);
  std::shared_ptr<ucp_worker> add_worker();

  // In requests.cpp.
  void issue_one_sided(Operation& operation);
  void issue_messages(Operation& operation, u64 region);
  void flush(Endpoint& endpoint);
  void await_answers(Operation& operation, u64 answers);
  void count(Operation& operation, void* request);
  static ucs_status_t on_answer(void* self, const void* header, size_t header_bytes, void* data, size_t size,
                                const ucp_am_recv_param_t* message);
  static ucp_request_param_t param_for(Operation& operation, bool cuda);
  static void note_progress(Operation& operation, ucs_status_t status);

  const Context& context_;
  SocketSet& sockets_;
  const u64 timeout_ns_;
  std::vector<std::shared_ptr<ucp_worker>> workers_;
  std::shared_ptr<ucp_worker> current_;  // for new endpoints; made on demand
  u64 stale_sockets_ = 0;                // on the current worker
  std::map<std::pair<std::string, std::string>, std::shared_ptr<Endpoint>> open_;
  std::list<std::shared_ptr<Endpoint>> busy_;   // with transfers, or failed, or being closed
  std::map<u64, Operation*> awaiting_answers_;  // by ticket
  bool has_events_ = false;
  u64 transfers_ = 0, replaced_at_ = 0;
};

}  // namespace tensorway::ucx
