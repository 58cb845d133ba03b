// The node's end of one authenticated connection, run by that connection's thread.
#pragma once

#include <set>

#include "wire/protocol.h"
#include "wire/remote_memory.h"
#include "wire/streams.h"

namespace tensorway {

// What a scoped token opens.
struct Scope {
  std::set<std::string, std::less<>> namespaces;
  bool is_read_only;
};

class Session {
 public:
  // `writer` is open in `store`. A client that stops in the middle of a frame is dropped after `timeout_ns`.
  Session(CacheStore& store, int fd, u32 writer, Transport via, u64 timeout_ns)
      : store_(store), socket_(Socket::kNode, fd, timeout_ns), fd_(fd), writer_(writer), via_(via) {}

  // From now on, a request outside the scope fails with EACCES. For a connection over TCP.
  void confine(Scope scope) { scope_ = std::move(scope); }
  // Answers requests until the client closes, or until a control message, which it returns.
  std::optional<std::string> serve();
  void reply_control(std::string body);
  // Adds what the client reports of its calls to several nodes to this node's counters.
  void tally(std::string_view space, u64 misses, u64 prefix_keys, u64 prefix_hits, u64 further_hits);
  // From now on values travel over UCX. Fails if the client's memory cannot be read.
  void use_ucx(std::shared_ptr<RemoteMemory> client);
  void add_streams(std::span<const int> fds) { streams_.add(fds); }

 private:
  void answer(const Frame& request);
  void check_scope(Op op, std::span<const Item> items) const;
  void send_values(const FrameHeader& request, std::span<Item> items);
  void receive_values(std::span<Item> items, PutTerms terms, u64 max_wait_ns, bool striped);
  void read_slots(std::span<const Item> items, std::vector<Span> to, std::span<u32> sums);
  void read_client(std::span<const RemoteMemory::Move> moves);

  CacheStore& store_;
  Socket socket_;
  Streams streams_{socket_};
  const int fd_;
  const u32 writer_;
  Transport via_;
  bool found_no_room_ = false;  // for the last put
  std::shared_ptr<RemoteMemory> client_;
  std::optional<Scope> scope_;
};

}  // namespace tensorway
