#include "files/folder.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>

namespace tensorway {
namespace {

constexpr u64 kShortestRecordBytes = 24;

bool to_ns(const timespec& time, std::int64_t& ns) {
  return !__builtin_mul_overflow(time.tv_sec, kSecond, &ns) && !__builtin_add_overflow(ns, time.tv_nsec, &ns);
}

std::optional<RegularFile> if_regular(const struct stat& status) {
  RegularFile file{status.st_mode, status.st_size};
  bool fits = to_ns(status.st_mtim, file.mtime_ns) && to_ns(status.st_ctim, file.ctime_ns);
  return S_ISREG(status.st_mode) && fits ? std::optional(file) : std::nullopt;
}

Child examine(int folder, const dirent64& record) {
  Child child{record.d_name, record.d_type == DT_DIR};
  struct stat status;
  // A folder is left alone: it may be a mount that hangs, and that the caller leaves out for that reason.
  if (!child.is_folder && fstatat(folder, record.d_name, &status, AT_SYMLINK_NOFOLLOW) == 0) {
    child.is_folder = S_ISDIR(status.st_mode);
    child.file = if_regular(status);
  }
  return child;
}

}  // namespace

std::optional<RegularFile> regular_file(int folder, const char* name) {
  struct stat status;
  return fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) == 0 ? if_regular(status) : std::nullopt;
}

std::vector<Child> next_children(int folder, u64 most) {
  std::vector<Child> children;
  auto records = std::make_unique_for_overwrite<char[]>(most * kShortestRecordBytes);
  while (2 * children.size() < most) {
    // Not readdir, whose buffer would have to outlive this call.
    long filled = syscall(SYS_getdents64, folder, records.get(), (most - children.size()) * kShortestRecordBytes);
    if (filled < 0 && errno == EINTR) continue;
    if (filled < 0) fail(errno, "getdents64");
    if (filled == 0) break;
    for (long at = 0; at < filled;) {
      auto& record = *reinterpret_cast<const dirent64*>(&records[at]);
      if (std::string_view name = record.d_name; name != "." && name != "..") {
        children.push_back(examine(folder, record));
      }
      at += record.d_reclen;
    }
  }
  return children;
}

}  // namespace tensorway
