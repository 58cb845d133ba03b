#include "client/staging.h"

#include "copy/copy.h"

namespace tensorway {
namespace {

// Values that were put together lie together, with their names between them. One read of it all is cheaper.
constexpr u64 kMaxGapBytes = 512;

struct Load {
  std::vector<RemoteMemory::Move> moves;
  std::vector<Span> landed;
  u64 bytes = 0;
};

// Plans as much as fits the slot, and takes that off `from`.
Load plan_load(std::span<WireExtent>& from, u8* slot) {
  Load load;
  for (u64 used = 0; !from.empty() && used + kMaxGapBytes < kSlotBytes;) {
    WireExtent& extent = from.front();
    u64 gap = load.moves.empty() ? ~u64{0} : extent.offset - (load.moves.back().offset + load.moves.back().size);
    if (gap > kMaxGapBytes) gap = 0, load.moves.push_back({slot + used, extent.offset, 0});
    u64 size = std::min(extent.size, kSlotBytes - used - gap);
    load.moves.back().size += gap + size;
    if (size) load.landed.push_back({slot + used + gap, size});
    load.bytes += size, used += gap + size;
    extent.offset += size, extent.size -= size;
    if (extent.size == 0) from = from.subspan(1);
  }
  return load;
}

}  // namespace

Staging::Staging(std::shared_ptr<RemoteMemory> node, u64 timeout_ns, void (*interrupt)())
    : node_(std::move(node)), timeout_ns_(timeout_ns), interrupt_(interrupt) {
  if (node_->local().size < 2 * kSlotBytes) fail(EINVAL, "the staging memory is too small");
}

void Staging::fetch(std::span<const WireExtent> from, std::vector<Span> to, std::span<u32> sums) {
  std::vector<WireExtent> extents(from.begin(), from.end());
  std::span left(extents);
  SpanCursor destination(std::move(to));
  Load arrived;
  for (u64 number = 0; !left.empty() || arrived.bytes; ++number) {
    Load next = plan_load(left, slot(number));
    if (!next.moves.empty()) node_->start(next.moves);
    auto spans = destination.take(arrived.bytes);
    for (const Span& span : spans) arrived.bytes -= span.size;
    if (arrived.bytes) fail(EPROTO, "the node named more bytes than the values have");
    copy_spans(spans, arrived.landed, sums);
    if (!next.moves.empty()) wait();
    arrived = std::move(next);
  }
}

void Staging::fill_slot(u64 number, SpanCursor& from, std::span<u32> sums) {
  std::vector<Span> source = from.take(kSlotBytes), packed;
  for (u8* at = slot(number); const Span& span : source) packed.push_back({at, span.size, span.item}), at += span.size;
  copy_spans(packed, source, sums);
}

void Staging::probe() {
  node_->start({});
  wait();
}

// After a failure the connection is discarded, which cancels the read. The pool lends the slots again only after that.
void Staging::wait() {
  for (u64 deadline = steady_ns() + timeout_ns_; !node_->wait(std::min(timeout_ns_ / 4, 100 * kMillisecond));) {
    if (steady_ns() >= deadline) fail(ETIMEDOUT, "a read over UCX made no progress");
    interrupt_();
  }
}

}  // namespace tensorway
