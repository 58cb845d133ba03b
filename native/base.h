// The few types that every layer shares.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <span>
#include <string_view>
#include <system_error>

namespace tensorway {

static_assert(std::endian::native == std::endian::little, "the file and the wire are little-endian");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;

constexpr u64 kKiB = 1 << 10;
constexpr u64 kMiB = 1 << 20;
constexpr u64 kLineBytes = 64;
constexpr u64 kMillisecond = 1'000'000;
constexpr u64 kSecond = 1000 * kMillisecond;

constexpr u64 kMaxKeyBytes = 4 * kKiB;
constexpr u64 kMaxNamespaceBytes = 1 * kKiB;

// One list of codes for the wire, C++ and Python. Those after kUnavailable never leave the client.
enum class Status : u8 {
  kOk,
  kMiss,
  kSizeMismatch,
  kNoSpace,
  kUnavailable,
  kDeferred,   // the round was full: ask again
  kDisturbed,  // replaced while it was being read: ask again
  kDamaged,    // it failed its checksum: ask the node to check its copy
  kOnDisk,     // ask the node to bring it into memory
};

// A name is this header, then the namespace, then the key. Its CRC32C is both its hash in the index and the
// seed of its value's checksum.
struct NameHeader {
  u16 namespace_bytes;
  u16 key_bytes : 15, is_write_once : 1;
  u64 name_bytes() const { return sizeof(NameHeader) + namespace_bytes + key_bytes; }
};

inline std::string_view namespace_of(std::string_view name) {
  NameHeader header;
  std::memcpy(&header, name.data(), sizeof header);
  return name.substr(sizeof header, header.namespace_bytes);
}

inline bool is_write_once_name(std::string_view name) {
  NameHeader header;
  std::memcpy(&header, name.data(), sizeof header);
  return header.is_write_once;
}

// One key of a call, on its way through the client and the node.
struct Item {
  std::string_view name;
  u32 hash;
  u32 position;  // in the caller's list
  u64 size;      // of the caller's buffer, until an answer makes it the stored value's
  u32 checksum;
  Status status = Status::kUnavailable;
  bool from_disk = false;  // for the counters
};

// What a node's counters take from a read. A client that asks several nodes about one key reports the outcome itself.
enum class Counting : u8 { kAll, kHitsOnly, kNothing };

// Contiguous bytes of the value of one item in a list.
struct Span {
  static constexpr u32 kNoItem = ~u32{0};
  u8* data;
  u64 size;
  u32 item = kNoItem;
};

inline u64 total_bytes(std::span<const Span> spans) {
  u64 bytes = 0;
  for (const Span& span : spans) bytes += span.size;
  return bytes;
}

constexpr u64 round_up(u64 n, u64 unit) { return (n + unit - 1) / unit * unit; }

template <class T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline void prefetch(const void* start, u64 bytes) {
  for (u64 at = 0; at < bytes; at += kLineBytes) __builtin_prefetch(static_cast<const char*>(start) + at);
}

inline u64 clock_ns(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}
inline u64 steady_ns() { return clock_ns(CLOCK_MONOTONIC); }
// For times that processes share: it is the one clock that time namespaces and restarts leave alone.
inline u64 wall_ns() { return clock_ns(CLOCK_REALTIME); }

// Python sees an OSError with this code.
[[noreturn]] inline void fail(int code, const char* what) {
  throw std::system_error(code, std::generic_category(), what);
}

// A request was placed by a membership revision that the node does not serve. Nothing of it took effect, and the
// connection is still good.
struct Moved : std::runtime_error {
  Moved() : std::runtime_error("the cluster's membership has changed") {}
};

inline void spin_pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace tensorway
