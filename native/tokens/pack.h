// Lays pieces of documents end to end as the 64-bit tokens and positions of a batch.
#pragma once

#include <cstdint>
#include <span>

#include "base.h"

namespace tensorway {

// Some stored tokens, in this host's byte order and at any alignment.
struct TokenPiece {
  const u8* data;
  u64 count;
  bool adds_eos;
};

struct TokenFormat {
  // 1, 2, 4 or 8 bytes.
  u64 width;
  bool is_signed;
  std::int64_t eos;
  // Whether positions start again after each stored eos, as well as with each piece.
  bool has_stored_eos;
};

// The outputs must have room for every token and added eos.
void pack_tokens(std::span<const TokenPiece> pieces, TokenFormat format, std::int64_t* tokens, std::int64_t* positions);

}  // namespace tensorway
