// The client's end of one authenticated connection, for one thread at a time. Requests and replies are the same on
// every transport; a subclass in transports.h says how the values travel.
//
// After any exception but Moved it must be discarded. ESTALE means that the node had gone before anything was sent.
#pragma once

#include "client/reader.h"

namespace tensorway {

class Connection : public Reader {
 public:
  struct Terms {
    int fd;
    u64 max_value_bytes, timeout_ns;
    void (*interrupt)();
  };
  explicit Connection(Terms terms);

  // Where a batch is put in several ranges, the last range goes first.
  void put(Batch& batch, u32 begin, u32 end, u64 ttl_ns);
  void remove(Batch& batch);
  // Has the node check each kDamaged item, which becomes kMiss, or kUnavailable if the node's copy is good.
  void report_damage(Batch& batch);
  std::string control(std::string message);

  // Sends the first request of a call on the whole batch, and does not wait. That same call must come next.
  // False if no reply is due.
  bool send_ahead(Op op, Batch& batch, u64 duration_ns);
  using Reader::check_alive;
  Socket& socket() { return socket_; }

 protected:
  // Sends one window of a put. False if it has settled the items itself, so that no reply follows.
  virtual bool send_window(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes) = 0;
  virtual void window_answered(const FrameHeader&) {}
  // Whether a window may follow another that has not been answered.
  virtual bool is_pipelined() const { return false; }

  static Frame make_request(FrameHeader header, std::span<const Item> items, const Batch& batch);
  FrameHeader exchange(FrameHeader header, std::span<Item> items, Batch& batch);

  Socket socket_;
  const u64 max_value_bytes_;

 private:
  // A put under way.
  struct Put {
    std::vector<std::vector<Item>> windows;
    u64 ttl_ns;
    bool can_all_stay;  // a batch that cannot has no claim on the space of leased values
    u64 sent = 0, answered = 0, unanswered_keys = 0;
  };

  bool reaches_disk() const override { return true; }
  void look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) override;
  Put plan_put(Batch& batch, u32 begin, u32 end, u64 ttl_ns) const;
  std::vector<std::vector<Item>> plan_windows(Batch& batch, u32 begin, u32 end) const;
  void send_windows(Batch& batch, Put& put);
  static void record_window(Batch& batch, Put& put);
  FrameHeader receive_reply(Op op, std::span<Item> items, Batch& batch);

  std::optional<Put> put_ahead_;
  bool request_is_ahead_ = false;
};

}  // namespace tensorway
