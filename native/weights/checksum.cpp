#include "weights/checksum.h"

#include <algorithm>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "weights/prefetch.h"

namespace tensorway {
namespace {

// A word's factor is that of its place in a block, which stays in the CPU's cache, times that of its block.
constexpr u64 kBlockWords = 1024;
constexpr u64 kBlockBytes = kBlockWords * sizeof(u32);

constexpr u64 splitmix(u64 n) {
  n = (n + 1) * 0x9e3779b97f4a7c15;
  n = (n ^ (n >> 30)) * 0xbf58476d1ce4e5b9;
  n = (n ^ (n >> 27)) * 0x94d049bb133111eb;
  return n ^ (n >> 31);
}

alignas(kLineBytes) constexpr auto kFactors = [] {
  std::array<std::array<u32, kBlockWords>, 2> factors;
  for (u64 i = 0; i < 2 * kBlockWords; ++i) factors[i % 2][i / 2] = splitmix(~i - 1) | 1;
  return factors;
}();

Checksum sum_words(const u8* data, u64 first, u64 count) {
  u64 low = 0, high = 0;
  for (u64 i = 0; i < count; ++i) {
    u32 word = load<u32>(data + i * sizeof(u32));
    low += u64{word} * kFactors[0][first + i];
    high += u64{word} * kFactors[1][first + i];
  }
  return {low, high};
}

#if defined(__x86_64__)
// By hand, since the compiler would widen each word with a shuffle, and fall behind the memory.
[[gnu::target("avx2")]] Checksum sum_words_avx2(const u8* data, u64 first, u64 count) {
  using Sums = u64 __attribute__((vector_size(32)));
  constexpr u64 kWords = sizeof(Sums) / sizeof(u32);
  Sums sums[2] = {};
  u64 i = 0;
  for (; i + kWords <= count; i += kWords) {
    prefetch_ahead(data + i * sizeof(u32));
    __m256i even = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(data + i * sizeof(u32)));
    __m256i odd = _mm256_srli_epi64(even, 32);
    for (u64 lane : {0, 1}) {
      __m256i factors = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(&kFactors[lane][first + i]));
      sums[lane] += Sums(_mm256_mul_epu32(even, factors)) + Sums(_mm256_mul_epu32(odd, _mm256_srli_epi64(factors, 32)));
    }
  }
  Checksum total = sum_words(data + i * sizeof(u32), first + i, count - i);
  for (u64 lane : {0, 1}) total[lane] += sums[lane][0] + sums[lane][1] + sums[lane][2] + sums[lane][3];
  return total;
}
#endif

Checksum sum_words_fastest(const u8* data, u64 first, u64 count) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return sum_words_avx2(data, first, count);
#endif
  return sum_words(data, first, count);
}

void add_run(Checksum& total, const u8* data, u64 size, u64 position) {
  while (size) {
    u64 offset = position % kBlockBytes, skew = position % sizeof(u32), bytes;
    Checksum sum;
    if (skew || size < sizeof(u32)) {
      // The rest of this word belongs to another part, and counts as zeros here.
      u8 word[sizeof(u32)] = {};
      bytes = std::min(size, sizeof(u32) - skew);
      std::memcpy(word + skew, data, bytes);
      sum = sum_words(word, offset / sizeof(u32), 1);
    } else {
      bytes = std::min(size / sizeof(u32) * sizeof(u32), kBlockBytes - offset);
      sum = sum_words_fastest(data, offset / sizeof(u32), bytes / sizeof(u32));
    }
    for (u64 lane : {0, 1}) total[lane] += sum[lane] * (splitmix(position / kBlockBytes * 2 + lane) | 1);
    data += bytes, position += bytes, size -= bytes;
  }
}

}  // namespace

Checksum tensor_checksum(std::span<const u8> data, std::span<const u64> positions) {
  Checksum total{};
  for (u64 i = 0; i < positions.size(); ++i) {
    u64 run = data.size() / positions.size();
    add_run(total, data.data() + i * run, run, positions[i]);
  }
  return total;
}

}  // namespace tensorway
