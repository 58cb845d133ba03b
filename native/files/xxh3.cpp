#include "files/xxh3.h"

#include <array>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tensorway {
namespace {

// The constants of the XXH3 specification.
constexpr u64 kSmall[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr u64 kLarge[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63,
                          0x27D4EB2F165667C5};
constexpr char kSecret[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb"
    "\x72\x40\xa4\xa4\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb"
    "\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d\x8a\x51\xe0\x4b\xcd\xb4\x59\x31"
    "\xc8\x9f\x7e\xc9\xd9\x78\x73\x64\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e\x2b\x16\xbe\x58\x7d\x47\xa1\xfc"
    "\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";
constexpr u64 kStripeBytes = 64, kBlockStripes = 16;

using Lanes = std::array<u64, 8>;

u64 secret(u64 at) { return load<u64>(kSecret + at); }

u64 fold(u64 a, u64 b) {
  auto product = static_cast<unsigned __int128>(a) * b;
  return u64(product) ^ u64(product >> 64);
}

u64 avalanche(u64 hash) {
  hash = (hash ^ hash >> 37) * 0x165667919E3779F9;
  return hash ^ hash >> 32;
}

u64 mix(const void* data, u64 at) {
  auto [low, high] = load<std::array<u64, 2>>(data);
  return fold(low ^ secret(at), high ^ secret(at + 8));
}

u64 up_to_16(const u8* data, u64 size) {
  if (size > 8) {
    u64 low = load<u64>(data) ^ secret(24) ^ secret(32), high = load<u64>(data + size - 8) ^ secret(40) ^ secret(48);
    return avalanche(size + __builtin_bswap64(low) + high + fold(low, high));
  }
  if (size > 3) {
    u64 hash = (load<u32>(data + size - 4) + (u64(load<u32>(data)) << 32)) ^ secret(8) ^ secret(16);
    hash = (hash ^ std::rotl(hash, 49) ^ std::rotl(hash, 24)) * 0x9FB21C651E98DF25;
    hash = (hash ^ ((hash >> 35) + size)) * 0x9FB21C651E98DF25;
    return hash ^ hash >> 28;
  }
  u64 hash = secret(56) ^ secret(64);
  if (size)
    hash = u32(data[size - 1] | size << 8 | data[0] << 16 | u32(data[size / 2]) << 24) ^ u32(secret(0) ^ secret(4));
  hash = (hash ^ hash >> 33) * kLarge[1];
  hash = (hash ^ hash >> 29) * kLarge[2];
  return hash ^ hash >> 32;
}

u64 up_to_240(const u8* data, u64 size) {
  u64 hash = size * kLarge[0];
  if (size <= 128) {
    for (u64 at = 0; 2 * at < size; at += 16) hash += mix(data + at, 2 * at) + mix(data + size - 16 - at, 2 * at + 16);
    return avalanche(hash);
  }
  for (u64 at = 0; at < 128; at += 16) hash += mix(data + at, at);
  hash = avalanche(hash);
  for (u64 at = 128; at + 16 <= size; at += 16) hash += mix(data + at, at - 125);
  return avalanche(hash + mix(data + size - 16, 119));
}

void add_stripes(Lanes& lanes, const u8* data, u64 stripes, u64 at) {
  for (; stripes--; data += kStripeBytes, at += 8) {
    for (u64 lane = 0; lane < lanes.size(); ++lane) {
      u64 value = load<u64>(data + 8 * lane), keyed = value ^ secret(at + 8 * lane);
      lanes[lane ^ 1] += value;
      lanes[lane] += u32(keyed) * (keyed >> 32);
    }
  }
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void add_stripes_avx2(Lanes& lanes, const u8* data, u64 stripes, u64 at) {
  for (u64 half : {0, 32}) {
    auto* sums = reinterpret_cast<__m256i*>(lanes.data() + half / 8);
    __m256i products = _mm256_loadu_si256(sums), values = _mm256_setzero_si256();
    for (u64 i = 0; i < stripes; ++i) {
      __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data + i * kStripeBytes + half));
      __m256i keyed = value ^ _mm256_loadu_si256(reinterpret_cast<const __m256i*>(kSecret + at + 8 * i + half));
      products = _mm256_add_epi64(products, _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
      values = _mm256_add_epi64(values, value);
    }
    _mm256_storeu_si256(sums, _mm256_add_epi64(products, _mm256_shuffle_epi32(values, _MM_SHUFFLE(1, 0, 3, 2))));
  }
}
#endif

u64 longer(const u8* data, u64 size) {
  auto add = add_stripes;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) add = add_stripes_avx2;
#endif
  Lanes lanes{kSmall[2], kLarge[0], kLarge[1], kLarge[2], kLarge[3], kSmall[1], kLarge[4], kSmall[0]};
  const u8* last = data + size - kStripeBytes;
  u64 stripes = (size - 1) / kStripeBytes;
  for (; stripes >= kBlockStripes; stripes -= kBlockStripes, data += kBlockStripes * kStripeBytes) {
    add(lanes, data, kBlockStripes, 0);
    for (u64 i = 0; i < lanes.size(); ++i) lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ secret(128 + 8 * i)) * kSmall[0];
  }
  add(lanes, data, stripes, 0);
  add(lanes, last, 1, 121);
  u64 hash = size * kLarge[0];
  for (u64 i = 0; i < lanes.size(); i += 2) hash += mix(&lanes[i], 11 + 8 * i);
  return avalanche(hash);
}

}  // namespace

u64 xxh3(const u8* data, u64 size) {
  return size <= 16 ? up_to_16(data, size) : size <= 240 ? up_to_240(data, size) : longer(data, size);
}

}  // namespace tensorway
