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
  static constexpr std::int64_t kHost = -1;  // in place of a CUDA device's number

  // `values` is None for a call that has none. `adapt(piece, writable)` gets each piece that cannot be used
  // as it is, and raises, or returns a plain buffer for it, or its address, size, device and owner.
  PyBatch(nb::bytes space, nb::handle keys, nb::handle values, bool writable, nb::handle adapt);
  PyBatch(const PyBatch&) = delete;

  void allocate(std::span<const Item> round) override;
  void expect_bytes(bool writable);
  // Gives each key one block of `owner`, whose runs are PageRuns, as its value.
  void add_blocks(nb::bytes runs, nb::list ids, nb::object owner);

  // A piece in a GPU's memory must be given a place in the host's before any bytes move.
  bool uses_gpu() const { return !gpu_pieces_.empty(); }
  nb::bytes gpu_pieces() const;
  void stage(nb::bytes addresses, nb::object owner);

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

  // A stretch of memory that each block has.
  struct PageRun {
    u64 address, size, block_stride;  // the stride wraps round if it is negative
    std::int64_t device;
  };
  struct GpuPiece {
    u64 key, address, size;
    std::int64_t device;
  };

  void add_memory(u64 address, u64 size, std::int64_t device);
  void make_names(std::string_view space);
  void add_piece(nb::handle piece, bool writable, nb::handle adapt);
  bool add_buffer(nb::handle piece, bool writable);
  bool add_tensor(nb::handle piece);

  Exports exports_;
  nb::object values_;
  std::vector<nb::object> owners_;
  std::vector<GpuPiece> gpu_pieces_;
  std::vector<u64> gpu_places_;  // of each of those in pieces_
  bool allocates_writable_ = false;
};

// Lets instances of exactly this type be read through DLPack's C interface, if it has one.
void register_tensor_type(nb::handle type);
[[noreturn]] void raise_usage_error(nb::str message);

}  // namespace tensorway
