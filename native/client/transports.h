// How values travel. wire/protocol.h gives the exchange of each transport.
#pragma once

#include "client/connection.h"
#include "client/staging.h"
#include "wire/streams.h"

namespace tensorway {

// Values are copied to and from the node's memory file.
class ShmConnection : public Connection {
 public:
  ShmConnection(Terms terms, std::shared_ptr<const MemoryFile> file) : Connection(terms), file_(std::move(file)) {}

 private:
  bool send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) override;
  void window_answered(const FrameHeader& reply) override;
  void read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) override;

  const std::shared_ptr<const MemoryFile> file_;
  Grant grant_{};
  u64 window_started_ns_ = 0;
};

// Values follow their frames on the socket, and large ones on its further streams too.
class TcpConnection : public Connection {
 public:
  using Connection::Connection;

  // Whether this batch is large enough to gain from more streams, or an earlier get has turned out to be.
  bool could_use_streams(const Batch& batch) const {
    return has_read_much_ || records_bytes(batch.items) >= kStripeFromBytes;
  }
  void add_streams(std::span<const int> fds) { streams_.add(fds); }

 protected:
  // Returns the spans that are still to come over the socket.
  virtual std::vector<Span> fetch(const FrameHeader&, std::vector<Span> spans, std::span<u32>) { return spans; }

 private:
  bool send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) override;
  // Otherwise each window would cost a round trip.
  bool is_pipelined() const override { return true; }
  void check_alive() const override;
  void read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) override;

  Streams streams_{socket_};
  bool has_read_much_ = false;
};

// Frames stay on the socket, and each end reads the values from the other's memory.
class UcxConnection : public TcpConnection {
 public:
  // Fails if the node's memory cannot be read.
  UcxConnection(Terms terms, std::shared_ptr<RemoteMemory> node);

 private:
  bool send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) override;
  bool is_pipelined() const override { return false; }
  std::vector<Span> fetch(const FrameHeader& reply, std::vector<Span> spans, std::span<u32> sums) override;

  Staging staging_;
};

}  // namespace tensorway
