// The node's end of one authenticated connection, run by that connection's thread.
#pragma once

#include "wire/protocol.h"
#include "wire/remote_memory.h"

namespace tensorway {

class Session {
 public:
  // `writer` is open in `store`. A client that stops in the middle of a frame is dropped after `timeout_ns`.
  Session(Store& store, int fd, u32 writer, Transport via, u64 timeout_ns)
      : store_(store), socket_(Socket::kNode, fd, timeout_ns), fd_(fd), writer_(writer), via_(via) {}

  // Answers requests until the client closes, or until a control message, which it returns.
  std::optional<std::string> serve();
  void reply_control(std::string body);
  // From now on values travel over UCX. Fails if the client's memory cannot be read.
  void use_ucx(std::shared_ptr<RemoteMemory> client);

 private:
  void answer(const Frame& request);
  void send_values(const FrameHeader& request, std::span<Item> items);
  void receive_values(std::span<Item> items, PutTerms terms, u64 patience_ns);
  void read_slots(std::span<const Item> items, std::vector<Span> to, std::span<u32> sums);
  void read_client(std::span<const RemoteMemory::Move> moves);

  Store& store_;
  Socket socket_;
  const int fd_;
  const u32 writer_;
  Transport via_;
  bool found_no_room_ = false;  // for the last put
  std::shared_ptr<RemoteMemory> client_;
};

}  // namespace tensorway
