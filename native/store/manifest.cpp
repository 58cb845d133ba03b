#include "store/manifest.h"

#include <fcntl.h>
#include <unistd.h>

namespace tensorway {
namespace {

constexpr u64 kMaxRowBytes = 16 * kMiB;

// Before the head, and before each row.
struct Lead {
  u32 bytes, check;
};

// Then the name, and then the extents.
struct [[gnu::packed]] Row {
  u64 size : 56, pin : 8;
  u64 expires_ns;
  u32 checksum;
};

template <class T>
std::string_view view_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace

Manifest::Manifest(int fd, const char* mode) : stream_(fdopen(dup(fd), mode), fclose) {
  if (!stream_) fail(errno, "the manifest");
}

u64 Manifest::row_bytes(u64 name_bytes, u64 extents) {
  return sizeof(Lead) + sizeof(Row) + name_bytes + extents * sizeof(Extent);
}

int Manifest::allocate(u64 bytes) { return posix_fallocate(fileno(stream_.get()), 0, bytes); }

void Manifest::write_head(const Head& head) { write_checked(view_of(head)); }

bool Manifest::write_row(const IndexWriter::Listed& value, std::span<const Extent> on_disk, u64 max_bytes) {
  std::string& body = body_;
  body = view_of(Row{value.fields.size, value.fields.pin, value.fields.expires_ns, value.fields.checksum});
  body += value.name;
  for (const Extent& extent : on_disk) body += view_of(extent);
  if (bytes_ + sizeof(Lead) + body.size() > max_bytes) return false;
  if (body.size() <= kMaxRowBytes) write_checked(body);
  return true;
}

void Manifest::finish() {
  int fd = fileno(stream_.get());
  if (fflush(stream_.get()) != 0 || ftruncate(fd, bytes_) < 0 || fsync(fd) < 0) fail(errno, "the manifest");
}

bool Manifest::read_head(Head& head) {
  const std::string& body = body_;
  if ((damaged_ = !read_checked() || body.size() != sizeof head)) return false;
  head = load<Head>(body.data());
  return true;
}

bool Manifest::read_row(IndexWriter::Listed& value, Chain& on_disk) {
  const std::string& body = body_;
  if (!read_checked()) return false;
  damaged_ = true;
  if (body.size() < sizeof(Row) + sizeof(NameHeader)) return false;
  std::string_view rest = std::string_view(body).substr(sizeof(Row));
  auto name = load<NameHeader>(rest.data());
  if (name.namespace_bytes > kMaxNamespaceBytes || name.key_bytes > kMaxKeyBytes || name.name_bytes() > rest.size() ||
      (rest.size() - name.name_bytes()) % sizeof(Extent) != 0) {
    return false;
  }
  Row row = load<Row>(body.data());
  value.name = rest.substr(0, name.name_bytes());
  value.fields = {.size = row.size,
                  .expires_ns = row.expires_ns,
                  .hash = crc32c(value.name.data(), value.name.size()),
                  .checksum = row.checksum,
                  .name_bytes = u16(value.name.size()),
                  .pin = u8(row.pin)};
  on_disk.clear();
  for (u64 at = value.name.size(); at < rest.size(); at += sizeof(Extent)) on_disk.push_back(load<Extent>(&rest[at]));
  damaged_ = false;
  return true;
}

void Manifest::write_checked(std::string_view body) {
  Lead lead{u32(body.size()), crc32c(body.data(), body.size())};
  if (fwrite_unlocked(&lead, sizeof lead, 1, stream_.get()) != 1 ||
      fwrite_unlocked(body.data(), body.size(), 1, stream_.get()) != 1) {
    fail(errno, "the manifest");
  }
  bytes_ += sizeof lead + body.size();
}

bool Manifest::read_checked() {
  std::string& body = body_;
  Lead lead;
  u64 got = fread_unlocked(&lead, 1, sizeof lead, stream_.get());
  damaged_ = got > 0 || ferror_unlocked(stream_.get());
  if (got != sizeof lead || lead.bytes > kMaxRowBytes) return false;
  body.resize(lead.bytes);
  if (fread_unlocked(body.data(), body.size(), 1, stream_.get()) != 1) return false;
  damaged_ = lead.check != crc32c(body.data(), body.size());
  return !damaged_;
}

}  // namespace tensorway
