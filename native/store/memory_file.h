// A mapping of the memory file. Nothing read from the file is used as an address before it is checked.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "store/layout.h"
#include "store/read_counts.h"

namespace tensorway {

// Backs a new, sparse file with huge pages, as far as the kernel will.
void make_huge_pages(int fd, u64 file_bytes);

class MemoryFile {
 public:
  enum Role { kNode, kClient };
  // The mapping outlives `fd`. Fails with EBADMSG if the header is damaged or of another version.
  MemoryFile(int fd, Role role, int read_counts_fd = -1);
  ~MemoryFile();
  MemoryFile(const MemoryFile&) = delete;

  const Shape shape;
  const ReadCounts read_counts;

  Control& control() const { return *at<Control>(0); }
  Bucket& bucket(u64 number) const { return at<Bucket>(offsets_.buckets)[number]; }
  Entry& entry(u32 slot) const { return at<Entry>(offsets_.entries)[slot]; }
  Shared& shared() const { return *at<Shared>(offsets_.shared); }
  Hint& hint(u32 slot) const { return at<Hint>(offsets_.hints)[slot]; }
  u8* arena() const { return at<u8>(offsets_.arena); }

  // Passes the next `bytes` at `cursor` to visit(data, size), extent by extent, and moves the cursor past
  // them and their padding. False means a bad link: the space has been reused, or is damaged.
  template <class Visit>
  bool walk(Extent& cursor, u64 bytes, Visit visit) const {
    while (bytes > 0) {
      if (cursor.length == 0 && !follow_link(cursor)) return false;
      if (!holds(cursor)) return false;
      u64 size = std::min(bytes, cursor.length);
      visit(arena() + cursor.offset, size);
      cursor = {cursor.offset + padded(size), cursor.length - padded(size)};
      bytes -= size;
    }
    return true;
  }

  // Gives the pages that lie wholly inside this part of the arena back to the system.
  void discard(Extent extent) const;

  // Adds the spans of the value in the record at `cursor`.
  bool walk_value(Extent& cursor, const Item& item, u32 number, std::vector<Span>& spans) const;
  // Where the values of `items` go in a reservation that starts at `cursor`. Fails on a bad link.
  std::vector<Span> lay_out(Extent cursor, std::span<const Item> items) const;

 private:
  template <class T>
  T* at(u64 offset) const {
    return reinterpret_cast<T*>(base_ + offset);
  }
  bool holds(Extent extent) const {
    return (extent.offset | extent.length) % kLineBytes == 0 && extent.length <= shape.arena_bytes &&
           extent.offset <= shape.arena_bytes - extent.length;
  }
  bool follow_link(Extent& cursor) const;
  void prefault(Role role);

  const Offsets offsets_;
  u8* base_;
};

}  // namespace tensorway
