#include "python/weights.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>

#include "weights/checksum.h"
#include "weights/delta.h"

namespace tensorway {
namespace {

using namespace nb::literals;

template <class T>
using Array = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class T>
std::span<T> span(const Array<T>& array) {
  return {array.data(), array.size()};
}

Checksum checksum(Array<const u8> data, Array<const u64> positions) {
  if (positions.size() ? data.size() % positions.size() : data.size()) throw nb::value_error("The runs are unequal.");
  return without_gil([&] { return tensor_checksum(span(data), span(positions)); });
}

nb::object find(Array<const u8> before, Array<const u8> after, u64 width, u64 most_bytes) {
  if (width != 1 && width != 2 && width != 4) throw nb::value_error("An element has 1, 2 or 4 bytes.");
  if (before.size() != after.size() || after.size() % width || after.size() > kMaxDeltaSourceBytes) {
    throw nb::value_error("The arrays must hold equally many whole elements, in at most 1 GiB.");
  }
  auto delta = without_gil([&] { return find_delta(span(before), span(after), width, most_bytes); });
  return delta ? nb::object(to_bytes(*delta)) : nb::none();
}

bool apply(Array<u8> data, Array<const u8> delta, bool undo) {
  return without_gil([&] { return apply_delta(span(data), span(delta), undo); });
}

}  // namespace

void bind_weights(nb::module_& m) {
  m.def("tensor_checksum", &checksum, "data"_a.noconvert(), "positions"_a.noconvert());
  m.def("find_delta", &find, "before"_a.noconvert(), "after"_a.noconvert(), "width"_a, "most_bytes"_a);
  m.def("apply_delta", &apply, "data"_a.noconvert(), "delta"_a.noconvert(), "undo"_a);
}

}  // namespace tensorway
