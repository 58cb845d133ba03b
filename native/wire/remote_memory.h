// A peer's memory, read one-sidedly. The UCX module implements this, so that the cache links no UCX.
//
// The cache only ever reads. The side that owns a destination can then stop a transfer by itself, and no late write
// from a peer has to be fenced off.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base.h"

namespace tensorway {

// For one thread and one read at a time. Destroying it cancels the read.
class RemoteMemory {
 public:
  // Between the two modules, a std::shared_ptr to this travels in a capsule of this name.
  static constexpr const char* kCapsule = "tensorway.RemoteMemory";

  struct Move {
    u8* to;      // in local()
    u64 offset;  // in the peer's region
    u64 size;
  };

  virtual ~RemoteMemory() = default;
  // The region of this process that the peer reads, and where reads land.
  virtual Span local() const = 0;
  // Fails with EPROTO if a move is outside either region. With no moves, it only proves that the peer can be read.
  virtual void start(std::span<const Move> moves) = 0;
  // False while bytes may still land. Throws if the read failed, and then none will.
  virtual bool wait(u64 ns) = 0;
  // Makes the read fail soon.
  virtual void cancel() = 0;
};

// A client stages values in two such slots, so that it copies one while the other travels.
constexpr u64 kSlotBytes = 2 * kMiB;

// Cuts a list of spans into runs of a given size.
class SpanCursor {
 public:
  explicit SpanCursor(std::vector<Span> spans) : spans_(std::move(spans)) {}
  bool done() const { return next_ == spans_.size(); }

  std::vector<Span> take(u64 bytes) {
    std::vector<Span> run;
    while (bytes > 0 && !done()) {
      Span& span = spans_[next_];
      u64 size = std::min(bytes, span.size);
      run.push_back({span.data, size, span.item});
      span.data += size, span.size -= size, bytes -= size;
      next_ += span.size == 0;
    }
    return run;
  }

 private:
  std::vector<Span> spans_;
  u64 next_ = 0;
};

}  // namespace tensorway
