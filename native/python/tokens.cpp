#include "python/tokens.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <bit>
#include <vector>

#include "tokens/pack.h"

namespace tensorway {
namespace {

using namespace nb::literals;
using Rows = nb::ndarray<std::int64_t, nb::ndim<2>, nb::c_contig>;

void pack(nb::list stored, Rows cuts, u64 width, bool is_signed, std::int64_t eos, bool has_stored_eos, Rows tokens,
          Rows positions) {
  if (cuts.shape(0) != stored.size() || cuts.shape(1) != 2 || width > 8 || !std::has_single_bit(width)) {
    throw nb::index_error("Each piece needs a cut, and its tokens a width.");
  }
  // The list may change while the GIL is released.
  nb::tuple held(stored);
  std::vector<TokenPiece> pieces;
  pieces.reserve(held.size());
  u64 total = 0;
  for (nb::handle each : held) {
    std::string_view data = view(nb::cast<nb::bytes>(each));
    u64 left = cuts(pieces.size(), 0), count = cuts(pieces.size(), 1);
    if (left > data.size() / width || count > left + 1) throw nb::index_error("A cut is outside its tokens.");
    auto end = reinterpret_cast<const u8*>(data.data() + data.size());
    pieces.push_back({end - left * width, std::min(count, left), count > left});
    total += count;
  }
  if (total != tokens.size() || total != positions.size()) throw nb::index_error("The pieces do not fill the batch.");
  without_gil([&] { pack_tokens(pieces, {width, is_signed, eos, has_stored_eos}, tokens.data(), positions.data()); });
}

}  // namespace

void bind_tokens(nb::module_& m) {
  m.def("pack_tokens", &pack, "stored"_a, "cuts"_a, "width"_a, "is_signed"_a, "eos"_a, "has_stored_eos"_a,
        "tokens"_a.noconvert(), "positions"_a.noconvert());
}

}  // namespace tensorway
