#include "copy/copy.h"

#include <algorithm>
#include <vector>

#include "copy/crc32c.h"
#include "copy/helpers.h"

namespace tensorway {
namespace {

constexpr u64 kMinTaskBytes = 32 * kKiB, kMaxTaskBytes = 1 * kMiB;
constexpr u64 kBytesPerHelper = 512 * kKiB;
// A smaller batch is likely to be used while it is still in the core's cache.
constexpr u64 kStreamFromBytes = 256 * kKiB;
// The CPU's own prefetcher stops at the end of each page, and cannot guess the next piece.
constexpr u64 kLookAheadBytes = 8 * kKiB;
// A kernel's start and end cost as much as a few lines do.
constexpr u64 kMinStepBytes = 512;

// A place in a list of spans.
class Cursor {
 public:
  explicit Cursor(std::span<const Span> spans) : span_(spans.data()), end_(span_ + spans.size()) {}

  bool done() const { return span_ == end_; }
  u8* data() const { return span_->data + at_; }
  u64 left() const { return span_->size - at_; }  // in this span
  u32 item() const { return span_->item; }
  bool is_inside_item(const Span* first) const { return at_ || (span_ != first && span_[-1].item == item()); }

  // Stops at the end.
  void advance(u64 bytes) {
    for (at_ += bytes; !done() && at_ >= span_->size; ++span_) at_ -= span_->size;
  }

  // Starts the walk of the page tables, which the prefetches of a whole piece would otherwise queue up behind.
  void prepare_later_source() const {
    if (end_ - span_ > kSpansAhead) __builtin_prefetch(span_[kSpansAhead].data, 0, 2);
  }

  // A stream stalls on the old content of each line that it fills only in part.
  void prepare_later_destination() const {
    if (at_ || end_ - span_ <= kSpansAhead) return;
    const Span& span = span_[kSpansAhead];
    if (u64(span.data) % kLineBytes == 0 && span.size % (2 * kLineBytes) == 0) return;
    __builtin_prefetch(span.data, 1);
    __builtin_prefetch(span.data + span.size - 1, 1);
    __builtin_prefetch(span.data + span.size - std::min(span.size, kLineBytes + 1), 1);
  }

