// What the bindings of both modules share.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>

#include "base.h"
#include "python/gil.h"

namespace tensorway {

namespace nb = nanobind;
using Released = nb::call_guard<WithoutGil>;

inline std::string_view view(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes to_bytes(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Saturates at a century, and never rounds a duration down to "none".
inline u64 to_ns(double seconds) { return seconds > 0 ? std::max<u64>(std::min(seconds, 3.2e9) * 1e9, 1) : 0; }

template <class Call>
auto without_gil(Call call) {
  WithoutGil released;
  return call();
}

inline void prepare_module() {
  // Daemon threads and forked children rightly hold objects at exit.
  nb::set_leak_warnings(false);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::system_error& error) {
      PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    }
  });
}

}  // namespace tensorway
