// The bindings, which only convert and check. src/tensorway/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include "client/connection.h"
#include "copy/helpers.h"
#include "python/common.h"
#include "python/py_batch.h"
#include "wire/session.h"

namespace tensorway {
namespace {

using namespace nb::literals;

void check_signals() {
  WithoutGil::interlude([] {
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
  });
}

u32 checked_end(const PyBatch& batch, u32 begin, std::optional<u32> given) {
  u32 end = given.value_or(batch.items.size());
  if (begin > end || end > batch.items.size()) throw nb::index_error("The range is outside the batch.");
  return end;
}

std::shared_ptr<RemoteMemory> to_remote(const nb::capsule& capsule) {
  return *static_cast<std::shared_ptr<RemoteMemory>*>(capsule.data(RemoteMemory::kCapsule));
}

void bind_copy(nb::module_& m) {
  m.def("set_copy_threads", &set_copy_threads, "threads"_a);
  m.def("kernels", [] {
    nb::list names;
    for (const Kernel& kernel : kernels()) names.append(kernel.name);
    return names;
  });
  m.def(
      "run_kernel",
      [](u64 kernel, u32 mode, u32 crc, u64 to, u64 from, u64 size) {
        if (kernel >= kernels().size() || mode > kStream) throw nb::index_error("No such kernel or mode.");
        crc = kernels()[kernel].run(Mode(mode), crc, (void*)to, (void*)from, size);
        finish_streaming();
        return crc;
      },
      "kernel"_a, "mode"_a, "crc"_a, "to"_a, "source"_a, "size"_a);
  m.def(
      "view_address",
      [](u64 address, Py_ssize_t size) {
        if (size < 0 || address == 0) throw nb::value_error("Not a range of memory.");
        return nb::steal(PyMemoryView_FromMemory((char*)address, size, PyBUF_WRITE));
      },
      "address"_a, "size"_a);
}

void bind_client(nb::module_& m) {
  m.def("register_tensor_type", &register_tensor_type, "tensor_type"_a);
  nb::class_<PyBatch>(m, "Batch")
      .def(nb::init<nb::bytes, nb::handle, nb::handle, bool, nb::handle>(), "namespace"_a, "keys"_a,
           "values"_a = nb::none(), "writable"_a = false, "adapt"_a = nb::none())
      .def("expect_bytes", &PyBatch::expect_bytes)
      .def("spans", &PyBatch::spans)
      .def("statuses", &PyBatch::statuses)
      .def("sizes", &PyBatch::sizes)
      .def("values", &PyBatch::values);

  nb::class_<Reader>(m, "Reader")
      .def(
          "get",
          [](Reader& self, PyBatch& batch, u32 begin, std::optional<u32> end) {
            self.get(batch, begin, checked_end(batch, begin, end));
          },
          "batch"_a, "begin"_a = 0, "end"_a = nb::none(), Released())
      .def(
          "exists", [](Reader& self, PyBatch& batch) { self.exists(batch); }, "batch"_a, Released())
      .def(
          "match_prefix", [](Reader& self, PyBatch& batch, double lease) { self.match_prefix(batch, to_ns(lease)); },
          "batch"_a, "lease"_a, Released());

  nb::class_<LocalReader, Reader>(m, "LocalReader")
      .def(
          "__init__",
          [](LocalReader* self, int memory_fd, int socket_fd, double timeout) {
            new (self) LocalReader(memory_fd, socket_fd, to_ns(timeout));
          },
          "memory_fd"_a, "socket_fd"_a, "timeout"_a, Released());

  nb::class_<Connection, Reader>(m, "Connection")
      .def(
          "__init__",
          [](Connection* self, int fd, LocalReader* local, u64 max_value_bytes, double timeout) {
            new (self) Connection(fd, local ? local->file : nullptr, max_value_bytes, to_ns(timeout), check_signals);
          },
          "fd"_a, "local"_a.none(), "max_value_bytes"_a, "timeout"_a)
      .def(
          "use_ucx",
          [](Connection& self, nb::capsule node) {
            without_gil([&, remote = to_remote(node)] { self.use_ucx(remote); });
          },
          "node"_a)
      .def(
          "put",
          [](Connection& self, PyBatch& batch, double ttl, u32 begin, std::optional<u32> end) {
            self.put(batch, begin, checked_end(batch, begin, end), to_ns(ttl));
          },
          "batch"_a, "ttl"_a, "begin"_a = 0, "end"_a = nb::none(), Released())
      .def(
          "delete", [](Connection& self, PyBatch& batch) { self.remove(batch); }, "batch"_a, Released())
      .def(
          "report_damage", [](Connection& self, PyBatch& batch) { self.report_damage(batch); }, "batch"_a, Released())
      .def(
          "control",
          [](Connection& self, nb::bytes message) {
            return to_bytes(without_gil([&, body = std::string(view(message))] { return self.control(body); }));
          },
          "message"_a);
}

void bind_file(nb::module_& m) {
  m.def(
      "file_bytes", [](u64 arena_bytes, u64 max_keys) { return Offsets({0, arena_bytes, max_keys}).end; },
      "arena_bytes"_a, "max_keys"_a);
  m.def("crc32c", [](nb::bytes data) { return crc32c(data.data(), data.size()); }, "data"_a);
  m.def(
      "crc32c_at", [](u64 address, u64 size) { return crc32c((void*)address, size); }, "address"_a, "size"_a,
      Released());
  m.def("make_huge_pages", &make_huge_pages, "fd"_a, "file_bytes"_a, Released());
  m.attr("FILE_MAGIC") = kFileMagic;
  m.attr("FILE_VERSION") = kFileVersion;
  m.attr("MAX_INDEX_KEYS") = kMaxIndexKeys;
  m.attr("MAX_NAMESPACE_BYTES") = kMaxNamespaceBytes;
  m.attr("MAX_WRITERS") = kMaxWriters;
  m.attr("STAGING_BYTES") = 2 * kSlotBytes;
}

nb::dict usage(Store& store) {
  auto [totals, reserved_bytes, checksum_failures] = without_gil([&] { return store.usage(); });
  nb::dict usage;
  usage["keys"] = totals.keys, usage["used_bytes"] = totals.value_bytes, usage["reserved_bytes"] = reserved_bytes;
  usage["evictions"] = totals.evictions, usage["expirations"] = totals.expirations;
  usage["checksum_failures"] = checksum_failures;
  return usage;
}

nb::dict traffic(Store& store, u32 transport) {
  if (transport >= kTransports) throw nb::index_error("No such transport.");
  const Counters& counters = store.file.shared().counters[transport];
  nb::dict traffic;
  traffic["hits"] = counters.hits[kMemoryTier].load(), traffic["misses"] = counters.misses.load();
  traffic["read_bytes"] = counters.read_bytes[kMemoryTier].load();
  traffic["puts"] = counters.puts.load(), traffic["written_bytes"] = counters.written_bytes.load();
  traffic["prefix_keys"] = counters.prefix_keys.load(), traffic["prefix_hits"] = counters.prefix_hits.load();
  return traffic;
}

nb::tuple list(Store& store, u32 cursor, std::optional<nb::bytes> space) {
  std::vector<Table::Listed> listed;
  auto wanted = space ? std::optional(view(*space)) : std::nullopt;
  cursor = without_gil([&] { return store.list(cursor, wanted, listed); });
  nb::list rows;
  for (const auto& [name, size, expires_ns] : listed) {
    auto text = std::string_view(name).substr(sizeof(NameHeader));
    u64 split = load<NameHeader>(name.data()).namespace_bytes;
    rows.append(nb::make_tuple(to_bytes(text.substr(0, split)), to_bytes(text.substr(split)), size, expires_ns));
  }
  return nb::make_tuple(cursor, rows);
}

nb::tuple clear(Store& store, u32 writer, u32 cursor, nb::bytes space) {
  u64 removed = 0;
  cursor = without_gil([&, wanted = view(space)] { return store.clear(writer, cursor, wanted, removed); });
  return nb::make_tuple(cursor, removed);
}

void bind_node(nb::module_& m) {
  nb::class_<Store>(m, "Store")
      .def(nb::init<int>(), "fd"_a, Released())
      .def_prop_ro("max_value_bytes", &Store::max_value_bytes)
      .def("open_writer", &Store::open_writer, "lock_fd"_a, Released())
      .def("close_writer", &Store::close_writer, "writer"_a, Released())
      .def("fence", &Store::fence, "writer"_a, Released())
      .def("usage", &usage)
      .def("traffic", &traffic, "transport"_a)
      .def_prop_ro("arena",
                   [](Store& self) { return nb::make_tuple(u64(self.file.arena()), self.file.shape.arena_bytes); })
      .def("list", &list, "cursor"_a, "namespace"_a.none())
      .def("clear", &clear, "writer"_a, "cursor"_a, "namespace"_a);

  nb::class_<Session>(m, "Session")
      .def(
          "__init__",
          [](Session* self, Store& store, int fd, u32 writer, bool shared, double timeout) {
            new (self) Session(store, fd, writer, shared ? kShm : kTcp, to_ns(timeout));
          },
          "store"_a, "fd"_a, "writer"_a, "shared"_a, "timeout"_a, nb::keep_alive<1, 2>())
      .def(
          "use_ucx",
          [](Session& self, nb::capsule client) {
            without_gil([&, remote = to_remote(client)] { self.use_ucx(remote); });
          },
          "client"_a)
      .def("serve",
           [](Session& self) {
             auto message = without_gil([&] { return self.serve(); });
             return message ? std::optional(to_bytes(*message)) : std::nullopt;
           })
      .def(
          "reply_control",
          [](Session& self, nb::bytes message) {
            without_gil([&, body = std::string(view(message))] { self.reply_control(body); });
          },
          "message"_a);
}

}  // namespace
}  // namespace tensorway

NB_MODULE(_native, m) {
  tensorway::prepare_module();
  tensorway::bind_copy(m);
  tensorway::bind_file(m);
  tensorway::bind_client(m);
  tensorway::bind_node(m);
}