 private:
  static constexpr int kSpansAhead = 4;
  const Span *span_, *end_;
  u64 at_ = 0;
};

// A stretch of the batch for one thread. If it starts inside a value, that part's checksum is joined afterwards.
struct Task {
  Cursor to, from;
  u64 bytes;
  u32 continued_item;
  u32 continued_sum = 0;
  u64 continued_bytes = 0;
};

// Asks for the next bytes, and moves past them.
template <int kWrite, int kLocality>
void prefetch_from(Cursor& cursor, u64 bytes) {
  for (u64 size; bytes > 0 && !cursor.done(); bytes -= size, cursor.advance(size)) {
    size = std::min(cursor.left(), bytes);
    for (u64 at = 0; at < size; at += kLineBytes) __builtin_prefetch(cursor.data() + at, kWrite, kLocality);
  }
}

void copy_few(Cursor to, Cursor from, std::span<u32> sums) {
  const Kernel& kernel = kernels().front();
  Cursor to_ahead = to, from_ahead = from;
  prefetch_from<0, 3>(from_ahead, kPrefetchBytes), prefetch_from<1, 3>(to_ahead, kPrefetchBytes);
  for (u64 size; !to.done(); to.advance(size), from.advance(size)) {
    size = std::min(to.left(), from.left());
    // The kernel looks ahead within this piece, and this into those that follow.
    u64 beyond = std::min(size, kPrefetchBytes);
    from_ahead.advance(size - beyond), to_ahead.advance(size - beyond);
    prefetch_from<0, 3>(from_ahead, beyond), prefetch_from<1, 3>(to_ahead, beyond);
    sums[to.item()] = kernel.run(kCopy, sums[to.item()], to.data(), from.data(), size);
  }
}

// They shrink towards the end, so that the threads finish together.
std::vector<Task> plan_tasks(std::span<const Span> destination, Cursor from, u64 total, u64 threads) {
  std::vector<Task> tasks;
  tasks.reserve(total / kMaxTaskBytes + 8 * threads);
  for (Cursor to(destination); total > 0;) {
    u64 bytes =
        std::min(total, round_up(std::clamp(total / (2 * threads), kMinTaskBytes, kMaxTaskBytes), kMinTaskBytes));
    tasks.push_back({to, from, bytes, to.is_inside_item(destination.data()) ? to.item() : Span::kNoItem});
    to.advance(bytes), from.advance(bytes), total -= bytes;
  }
  return tasks;
}

void stream(Task& task, std::span<u32> sums) {
  const Kernel& kernel = kernels().front();
  Cursor to = task.to, from = task.from, ahead = from;
  prefetch_from<0, 2>(ahead, kLookAheadBytes);
  for (u64 left = task.bytes; left > 0;) {
    // Neighbouring values' sums share a line, which other threads write, so each is stored once.
    const u32 item = to.item();
    const bool continued = item == task.continued_item;
    u32 sum = continued ? 0 : sums[item];
    const u64 left_before = left;
    do {
      u64 size = std::min({to.left(), from.left(), left});
      // A step ends at the destination's first line after the look-ahead moves to another span.
      if (u64 step = ahead.done() ? size : std::max(ahead.left(), kMinStepBytes); step + kMinStepBytes <= size) {
        size = round_up(u64(to.data()) + step, kLineBytes) - u64(to.data());
      }
      to.prepare_later_destination(), ahead.prepare_later_source();
      sum = kernel.run(kStream, sum, to.data(), from.data(), size, (ahead.done() ? from : ahead).data());
      to.advance(size), from.advance(size), ahead.advance(size), left -= size;
    } while (left > 0 && to.item() == item);
    (continued ? task.continued_sum : sums[item]) = sum;
    if (continued) task.continued_bytes = left_before - left;
  }
  finish_streaming();
}

}  // namespace

void copy_spans(std::span<const Span> to, std::span<const Span> from, std::span<u32> sums) {
  const u64 total = total_bytes(to);
  if (total < kStreamFromBytes) return copy_few(Cursor(to), Cursor(from), sums);

  const u64 helpers = std::min<u64>(total / kBytesPerHelper, copy_threads() - 1);
  std::vector<Task> tasks = plan_tasks(to, Cursor(from), total, helpers + 1);
  share_tasks(tasks.size(), helpers, [&](u64 number) { stream(tasks[number], sums); });
  for (const Task& task : tasks) {
    if (task.continued_item == Span::kNoItem) continue;
    u32& sum = sums[task.continued_item];
    sum = crc32c_join(sum, task.continued_sum, task.continued_bytes);
  }
}

void join_pieces(u8* to, std::span<const Span> from, std::span<u32> sums) {
  const Kernel& kernel = kernels().front();
  Cursor ahead(from);
  prefetch_from<0, 2>(ahead, kLookAheadBytes);
  for (u32 ignored = 0; const Span& span : from) {
    u32& sum = span.item < sums.size() ? sums[span.item] : ignored;
    ahead.prepare_later_source();
    sum = kernel.run(kCopy, sum, to, span.data, span.size, ahead.done() ? span.data : ahead.data());
    to += span.size, ahead.advance(span.size);
  }
}

void split_into_pieces(std::span<const Span> to, const u8* from, std::span<u32> sums) {
  const Kernel& kernel = kernels().front();
  for (u32 ignored = 0; const Span& span : to) {
    u32& sum = span.item < sums.size() ? sums[span.item] : ignored;
    Cursor({&span, to.data() + to.size()}).prepare_later_destination();
    sum = kernel.run(kStream, sum, span.data, from, span.size);
    from += span.size;
  }
  finish_streaming();
}

void memcpy_on_threads(u8* to, const u8* from, u64 size, u32 threads) {
  set_copy_threads(std::max(threads, copy_threads()));
  const u64 shares = std::clamp<u64>(size / kStreamFromBytes, 1, std::max(threads, 1u));
  share_tasks(shares, shares - 1, [&](u64 number) {
    u64 begin = size * number / shares, end = size * (number + 1) / shares;
    std::memcpy(to + begin, from + begin, end - begin);
  });
}

}  // namespace tensorway
