// The client's side of values over UCX. They pass through memory of the library's own, so that nothing can touch the
// caller's buffers once a call has returned.
#pragma once

#include "wire/protocol.h"
#include "wire/remote_memory.h"

namespace tensorway {

class Staging {
 public:
  Staging(std::shared_ptr<RemoteMemory> node, u64 timeout_ns, void (*interrupt)());

  // Fills `to` from these places in the node's memory. sums[item] is extended with that item's bytes.
  void fetch(std::span<const WireExtent> from, std::vector<Span> to, std::span<u32> sums);
  // Copies the next slot's worth of `from` to where the node will read it.
  void fill_slot(u64 number, SpanCursor& from, std::span<u32> sums);
  // Proves that the node's memory can be read.
  void probe();

 private:
  u8* slot(u64 number) const { return node_->local().data + number % 2 * kSlotBytes; }
  void wait();

  const std::shared_ptr<RemoteMemory> node_;
  const u64 timeout_ns_;
  void (*const interrupt_)();
};

}  // namespace tensorway
