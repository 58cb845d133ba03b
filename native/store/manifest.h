// What a clean stop leaves beside the disk file, in place of the index: a header, then a row for each value, the most
// worth keeping first. The disk file's version covers this format.
#pragma once

#include <cstdio>
#include <memory>

#include "store/index_writer.h"

namespace tensorway {

class Manifest {
 public:
  struct Head {
    u64 disk_id;
    Membership membership;
  };

  // `mode` is fopen's. The descriptor stays the caller's.
  Manifest(int fd, const char* mode);

  // The most that a row takes.
  static u64 row_bytes(u64 name_bytes, u64 extents);
  // Has the file system set room aside. Returns an errno, or zero.
  int allocate(u64 bytes);
  void write_head(const Head& head);
  // False, with nothing written, if the file would outgrow `max_bytes`.
  bool write_row(const IndexWriter::Listed& value, std::span<const Extent> on_disk, u64 max_bytes);
  void finish();

  // These return false at the end, and at any damage.
  bool read_head(Head& head);
  bool read_row(IndexWriter::Listed& value, Chain& on_disk);
  bool is_damaged() const { return damaged_; }

 private:
  void write_checked(std::string_view body);
  bool read_checked();

  std::unique_ptr<FILE, int (*)(FILE*)> stream_;
  std::string body_;
  u64 bytes_ = 0;
  bool damaged_ = false;
};

}  // namespace tensorway
