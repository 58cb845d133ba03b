// The node's end of one authenticated connection, run by that connection's thread.
#pragma once

#include "wire/protocol.h"

namespace tensorway {

class Session {
 public:
  // `writer` is open in `store`. A client that stops in the middle of a frame is dropped after `timeout_ns`.
  Session(Store& store, int fd, u32 writer, Transport via, u64 timeout_ns)
      : store_(store), socket_(fd, timeout_ns), writer_(writer), via_(via) {}

  // Answers requests until the client closes, or until a control message, which it returns.
  std::optional<std::string> serve();
  void reply_control(std::string body);

 private:
  void answer(const Frame& request);
  void send_values(const FrameHeader& request, std::span<Item> items);
  void receive_values(std::span<Item> items, PutTerms terms, u64 patience_ns);

  Store& store_;
  Socket socket_;
  const u32 writer_;
  const Transport via_;
};

}  // namespace tensorway
