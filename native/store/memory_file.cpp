#include "store/memory_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "copy/helpers.h"
#include "sanitizers.h"

namespace tensorway {
namespace {

constexpr u64 kHugePageBytes = 2 * kMiB;
// Newer than many C libraries' headers. A kernel that lacks one refuses it, which costs only speed.
constexpr int kPopulateRead = 22, kPopulateWrite = 23, kCollapse = 25;

Shape read_shape(int fd) {
  Header header{};
  struct stat status;
  if (pread(fd, &header, sizeof header, 0) < 0 || fstat(fd, &status) < 0) fail(errno, "the memory file");
  if (header.magic != kFileMagic || header.version != kFileVersion || header.check != header.computed_check() ||
      Offsets(header.shape).end != u64(status.st_size)) {
    fail(EBADMSG, "the memory file's header");
  }
  return header.shape;
}

// Huge pages need the address aligned like the file offset, which mmap does not promise.
u8* map_aligned(int fd, u64 bytes) {
  u8* area = (u8*)mmap(nullptr, bytes + kHugePageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) fail(errno, "mapping the memory file");
  u8* base = (u8*)round_up(u64(area), kHugePageBytes);
  munmap(area, base - area);
  munmap(base + bytes, area + kHugePageBytes - base);
  if (mmap(base, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    int error = errno;
    munmap(base, bytes);
    fail(error, "mapping the memory file");
  }
  return base;
}

void in_steps(u64 total, u64 helpers, const std::function<void(u64 start, u64 bytes)>& step) {
  constexpr u64 kStep = 32 * kMiB;
  share_tasks(round_up(total, kStep) / kStep, helpers,
              [&](u64 number) { step(number * kStep, std::min(kStep, total - number * kStep)); });
}

}  // namespace

// MADV_COLLAPSE works where the host has huge pages off for tmpfs, as most have. It needs one small page to start
// from, and copies any others, so this comes before the file is allocated.
void make_huge_pages(int fd, u64 file_bytes) {
  struct statfs kind;
  if (fstatfs(fd, &kind) < 0 || kind.f_type != TMPFS_MAGIC) return;
  u8* base = map_aligned(fd, file_bytes);
  in_steps(file_bytes, copy_threads(), [&](u64 start, u64 bytes) {
    for (u64 at = start; at + kHugePageBytes <= start + bytes; at += kHugePageBytes) {
      if (fallocate(fd, 0, at, 1) == 0) madvise(base + at, kHugePageBytes, kCollapse);
    }
  });
  munmap(base, file_bytes);
}

MemoryFile::MemoryFile(int fd, Role role, int read_counts_fd)
    : shape(read_shape(fd)), read_counts(read_counts_fd), offsets_(shape), base_(map_aligned(fd, offsets_.end)) {
  madvise(base_, offsets_.end, MADV_DONTDUMP);
  expect_races(base_, offsets_.end);
  if (role == kClient) mprotect(base_, offsets_.shared, PROT_READ);
  prefault(role);
}

MemoryFile::~MemoryFile() { munmap(base_, offsets_.end); }

// A copy into untouched pages is several times slower. The node touches them all. A client only has to map them,
// and leaves what a moment does not cover to be faulted in.
void MemoryFile::prefault(Role role) {
  u64 deadline = steady_ns() + 250 * kMillisecond;
  in_steps(offsets_.end, role == kNode ? copy_threads() : 0, [&](u64 start, u64 bytes) {
    if (role == kNode || steady_ns() < deadline) {
      madvise(base_ + start, bytes, role == kNode ? kPopulateWrite : kPopulateRead);
    }
  });
}

void MemoryFile::discard(Extent extent) const {
  u64 begin = round_up(extent.offset, Offsets::kAlignment), end = extent.end() - extent.end() % Offsets::kAlignment;
  if (begin < end) madvise(arena() + begin, end - begin, MADV_REMOVE);
}

bool MemoryFile::follow_link(Extent& cursor) const {
  if (!holds({cursor.offset, kLineBytes})) return false;
  auto link = load<Link>(arena() + cursor.offset);
  if (link.check != link.computed_check(cursor.offset) || link.next.length == 0) return false;
  cursor = link.next;
  return true;
}

bool MemoryFile::walk_value(Extent& cursor, const Item& item, u32 number, std::vector<Span>& spans) const {
  u64 before = spans.size();
  if (walk(cursor, item.name.size(), [](u8*, u64) {}) &&
      walk(cursor, item.size, [&](u8* data, u64 size) { spans.push_back({data, size, number}); })) {
    return true;
  }
  spans.resize(before);
  return false;
}

std::vector<Span> MemoryFile::lay_out(Extent cursor, std::span<const Item> items) const {
  std::vector<Span> spans;
  spans.reserve(items.size());
  for (u32 i = 0; i < items.size(); ++i) {
    if (!walk_value(cursor, items[i], i, spans)) fail(EBADMSG, "a reservation in the memory file");
  }
  return spans;
}

}  // namespace tensorway
