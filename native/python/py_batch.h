// A Batch over Python's keys and buffers, which it keeps alive and exported until it is destroyed.
#pragma once

#include <nanobind/nanobind.h>

#include <forward_list>
#include <utility>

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
  // They never move, since an exporter may know one by its address.
  class Exports {
   public:
    ~Exports() {
      for (auto& block : full_) release(block);
      release(last_);
    }
    void reserve(u64 count) { last_.reserve(count); }
    Py_buffer& add() {
      if (last_.size() == last_.capacity()) full_.push_front(std::exchange(last_, {})), last_.reserve(kBlock);
      return last_.emplace_back();
    }

   private:
    static constexpr u64 kBlock = 256;
    static void release(std::vector<Py_buffer>& block) {
      for (Py_buffer& view : block) PyBuffer_Release(&view);
    }
    std::vector<Py_buffer> last_;
    std::forward_list<std::vector<Py_buffer>> full_;
  };

  void make_names(std::string_view space);
  void add_piece(nb::handle piece, bool writable, nb::handle adapt);
  bool add_buffer(nb::handle piece, bool writable);
  bool add_tensor(nb::handle piece);

  Exports exports_;
  nb::object values_;
  std::vector<nb::object> owners_;
};

// Lets instances of exactly this type be read through DLPack's C interface, if it has one.
void register_tensor_type(nb::handle type);
[[noreturn]] void raise_usage_error(nb::str message);

}  // namespace tensorway
