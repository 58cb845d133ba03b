// CRC32C, alone or fused with a copy so that the bytes come from memory once.
#pragma once

#include <span>

#include "base.h"

namespace tensorway {

enum Mode {
  kSumOnly,  // `to` is ignored
  kCopy,
  kStream,  // bypasses the CPU's caches where it can; call finish_streaming() before sharing the result
};

// How far ahead of themselves the kernels ask for memory, unless they are told what comes next.
constexpr u64 kPrefetchBytes = 1024;

struct Kernel {
  // Advances the raw CRC register, without the inversions that the standard puts around it. For each byte that it
  // reads, it prefetches one from `ahead`, which need not be valid.
  using Function = u32 (*)(u32 state, u8* to, const u8* from, u64 size, const u8* ahead);
  const char* name;
  Function by_mode[3];

  u32 run(Mode mode, u32 crc, void* to, const void* from, u64 size, const u8* ahead) const {
    return ~by_mode[mode](~crc, static_cast<u8*>(to), static_cast<const u8*>(from), size, ahead);
  }
  u32 run(Mode mode, u32 crc, void* to, const void* from, u64 size) const {
    return run(mode, crc, to, from, size, reinterpret_cast<const u8*>(u64(from) + kPrefetchBytes));
  }
};

// The kernels that this CPU can run, fastest first.
std::span<const Kernel> kernels();

inline u32 crc32c(const void* data, u64 size, u32 crc = 0) {
  return kernels().front().run(kSumOnly, crc, nullptr, data, size);
}

// The CRC of A followed by B, from the CRC of each.
u32 crc32c_join(u32 crc_a, u32 crc_b, u64 size_b);

void finish_streaming();

}  // namespace tensorway
