// The client's end of one authenticated connection, for one thread at a time.
//
// After any exception but Moved it must be discarded. ESTALE means that the node had gone before anything was sent.
#pragma once

#include "client/reader.h"
#include "client/staging.h"

namespace tensorway {

class Connection : public Reader {
 public:
  // With a `file`, values go through shared memory.
  Connection(int fd, std::shared_ptr<const MemoryFile> file, u64 max_value_bytes, u64 timeout_ns, void (*interrupt)());

  // From now on values travel over UCX. Fails if the node's memory cannot be read.
  void use_ucx(std::shared_ptr<RemoteMemory> node);

  // Where a batch is put in several ranges, the last range goes first.
  void put(Batch& batch, u32 begin, u32 end, u64 ttl_ns);
  void remove(Batch& batch);
  // Has the node check each kDamaged item, which becomes kMiss, or kUnavailable if the node's copy is good.
  void report_damage(Batch& batch);
  std::string control(std::string message);

 private:
  struct PutPlan {
    u64 ttl_ns;
    bool can_all_stay;  // a batch that cannot has no claim on the space of leased values
  };

  bool reaches_disk() const override { return true; }
  void look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) override;
  void read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) override;
  std::vector<std::vector<Item>> plan_windows(Batch& batch, u32 begin, u32 end) const;
  FrameHeader put_header(const Batch& batch, PutPlan plan, u64 unanswered_keys) const;
  static void record_put(Batch& batch, std::span<const Item> window);
  void put_shared(Batch& batch, std::span<Item> window, FrameHeader header, u64 next_bytes);
  void put_streamed(Batch& batch, std::span<std::vector<Item>> windows, PutPlan plan);
  void put_staged(Batch& batch, std::span<Item> window, FrameHeader header);
  FrameHeader exchange(FrameHeader header, std::span<Item> items, Batch& batch);
  FrameHeader receive_reply(Op op, std::span<Item> items, Batch& batch);

  Socket socket_;
  const std::shared_ptr<const MemoryFile> file_;
  const u64 max_value_bytes_;
  void (*const interrupt_)();
  Grant grant_{};
  std::optional<Staging> staging_;
};

}  // namespace tensorway
