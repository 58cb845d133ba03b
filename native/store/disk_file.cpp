#include "store/disk_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <climits>

#include "copy/helpers.h"

namespace tensorway {
namespace {

// Reads are cut small enough to share out among threads.
constexpr u64 kReadBytes = 512 * kKiB, kWriteBytes = 64 * kMiB;

// One system call's worth.
struct Run {
  Extent on_disk;
  std::vector<iovec> vectors;
  std::vector<u32> transfers;
  int error = 0;
};

std::vector<Run> plan_runs(const MemoryFile& file, std::span<const IndexWriter::Transfer> transfers, u64 max_bytes) {
  struct Piece {
    u64 offset, size;
    u8* data;
    u32 transfer;
  };
  std::vector<Piece> pieces;
  for (u32 number = 0; number < transfers.size(); ++number) {
    const Extent* in_arena = transfers[number].record.data();
    u64 at = transfers[number].value_at;
    for (Extent left : transfers[number].on_disk) {
      while (left.length > 0) {
        while (at >= in_arena->length) at -= in_arena++->length;
        u64 size = std::min({left.length, in_arena->length - at, max_bytes});
        pieces.push_back({left.offset, size, file.arena() + in_arena->offset + at, number});
        at += size, left = {left.offset + size, left.length - size};
      }
    }
  }
  std::ranges::sort(pieces, {}, &Piece::offset);
  std::vector<Run> runs;
  for (const Piece& piece : pieces) {
    if (runs.empty() || runs.back().on_disk.end() != piece.offset || runs.back().vectors.size() == IOV_MAX ||
        runs.back().on_disk.length + piece.size > max_bytes) {
      runs.push_back({{piece.offset, 0}});
    }
    runs.back().on_disk.length += piece.size;
    runs.back().vectors.push_back({piece.data, piece.size});
    runs.back().transfers.push_back(piece.transfer);
  }
  return runs;
}

// Goes on from where an earlier attempt stopped.
int move_run(int fd, Run& run, decltype(preadv2) call, int flags) {
  while (!run.vectors.empty()) {
    ssize_t moved = call(fd, run.vectors.data(), run.vectors.size(), kDiskHeaderBytes + run.on_disk.offset, flags);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved < 0 ? errno : ENODATA;
    run.on_disk = {run.on_disk.offset + moved, run.on_disk.length - moved};
    auto vector = run.vectors.begin();
    while (vector != run.vectors.end() && u64(moved) >= vector->iov_len) moved -= vector++->iov_len;
    if (moved) *vector = {static_cast<u8*>(vector->iov_base) + moved, vector->iov_len - moved};
    run.vectors.erase(run.vectors.begin(), vector);
  }
  return 0;
}

std::vector<int> errors_of(std::span<const Run> runs, u64 transfers) {
  std::vector<int> errors(transfers);
  for (const Run& run : runs) {
    for (u32 number : run.transfers) errors[number] = errors[number] ? errors[number] : run.error;
  }
  return errors;
}

}  // namespace

std::vector<int> DiskFile::write(std::span<const IndexWriter::Transfer> transfers) {
  auto runs = plan_runs(file_, transfers, kWriteBytes);
  for (Run& run : runs) {
    Extent whole = run.on_disk;
    if ((run.error = move_run(fd_, run, pwritev2, 0))) continue;
    ++writes, written_bytes += whole.length;
    // Starts the write-back, so that dirty pages do not pile up in the jobs' memory.
    sync_file_range(fd_, kDiskHeaderBytes + whole.offset, whole.length, SYNC_FILE_RANGE_WRITE);
  }
  return errors_of(runs, transfers.size());
}

// First whatever the page cache has. The rest is asked of the device all at once, and then waited for.
std::vector<int> DiskFile::read(std::span<const IndexWriter::Transfer> transfers, std::span<const Extent> later) const {
  auto runs = plan_runs(file_, transfers, kReadBytes);
  auto ask_for = [&](Extent extent) {
    posix_fadvise(fd_, kDiskHeaderBytes + extent.offset, extent.length, POSIX_FADV_WILLNEED);
  };
  u64 bytes = 0;
  for (const Run& run : runs) bytes += run.on_disk.length;
  share_tasks(runs.size(), bytes / kReadBytes, [&](u64 number) {
    Run& run = runs[number];
    run.error = move_run(fd_, run, preadv2, RWF_NOWAIT);
    if (run.error) ask_for(run.on_disk);
  });
  if (std::ranges::any_of(runs, &Run::error)) {
    std::ranges::for_each(later, ask_for);
    share_tasks(runs.size(), bytes / kReadBytes,
                [&](u64 number) { runs[number].error = move_run(fd_, runs[number], preadv2, 0); });
  }
  return errors_of(runs, transfers.size());
}

int DiskFile::erase(std::span<const Extent> extents) {
  static const u8 zeros[64 * kKiB]{};
  u64 used = extents.empty() ? 0 : used_bytes();
  for (Extent extent : extents) {
    u64 at = kDiskHeaderBytes + extent.offset, end = kDiskHeaderBytes + std::min(extent.end(), used);
    if (at >= end || fallocate(fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, end - at) == 0) continue;
    if (errno == EOPNOTSUPP) punches_holes = false;
    for (ssize_t written; at < end; at += written) {
      if ((written = pwrite(fd_, zeros, std::min(end - at, sizeof zeros), at)) < 0) return errno;
    }
  }
  return 0;
}

u64 DiskFile::used_bytes() const {
  struct stat status;
  return fstat(fd_, &status) < 0 ? 0 : std::max<u64>(status.st_size, kDiskHeaderBytes) - kDiskHeaderBytes;
}

int DiskFile::flush() const { return fdatasync(fd_) < 0 ? errno : 0; }

}  // namespace tensorway
