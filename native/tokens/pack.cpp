#include "tokens/pack.h"

#include <cstring>
#include <numeric>

namespace tensorway {
namespace {

template <class Token>
Token load(const u8* data, u64 at) {
  Token token;
  std::memcpy(&token, data + at * sizeof token, sizeof token);
  return token;
}

// The place after the first eos from `at` on, or `count`. Whole blocks are tested without a branch, which vectorises.
template <class Token>
u64 after_eos(const u8* data, u64 at, u64 count, Token eos) {
  constexpr u64 kBlock = 64;
  for (; at + kBlock <= count; at += kBlock) {
    Token found = 0;
    for (u64 i = 0; i < kBlock; ++i) found |= load<Token>(data, at + i) == eos;
    if (found) break;
  }
  while (at < count) {
    if (load<Token>(data, at++) == eos) break;
  }
  return at;
}

template <class Token>
void pack(std::span<const TokenPiece> pieces, TokenFormat format, std::int64_t* tokens, std::int64_t* positions) {
  for (auto [data, count, adds_eos] : pieces) {
    for (u64 i = 0; i < count; ++i) tokens[i] = load<Token>(data, i);
    if (adds_eos) tokens[count] = format.eos;
    u64 size = count + adds_eos;
    for (u64 start = 0, end; start < size; start = end) {
      end = format.has_stored_eos && !adds_eos ? after_eos(data, start, count, Token(format.eos)) : size;
      std::iota(positions + start, positions + end, std::int64_t{0});
    }
    tokens += size;
    positions += size;
  }
}

}  // namespace

void pack_tokens(std::span<const TokenPiece> pieces, TokenFormat format, std::int64_t* tokens,
                 std::int64_t* positions) {
  auto as = pack<std::int64_t>;
  if (format.width == 1) as = format.is_signed ? pack<std::int8_t> : pack<std::uint8_t>;
  if (format.width == 2) as = format.is_signed ? pack<std::int16_t> : pack<std::uint16_t>;
  if (format.width == 4) as = format.is_signed ? pack<std::int32_t> : pack<std::uint32_t>;
  as(pieces, format, tokens, positions);
}

}  // namespace tensorway
