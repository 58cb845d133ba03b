// Checks each kernel against the portable one with no Python, so that it can run for another CPU under emulation.
#include <cstdio>
#include <random>
#include <vector>

#include "copy/crc32c.h"

using namespace tensorway;

int main() {
  std::mt19937 chance(1);
  std::vector<u8> source(70'000);
  for (u8& byte : source) byte = chance();
  int passed = 0, failed = kernels().size() < 2;
  for (const Kernel& kernel : kernels()) {
    bool right = kernel.run(kSumOnly, 0, nullptr, "123456789", 9) == 0xE3069283;
    for (u64 trial = 0; trial < 9000; ++trial) {
      u64 size = trial < 8700 ? trial / 3 : chance() % 69'000, offset = chance() % 64;
      const u8* from = source.data() + chance() % 64;
      Mode mode = Mode(trial % 3);
      u32 seed = chance();
      std::vector<u8> copied(size + 128), expected = copied;
      if (mode != kSumOnly) std::memcpy(&expected[offset], from, size);
      u32 crc = kernel.run(mode, seed, &copied[offset], from, size);
      finish_streaming();
      right = right && copied == expected && crc == kernels().back().run(kSumOnly, seed, nullptr, from, size);
    }
    std::printf("%s: %s\n", kernel.name, right ? "right" : "WRONG");
    ++(right ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
