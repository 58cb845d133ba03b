#include "python/py_batch.h"

#include <nanobind/ndarray.h>

#include "python/common.h"

namespace tensorway {
namespace {

// The table behind `__dlpack_c_exchange_api__`, in DLPack's major version 1.
struct DlpackExchange {
  u32 major, minor;
  void *older, *allocate, *export_managed, *import_managed;
  int (*borrow)(void* object, nb::dlpack::dltensor* tensor);
};

PyTypeObject* tensor_type = nullptr;
const DlpackExchange* tensor_exchange = nullptr;

// A copy, so that code which runs meanwhile cannot change it.
nb::tuple snapshot(nb::handle sequence) {
  // The objects are often cold, and a key's text or a view's address lies past the first line.
  if (PyList_Check(sequence.ptr())) {
    for (Py_ssize_t i = 0; i < std::min<Py_ssize_t>(PyList_GET_SIZE(sequence.ptr()), 1024); ++i) {
      prefetch(PyList_GET_ITEM(sequence.ptr(), i), 3 * kLineBytes);
    }
  }
  PyObject* tuple = PySequence_Tuple(sequence.ptr());
  if (!tuple) throw nb::python_error();
  return nb::steal<nb::tuple>(tuple);
}

std::string_view key_text(nb::handle key, u64 position) {
  const char* data;
  Py_ssize_t size;
  if (PyUnicode_Check(key.ptr())) {
    if (!(data = PyUnicode_AsUTF8AndSize(key.ptr(), &size))) {
      PyErr_Clear();
      raise_usage_error(nb::str("Key {} is not valid Unicode. Pass it as bytes.").format(position));
    }
  } else if (PyBytes_Check(key.ptr())) {
    data = PyBytes_AS_STRING(key.ptr()), size = PyBytes_GET_SIZE(key.ptr());
  } else {
    PyErr_Format(PyExc_TypeError, "Key %zu is of type %s. A key is str or bytes.", position,
                 Py_TYPE(key.ptr())->tp_name);
    throw nb::python_error();
  }
  if (u64(size) > kMaxKeyBytes) {
    raise_usage_error(nb::str("Key {} has {} bytes, and the limit is {}. Use a hash of it as the key.")
                          .format(position, size, kMaxKeyBytes));
  }
  return {data, u64(size)};
}

// Pointers to Python objects mean nothing to another process.
bool holds_objects(PyObject* piece) {
  Py_buffer view;
  if (PyObject_GetBuffer(piece, &view, PyBUF_RECORDS_RO) < 0) {
    PyErr_Clear();  // NumPy has no format for some dtypes, plain ones such as dates among them
    return nb::getattr(nb::getattr(piece, "dtype", nb::none()), "hasobject", nb::none()).is(Py_True);
  }
  bool found = false, in_field_name = false;
  for (const char* code = view.format; code && *code; ++code) {
    in_field_name ^= *code == ':';
    found |= *code == 'O' && !in_field_name;
  }
  PyBuffer_Release(&view);
  return found;
}

template <class Field>
nb::bytes bytes_for(std::span<const Item> items, auto field_of) {
  PyObject* bytes = PyBytes_FromStringAndSize(nullptr, items.size() * sizeof(Field));
  if (!bytes) throw nb::python_error();
  for (char* to = PyBytes_AS_STRING(bytes); const Item& item : items) {
    Field field = field_of(item);
    to = std::copy_n(reinterpret_cast<char*>(&field), sizeof field, to);
  }
  return nb::steal<nb::bytes>(bytes);
}

}  // namespace

void register_tensor_type(nb::handle type) {
  nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return;
  auto* exchange = static_cast<DlpackExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (exchange->major != 1 || !exchange->borrow) return;
  tensor_exchange = exchange;
  tensor_type = reinterpret_cast<PyTypeObject*>(type.ptr());
}

void raise_usage_error(nb::str message) {
  PyErr_SetObject(nb::module_::import_("tensorway.errors").attr("UsageError").ptr(), message.ptr());
  throw nb::python_error();
}

PyBatch::PyBatch(nb::bytes space, nb::handle keys, nb::handle values, bool writable, nb::handle adapt) {
  nb::tuple key_list = snapshot(keys);
  items.reserve(stamps.keys = key_list.size());
  for (nb::handle key : key_list) items.push_back({.name = key_text(key, items.size()), .position = u32(items.size())});
  make_names(view(space));
  if (values.is_none()) return;

  values_ = snapshot(values);
  nb::tuple value_list = nb::borrow<nb::tuple>(values_);
  if (value_list.size() != items.size()) {
    raise_usage_error(nb::str("There are {} keys but {} {}. Pass one for each key.")
                          .format(items.size(), value_list.size(), writable ? "buffers" : "values"));
  }
  pieces_.reserve(items.size());
  exports_.reserve(items.size());
  first_piece_.reserve(items.size() + 1);
  first_piece_.push_back(0);
  for (Item& item : items) {
    nb::handle value = PyTuple_GET_ITEM(value_list.ptr(), item.position);
    if (PyList_Check(value.ptr()) || PyTuple_Check(value.ptr())) {
      nb::tuple pieces = snapshot(value);
      owners_.push_back(pieces);
      for (nb::handle piece : pieces) add_piece(piece, writable, adapt);
    } else {
      add_piece(value, writable, adapt);
    }
    for (u64 i = first_piece_.back(); i < pieces_.size(); ++i) item.size += pieces_[i].size;
    first_piece_.push_back(pieces_.size());
  }
}

// Turns each item's key into its name.
void PyBatch::make_names(std::string_view space) {
  u64 bytes = 0;
  for (const Item& item : items) bytes += sizeof(NameHeader) + space.size() + item.name.size();
  names_.resize(bytes);
  for (char* name = names_.data(); Item& item : items) {
    NameHeader header{u16(space.size()), u16(item.name.size())};
    std::memcpy(name, &header, sizeof header);
    std::ranges::copy(item.name, std::ranges::copy(space, name + sizeof header).out);
    item.name = {name, header.name_bytes()};
    name += item.name.size();
  }
  for (Item& item : items) item.hash = crc32c(item.name.data(), item.name.size());
}

void PyBatch::add_piece(nb::handle piece, bool writable, nb::handle adapt) {
  if (Py_TYPE(piece.ptr()) == tensor_type ? add_tensor(piece) : add_buffer(piece, writable)) return;
  nb::object adapted = adapt(piece, writable);
  if (PyTuple_Check(adapted.ptr())) {
    add_memory(nb::cast<u64>(adapted[0]), nb::cast<u64>(adapted[1]), nb::cast<std::int64_t>(adapted[2]));
    owners_.push_back(std::move(adapted));
  } else if (!add_buffer(adapted, writable)) {
    throw nb::type_error("This value has no plain buffer.");
  }
}

void PyBatch::add_memory(u64 address, u64 size, std::int64_t device) {
  if (device != kHost && size) {
    gpu_pieces_.push_back({first_piece_.size() - 1, address, size, device});
    gpu_places_.push_back(pieces_.size());
  }
  pieces_.push_back({reinterpret_cast<u8*>(address), size});
}

void PyBatch::add_blocks(nb::bytes table, nb::list ids, nb::object owner) {
  if (ids.size() != items.size() || !first_piece_.empty()) throw nb::value_error("Each key needs one block.");
  values_ = std::move(owner);
  std::span runs(static_cast<const PageRun*>(table.data()), table.size() / sizeof(PageRun));
  u64 block_bytes = 0;
  bool on_host = true;
  for (const PageRun& run : runs) block_bytes += run.size, on_host &= run.device == kHost;
  pieces_.reserve(items.size() * runs.size());
  first_piece_.reserve(items.size() + 1);
  first_piece_.push_back(0);
  for (Item& item : items) {
    u64 id = nb::cast<u64>(ids[item.position]);
    if (on_host) {
      pieces_.resize(pieces_.size() + runs.size());
      std::ranges::transform(runs, pieces_.end() - runs.size(), [id](const PageRun& run) {
        return Span{reinterpret_cast<u8*>(run.address + id * run.block_stride), run.size};
      });
    } else {
      for (const PageRun& run : runs) add_memory(run.address + id * run.block_stride, run.size, run.device);
    }
    item.size = block_bytes;
    first_piece_.push_back(pieces_.size());
  }
}

nb::bytes PyBatch::gpu_pieces() const { return nb::bytes(gpu_pieces_.data(), gpu_pieces_.size() * sizeof(GpuPiece)); }

void PyBatch::stage(nb::bytes addresses, nb::object owner) {
  if (addresses.size() != gpu_places_.size() * sizeof(u8*)) throw nb::value_error("Each piece needs an address.");
  owners_.push_back(std::move(owner));
  for (u64 i = 0; i < gpu_places_.size(); ++i) {
    pieces_[gpu_places_[i]].data = load<u8*>(addresses.c_str() + i * sizeof(u8*));
  }
}

bool PyBatch::add_buffer(nb::handle piece, bool writable) {
  if (!PyObject_CheckBuffer(piece.ptr())) return false;
  Py_buffer& view = exports_.add();
  if (PyObject_GetBuffer(piece.ptr(), &view, PyBUF_C_CONTIGUOUS) < 0) return PyErr_Clear(), false;
  if ((writable && view.readonly) || (u64(view.itemsize) >= sizeof(PyObject*) && holds_objects(piece.ptr()))) {
    return false;
  }
  pieces_.push_back({static_cast<u8*>(view.buf), u64(view.len)});
  return true;
}

bool PyBatch::add_tensor(nb::handle piece) {
  nb::dlpack::dltensor tensor;
  if (tensor_exchange->borrow(piece.ptr(), &tensor) != 0) return PyErr_Clear(), false;
  u64 count = 1;
  for (int axis = tensor.ndim; axis--; count *= tensor.shape[axis]) {
    if (tensor.strides && tensor.shape[axis] > 1 && u64(tensor.strides[axis]) != count) return false;
  }
  // Conjugation and negation are flags that DLPack does not show. A contiguous tensor can have the first if
  // it is complex, and the second if it is one element of such a tensor.
  u64 bits = tensor.dtype.bits * tensor.dtype.lanes;
  bool on_gpu = tensor.device.device_type == nb::device::cuda::value;
  if ((!on_gpu && tensor.device.device_type != nb::device::cpu::value) || !tensor.data || count < 2 || bits % 8 != 0 ||
      tensor.dtype.code == u8(nb::dlpack::dtype_code::Complex)) {
    return false;
  }
  // A view whose storage was freed, as FSDP frees parameters, has its offset for an address. Asking costs more
  // than all the above, and mapped memory lies far higher.
  u8* data = static_cast<u8*>(tensor.data) + tensor.byte_offset;
  if (u64(data) >> 38 == 0 && nb::cast<u64>(piece.attr("untyped_storage")().attr("data_ptr")()) == 0) return false;
  add_memory(u64(data), count * (bits / 8), on_gpu ? tensor.device.device_id : kHost);
  return true;
}

void PyBatch::expect_bytes(bool writable) {
  allocates = true, allocates_writable_ = writable;
  pieces_.assign(items.size(), {});
  owners_.assign(items.size(), nb::none());
  for (u64 i = 0; i <= items.size(); ++i) first_piece_.push_back(i);
}

void PyBatch::allocate(std::span<const Item> round) {
  WithoutGil::interlude([&] {
    for (const Item& item : round) {
      if (item.status != Status::kOk) continue;
      PyObject* bytes =
          (allocates_writable_ ? PyByteArray_FromStringAndSize : PyBytes_FromStringAndSize)(nullptr, item.size);
      if (!bytes) throw nb::python_error();
      owners_[item.position] = nb::steal(bytes);
      char* data = allocates_writable_ ? PyByteArray_AS_STRING(bytes) : PyBytes_AS_STRING(bytes);
      pieces_[item.position] = {reinterpret_cast<u8*>(data), item.size};
    }
  });
}

nb::list PyBatch::spans() const {
  nb::list spans;
  for (const Span& piece : pieces_) {
    if (piece.size) spans.append(nb::make_tuple(u64(piece.data), piece.size));
  }
  return spans;
}

nb::bytes PyBatch::statuses() const {
  return bytes_for<Status>(items, [](const Item& item) { return std::min(item.status, Status::kUnavailable); });
}

nb::bytes PyBatch::sizes() const {
  return bytes_for<u64>(items, [](const Item& item) {
    return item.status == Status::kOk || item.status == Status::kSizeMismatch ? item.size : 0;
  });
}

nb::list PyBatch::values() const {
  nb::list values;
  for (const Item& item : items) values.append(item.status == Status::kOk ? owners_.at(item.position) : nb::none());
  return values;
}

}  // namespace tensorway
