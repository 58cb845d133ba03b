#include "copy/crc32c.h"

#include <algorithm>
#include <array>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <asm/hwcap.h>
#include <sys/auxv.h>
#define CRC_TARGET __attribute__((target("+crc")))
#endif

namespace tensorway {
namespace {

// Polynomials over GF(2) modulo Castagnoli's, bit-reflected: the top bit is x^0.
constexpr u32 multiply(u32 a, u32 b) {
  u32 product = 0;
  for (; a; a <<= 1, b = (b >> 1) ^ (-(b & 1) & 0x82F63B78)) product ^= -(a >> 31) & b;
  return product;
}

constexpr auto kSquares = [] {
  std::array<u32, 64> squares{1u << 30};
  for (int i = 1; i < 64; ++i) squares[i] = multiply(squares[i - 1], squares[i - 1]);
  return squares;
}();

// Returns state * x^bits, which is the register after that many zero bits.
constexpr u32 shift(u32 state, u64 bits) {
  for (; bits; bits &= bits - 1) state = multiply(kSquares[std::countr_zero(bits)], state);
  return state;
}
constexpr u32 x_to_the(u64 power) { return shift(1u << 31, power); }

template <u64 Bytes>
u32 skip_zeros(u32 state) {
  static constexpr auto table = [] {
    std::array<u32, 1024> table{};
    for (u32 i = 0, factor = x_to_the(8 * Bytes); i < 1024; ++i) {
      table[i] = multiply(factor, (i % 256) << (i / 256 * 8));
    }
    return table;
  }();
  return table[state & 255] ^ table[256 + (state >> 8 & 255)] ^ table[512 + (state >> 16 & 255)] ^
         table[768 + (state >> 24)];
}

template <Mode M, class Word>
Word move_word(u8* to, const u8* from, u64 at) {
  Word word = load<Word>(from + at);
  if (M != kSumOnly) std::memcpy(to + at, &word, sizeof word);
  return word;
}

template <Mode M>
u32 portable(u32 state, u8* to, const u8* from, u64 size, const u8*) {
  u64 at = 0;
  for (; at + 8 <= size; at += 8) {
    u64 word = move_word<M, u64>(to, from, at);
    state = skip_zeros<8>(state ^ u32(word)) ^ skip_zeros<4>(word >> 32);
  }
  for (; at < size; ++at) state = skip_zeros<1>(state ^ move_word<M, u8>(to, from, at));
  return state;
}

#ifdef CRC_TARGET
#if defined(__x86_64__)
CRC_TARGET inline u32 step(u32 state, u64 word) { return _mm_crc32_u64(state, word); }
CRC_TARGET inline u32 step(u32 state, u8 byte) { return _mm_crc32_u8(state, byte); }
inline void stream_line(u8* to, const u8* from) {
  for (u64 i = 0; i < kLineBytes; i += 16) _mm_stream_si128((__m128i*)(to + i), load<__m128i>(from + i));
}
#else
CRC_TARGET inline u32 step(u32 state, u64 word) { return __crc32cd(state, word); }
CRC_TARGET inline u32 step(u32 state, u8 byte) { return __crc32cb(state, byte); }
// Arm cores see a run of whole-line stores and stop allocating by themselves.
inline void stream_line(u8* to, const u8* from) { std::memcpy(to, from, kLineBytes); }
#endif

template <Mode M>
CRC_TARGET inline u32 one_lane(u32 state, u8* to, const u8* from, u64 at, u64 end) {
  for (; at + 8 <= end; at += 8) state = step(state, move_word<M, u64>(to, from, at));
  for (; at < end; ++at) state = step(state, move_word<M, u8>(to, from, at));
  return state;
}

// Streaming stores want whole lines, so they start at the destination's first line boundary.
template <Mode M>
u64 head_bytes(const u8* to, u64 size) {
  return M == kSumOnly ? 0 : std::min(size, -reinterpret_cast<u64>(to) % kLineBytes);
}

// A stream asks only for the second-level cache, which can have several times as many lines on their way.
template <Mode M>
inline void prefetch_ahead(const u8* to, const u8* ahead, u64 at) {
  __builtin_prefetch(reinterpret_cast<const u8*>(u64(ahead) + at), 0, M == kStream ? 2 : 3);
  if (M == kCopy) __builtin_prefetch(to + at + kPrefetchBytes, 1);
}

// The CRC instruction takes three cycles and a new one can start on each, so three lanes run side by side.
// They are short, so that memory still sees one sequential stream.
template <Mode M>
CRC_TARGET u32 three_lanes(u32 state, u8* to, const u8* from, u64 size, const u8* ahead) {
  constexpr u64 kLane = 5 * kLineBytes;
  u64 at = head_bytes<M>(to, size);
  state = one_lane<M>(state, to, from, 0, at);
  for (; at + 3 * kLane <= size; at += 3 * kLane) {
    u32 lanes[3] = {state, 0, 0};
    for (u64 line = at; line < at + kLane; line += kLineBytes) {
      for (u64 start = line; start < line + 3 * kLane; start += kLane) {
        prefetch_ahead<M>(to, ahead, start);
        if (M == kCopy) std::memcpy(to + start, from + start, kLineBytes);
        if (M == kStream) stream_line(to + start, from + start);
      }
      for (u64 word = line; word < line + kLineBytes; word += 8) {
        for (int i = 0; i < 3; ++i) lanes[i] = step(lanes[i], load<u64>(from + word + i * kLane));
      }
    }
    state = skip_zeros<kLane>(skip_zeros<kLane>(lanes[0]) ^ lanes[1]) ^ lanes[2];
  }
  for (; M == kStream && at + kLineBytes <= size; at += kLineBytes) {
    prefetch_ahead<M>(to, ahead, at);
    stream_line(to + at, from + at);
    state = one_lane<kSumOnly>(state, nullptr, from, at, at + kLineBytes);
  }
  return one_lane<M>(state, to, from, at, size);
}
#endif

#if defined(__x86_64__)
// Carry-less multiplication folds each block into the next, leaving one block with the same CRC.
constexpr u64 kBlockBytes = 128;
constexpr u64 kFoldLow = x_to_the(8 * kBlockBytes + 31), kFoldHigh = x_to_the(8 * kBlockBytes - 33);

template <Mode M>
__attribute__((target("sse4.2,avx2,vpclmulqdq"))) u32 folded(u32 state, u8* to, const u8* from, u64 size,
                                                             const u8* ahead) {
  if (size < 2 * kBlockBytes) return one_lane<M>(state, to, from, 0, size);
  const __m256i factors = _mm256_set_epi64x(kFoldHigh, kFoldLow, kFoldHigh, kFoldLow);
  u64 at = head_bytes<M>(to, size);
  __m256i carried[4] = {_mm256_set_epi64x(0, 0, 0, one_lane<M>(state, to, from, 0, at))}, block[4] = {};
  for (; at + kBlockBytes <= size; at += kBlockBytes) {
    prefetch_ahead<M>(to, ahead, at);
    prefetch_ahead<M>(to, ahead, at + kLineBytes);
    for (int i = 0; i < 4; ++i) {
      __m256i bytes = _mm256_loadu_si256((const __m256i*)(from + at) + i);
      if (M == kCopy) _mm256_storeu_si256((__m256i*)(to + at) + i, bytes);
      if (M == kStream) _mm256_stream_si256((__m256i*)(to + at) + i, bytes);
      block[i] = bytes ^ carried[i];
      carried[i] =
          _mm256_clmulepi64_epi128(block[i], factors, 0x00) ^ _mm256_clmulepi64_epi128(block[i], factors, 0x11);
    }
  }
  const __m256i last[4] = {block[0], block[1], block[2], block[3]};
  state = one_lane<kSumOnly>(0, nullptr, reinterpret_cast<const u8*>(last), 0, kBlockBytes);
  return one_lane<M>(state, to, from, at, size);
}

// The same with one instruction for each line, which adds about a tenth to a stream's speed.
template <Mode M>
__attribute__((target("sse4.2,avx512f,vpclmulqdq"))) u32 folded_wide(u32 state, u8* to, const u8* from, u64 size,
                                                                     const u8* ahead) {
  if (size < 2 * kBlockBytes) return one_lane<M>(state, to, from, 0, size);
  const __m512i factors = _mm512_set4_epi64(kFoldHigh, kFoldLow, kFoldHigh, kFoldLow);
  u64 at = head_bytes<M>(to, size);
  __m512i carried[2] = {_mm512_maskz_set1_epi64(1, one_lane<M>(state, to, from, 0, at))}, block[2] = {};
  for (; at + kBlockBytes <= size; at += kBlockBytes) {
    for (int i = 0; i < 2; ++i) {
      prefetch_ahead<M>(to, ahead, at + i * kLineBytes);
      __m512i bytes = _mm512_loadu_si512((const __m512i*)(from + at) + i);
      if (M == kCopy) _mm512_storeu_si512((__m512i*)(to + at) + i, bytes);
      if (M == kStream) _mm512_stream_si512((__m512i*)(to + at) + i, bytes);
      block[i] = bytes ^ carried[i];
      carried[i] =
          _mm512_clmulepi64_epi128(block[i], factors, 0x00) ^ _mm512_clmulepi64_epi128(block[i], factors, 0x11);
    }
  }
  const __m512i last[2] = {block[0], block[1]};
  state = one_lane<kSumOnly>(0, nullptr, reinterpret_cast<const u8*>(last), 0, kBlockBytes);
  return one_lane<M>(state, to, from, at, size);
}
#endif

#define KERNEL(name, function)                                       \
  Kernel {                                                           \
    name, { function<kSumOnly>, function<kCopy>, function<kStream> } \
  }

std::vector<Kernel> detect_kernels() {
  std::vector<Kernel> found;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq")) {
    found.push_back(KERNEL("avx512", folded_wide));
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
    found.push_back(KERNEL("vpclmulqdq", folded));
  }
  if (__builtin_cpu_supports("sse4.2")) found.push_back(KERNEL("sse4.2", three_lanes));
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_CRC32) found.push_back(KERNEL("armv8-crc", three_lanes));
#endif
  found.push_back(KERNEL("portable", portable));
  return found;
}

// Never destroyed: daemon threads may still be copying while the process exits.
const auto& kKernels = *new std::vector(detect_kernels());

}  // namespace

std::span<const Kernel> kernels() { return kKernels; }

u32 crc32c_join(u32 crc_a, u32 crc_b, u64 size_b) { return shift(crc_a, 8 * size_b) ^ crc_b; }

void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace tensorway
