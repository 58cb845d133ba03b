// Lists and examines the names in an open folder. No link is followed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base.h"

namespace tensorway {

struct RegularFile {
  u32 mode;
  std::int64_t size, mtime_ns, ctime_ns;
};

struct Child {
  std::string name;
  bool is_folder;
  std::optional<RegularFile> file;
};

// Nothing if the name is missing, is no regular file, cannot be examined, or has a time that does not fit.
std::optional<RegularFile> regular_file(int folder, const char* name);

// Up to `most` more children, from the descriptor's position. Fewer than half of that only at the end.
std::vector<Child> next_children(int folder, u64 most);

}  // namespace tensorway
