// Moves values between the arena and the disk file. The file is a header, which Python keeps, and then bare values:
// their names and checksums are in the index.
#pragma once

#include "store/index_writer.h"

namespace tensorway {

constexpr u64 kDiskHeaderBytes = 4 * kKiB;
// How much is written at a time.
constexpr u64 kSpillBytes = 8 * kMiB;

inline bool is_out_of_room(int error) { return error == ENOSPC || error == EDQUOT || error == EFBIG; }

class DiskFile {
 public:
  DiskFile(int fd, const MemoryFile& file) : fd_(fd), file_(file) {}

  // Each returns an errno for each transfer, or zero. Values that lie together on disk share a system call.
  std::vector<int> write(std::span<const IndexWriter::Transfer> transfers);
  // If it has to wait for the device, it asks for `later` too, which the next reads will want.
  std::vector<int> read(std::span<const IndexWriter::Transfer> transfers, std::span<const Extent> later) const;
  // Makes these extents read as zeros, and gives their room back if the file system can. Returns an errno, or zero.
  int erase(std::span<const Extent> extents);
  // How far the values reach that have been written, by this node or an earlier one.
  u64 used_bytes() const;
  int flush() const;

  std::atomic<u64> writes = 0, written_bytes = 0;
  std::atomic<bool> punches_holes = true;  // until it has been seen not to

 private:
  const int fd_;
  const MemoryFile& file_;
};

}  // namespace tensorway
