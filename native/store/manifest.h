// What a clean stop leaves beside the disk file, in place of the index: a header, then a row for each value, the most
// recently used first. The disk file's version covers this format.
#pragma once

#include <cstdio>
#include <memory>

#include "store/table.h"

namespace tensorway {

class Manifest {
 public:
  struct Head {
    u64 disk_id;
    Membership membership;
  };

  // `mode` is fopen's. The descriptor stays the caller's.
  Manifest(int fd, const char* mode);

  void write_head(const Head& head);
  // False, with nothing written, if the file would outgrow `max_bytes`.
  bool write_row(const Table::Listed& value, std::span<const Extent> on_disk, u64 max_bytes);
  void finish();

  // These return false at the end, and at any damage.
  bool read_head(Head& head);
  bool read_row(Table::Listed& value, Chain& on_disk);
  bool is_damaged() const { return damaged_; }

 private:
  void write_checked(std::string_view body);
  bool read_checked(std::string& body);

  std::unique_ptr<FILE, int (*)(FILE*)> stream_;
  u64 bytes_ = 0;
  bool damaged_ = false;
};

}  // namespace tensorway
