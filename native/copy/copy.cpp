#include "copy/copy.h"

#include <algorithm>
#include <vector>

#include "copy/crc32c.h"
#include "copy/helpers.h"

namespace tensorway {
namespace {

constexpr u64 kTaskBytes = 128 * kKiB;
constexpr u64 kBytesPerHelper = 512 * kKiB;
// A smaller batch is likely to be used while it is still in the core's cache.
constexpr u64 kStreamFromBytes = 256 * kKiB;

struct Move {
  u8* to;
  const u8* from;
  u64 size;
  u32 item;
};

// A run of moves for one thread. If it starts inside a value, that part's checksum is joined afterwards.
struct Task {
  u64 first_move;
  u32 continued_item = Span::kNoItem;
  u32 continued_sum = 0;
  u64 continued_bytes = 0;
};

// The kernels look ahead from there on.
void prefetch_start(const u8* start, u64 size) { prefetch(start, std::min(size, kPrefetchBytes)); }

template <class Visit>
void for_each_move(std::span<const Span> to, std::span<const Span> from, Visit visit) {
  for (u64 t = 0, f = 0, t_at = 0, f_at = 0; t < to.size();) {
    u64 size = std::min({to[t].size - t_at, from[f].size - f_at, kTaskBytes});
    visit(Move{to[t].data + t_at, from[f].data + f_at, size, to[t].item});
    if ((t_at += size) == to[t].size) ++t, t_at = 0;
    if ((f_at += size) == from[f].size) ++f, f_at = 0;
  }
}

void copy_few(std::span<const Span> to, std::span<const Span> from, std::span<u32> sums) {
  for_each_move(to, from, [&](const Move& move) {
    prefetch_start(move.from, move.size), prefetch_start(move.to, move.size);
    sums[move.item] = kernels().front().run(kCopy, sums[move.item], move.to, move.from, move.size);
  });
}

}  // namespace

void copy_spans(std::span<const Span> to, std::span<const Span> from, std::span<u32> sums) {
  u64 total = 0, in_task = kTaskBytes;
  for (const Span& span : to) total += span.size;
  if (total < kStreamFromBytes) return copy_few(to, from, sums);

  std::vector<Move> moves;
  std::vector<Task> tasks;
  moves.reserve(to.size() + from.size());
  for_each_move(to, from, [&](const Move& move) {
    if (in_task + move.size > kTaskBytes) {
      tasks.push_back({moves.size(), !moves.empty() && moves.back().item == move.item ? move.item : Span::kNoItem});
      in_task = 0;
    }
    moves.push_back(move);
    in_task += move.size;
  });

  const Kernel& kernel = kernels().front();
  share_tasks(tasks.size(), total / kBytesPerHelper, [&](u64 number) {
    Task& task = tasks[number];
    u64 end = number + 1 < tasks.size() ? tasks[number + 1].first_move : moves.size();
    for (u64 i = task.first_move; i < end; ++i) {
      const Move& move = moves[i];
      if (i + 1 < end) prefetch(moves[i + 1].from, std::min(moves[i + 1].size, 8 * kLineBytes));
      bool continued = move.item == task.continued_item;
      u32& sum = continued ? task.continued_sum : sums[move.item];
      sum = kernel.run(kStream, sum, move.to, move.from, move.size);
      if (continued) task.continued_bytes += move.size;
    }
    finish_streaming();
  });

  for (const Task& task : tasks) {
    if (task.continued_item == Span::kNoItem) continue;
    u32& sum = sums[task.continued_item];
    sum = crc32c_join(sum, task.continued_sum, task.continued_bytes);
  }
}

}  // namespace tensorway
