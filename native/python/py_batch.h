// A Batch over Python's keys and buffers, which it keeps alive and exported until it is destroyed.
#pragma once

#include <nanobind/nanobind.h>

#include <deque>

#include "client/batch.h"

namespace tensorway {

namespace nb = nanobind;

class PyBatch : public Batch {
 public:
  // `values` is None for a call that has none. `adapt(piece, writable)` gets each piece that cannot be used
  // as it is, and returns a plain buffer for it or raises.
  PyBatch(nb::bytes space, nb::handle keys, nb::handle values, bool writable, nb::handle adapt);
  PyBatch(const PyBatch&) = delete;

  void allocate(std::span<const Item> round) override;
  void expect_bytes();

  nb::list spans() const;
  nb::bytes statuses() const;
  nb::bytes sizes() const;
  nb::list values() const;

 private:
  struct Export : Py_buffer {
    Export() : Py_buffer{} {}
    ~Export() { PyBuffer_Release(this); }
  };

  void add_key(nb::bytes space, nb::handle key);
  void add_piece(nb::handle piece, bool writable, nb::handle adapt);
  bool add_buffer(nb::handle piece, bool writable);
  bool add_tensor(nb::handle piece);

  std::deque<Export> exports_;
  std::vector<nb::object> owners_;
};

// Lets instances of exactly this type be read through DLPack's C interface, if it has one.
void register_tensor_type(nb::handle type);
[[noreturn]] void raise_usage_error(nb::str message);

}  // namespace tensorway
