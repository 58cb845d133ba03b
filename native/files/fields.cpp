#include "files/fields.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "copy/helpers.h"
#include "files/xxh3.h"

namespace tensorway {
namespace {

// Up to here, one read and a copy of each field out of it cost less than a read for each.
constexpr u64 kMaxRunBytes = 16 * kKiB;
constexpr u64 kMaxGapBytes = 4 * kKiB;
// Enough for a helper to be worth waking.
constexpr u64 kTaskBytes = 1 * kMiB;

struct Run {
  u64 count, start, end;
};

Run leading_run(std::span<const Field> fields) {
  Run run{1, fields[0].offset, fields[0].offset + fields[0].size};
  for (const Field& field : fields.subspan(1)) {
    u64 start = std::min(run.start, field.offset), end = std::max(run.end, field.offset + field.size);
    u64 most = std::min(kMaxRunBytes, run.end - run.start + field.size + kMaxGapBytes);
    if (field.fd != fields[0].fd || end - start > most) break;
    run = {run.count + 1, start, end};
  }
  return run;
}

// Returns the bytes that came before the file's end or an error.
u64 read_at(int fd, u8* to, u64 size, u64 offset) {
  u64 done = 0;
  while (done < size) {
    ssize_t count = pread(fd, to + done, size - done, offset + done);
    if (count > 0) {
      done += count;
    } else if (count == 0 || errno != EINTR) {
      break;
    }
  }
  return done;
}

u64 read_in_turn(std::span<const Field> fields) {
  alignas(kLineBytes) u8 shared[kMaxRunBytes];
  u64 done = 0;
  while (done < fields.size()) {
    Run run = leading_run(fields.subspan(done));
    u8* buffer = run.count > 1 ? shared : fields[done].to;
    u64 end = run.start + read_at(fields[done].fd, buffer, run.end - run.start, run.start);
    for (const Field& field : fields.subspan(done, run.count)) {
      const u8* data = buffer + (field.offset - run.start);
      if (field.offset + field.size > end || u32(xxh3(data, field.size)) != field.checksum) return done;
      if (run.count > 1) std::memcpy(field.to, data, field.size);
      ++done;
    }
  }
  return done;
}

}  // namespace

u64 read_fields(std::span<const Field> fields, bool advise) {
  for (auto rest = fields; advise && !rest.empty();) {
    Run run = leading_run(rest);
    posix_fadvise(rest[0].fd, run.start, std::max<u64>(run.end - run.start, 1), POSIX_FADV_WILLNEED);
    rest = rest.subspan(run.count);
  }
  std::vector<u64> starts{0};
  for (u64 i = 0, bytes = 0; i < fields.size(); bytes += fields[i++].size) {
    if (bytes >= kTaskBytes) starts.push_back(i), bytes = 0;
  }
  std::vector<u64> ends(starts.size());
  starts.push_back(fields.size());
  share_tasks(ends.size(), ends.size() - 1, [&](u64 task) {
    ends[task] = starts[task] + read_in_turn(fields.subspan(starts[task], starts[task + 1] - starts[task]));
  });
  return *std::ranges::mismatch(ends.begin(), ends.end() - 1, starts.begin() + 1, starts.end()).in1;
}

}  // namespace tensorway
