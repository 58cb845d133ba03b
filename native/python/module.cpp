// The bindings, which only convert and check. src/tensorway/_native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "client/connection.h"
#include "client/part.h"
#include "copy/helpers.h"
#include "python/common.h"
#include "python/files.h"
#include "python/node.h"
#include "python/py_batch.h"
#include "wire/interleave.h"

namespace tensorway {
namespace {

using namespace nb::literals;

void check_signals() {
  WithoutGil::interlude([] {
    if (PyErr_CheckSignals() < 0) throw nb::python_error();
  });
}

u32 checked_end(const Batch& batch, u32 begin, std::optional<u32> given) {
  u32 end = given.value_or(batch.items.size());
  if (begin > end || end > batch.items.size()) throw nb::index_error("The range is outside the batch.");
  return end;
}

enum class Call { kGet, kPut, kExists, kMatch, kDelete };

// For each part: 0 if it is done, an errno, or -1 if it has keys left that the usual path must see to.
std::vector<int> call_together(Call call, std::vector<Reader*> readers, std::vector<Part*> parts, double seconds) {
  if (readers.size() != parts.size()) throw nb::index_error("Each part needs a reader.");
  std::vector<int> outcomes(parts.size());
  auto task = [&](u64 i) {
    Reader& reader = *readers[i];
    Part& part = *parts[i];
    try {
      if (call == Call::kGet && (reader.get(part, 0, part.items.size()) || part.is_damaged())) outcomes[i] = -1;
      if (call == Call::kExists) reader.exists(part);
      if (call == Call::kMatch) reader.match_prefix(part, to_ns(seconds));
      if (call == Call::kPut) dynamic_cast<Connection&>(reader).put(part, 0, part.items.size(), to_ns(seconds));
      if (call == Call::kDelete) dynamic_cast<Connection&>(reader).remove(part);
    } catch (const Moved&) {
      outcomes[i] = -1;
    } catch (const std::system_error& error) {
      outcomes[i] = error.code().value();
    }
  };
  for (auto& thrown : interleave(parts.size(), task, check_signals)) {
    if (thrown) std::rethrow_exception(thrown);
  }
  return outcomes;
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
  nb::exception<Moved>(m, "Moved");
  nb::class_<Placement>(m, "Placement")
      .def(
          "__init__",
          [](Placement* self, const std::vector<std::pair<u64, u64>>& pairs) {
            std::vector<Placement::Member> members;
            for (auto [id, weight] : pairs) members.push_back({id, weight});
            new (self) Placement(members);
          },
          "members"_a);

  nb::class_<Batch>(m, "Keys")
      .def("__len__", [](Batch& self) { return self.items.size(); })
      .def("is_damaged", &Batch::is_damaged)
      .def("total_bytes", [](Batch& self) { return records_bytes(self.items); });

  nb::enum_<Call>(m, "Call")
      .value("GET", Call::kGet)
      .value("PUT", Call::kPut)
      .value("EXISTS", Call::kExists)
      .value("MATCH", Call::kMatch)
      .value("DELETE", Call::kDelete);
  m.def("call_together", &call_together, "call"_a, "readers"_a, "parts"_a, "seconds"_a, Released());

  nb::class_<Part, Batch>(m, "Part").def_ro("owner", &Part::owner).def("merge", &Part::merge);

  nb::class_<PyBatch, Batch>(m, "Batch")
      .def(
          "split",
          [](PyBatch& self, const Placement& placement, u64 revision, bool is_put, u32 begin, std::optional<u32> end) {
            return Part::split(self, begin, checked_end(self, begin, end), placement, revision, is_put);
          },
          "placement"_a, "revision"_a, "is_put"_a, "begin"_a = 0, "end"_a = nb::none())
      .def(nb::init<nb::bytes, nb::handle, nb::handle, bool, nb::handle>(), "namespace"_a, "keys"_a,
           "values"_a = nb::none(), "writable"_a = false, "adapt"_a = nb::none())
      .def_ro("allocates", &PyBatch::allocates)
      .def("expect_bytes", &PyBatch::expect_bytes)
      .def("spans", &PyBatch::spans)
      .def("statuses", &PyBatch::statuses)
      .def("sizes", &PyBatch::sizes)
      .def("values", &PyBatch::values);

  nb::class_<Reader>(m, "Reader")
      .def(
          "get",
          [](Reader& self, Batch& batch, u32 begin, std::optional<u32> end) {
            return self.get(batch, begin, checked_end(batch, begin, end));
          },
          "batch"_a, "begin"_a = 0, "end"_a = nb::none(), Released())
      .def(
          "exists", [](Reader& self, Batch& batch) { self.exists(batch); }, "batch"_a, Released())
      .def(
          "match_prefix", [](Reader& self, Batch& batch, double lease) { self.match_prefix(batch, to_ns(lease)); },
          "batch"_a, "lease"_a, Released());

  nb::class_<LocalReader, Reader>(m, "LocalReader")
      .def(
          "__init__",
          [](LocalReader* self, int memory_fd, int socket_fd, double timeout) {
            new (self) LocalReader(memory_fd, socket_fd, to_ns(timeout));
          },
          "memory_fd"_a, "socket_fd"_a, "timeout"_a, Released())
      .def("try_get", &LocalReader::try_get, Released());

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
          [](Connection& self, Batch& batch, double ttl, u32 begin, std::optional<u32> end) {
            self.put(batch, begin, checked_end(batch, begin, end), to_ns(ttl));
          },
          "batch"_a, "ttl"_a, "begin"_a = 0, "end"_a = nb::none(), Released())
      .def(
          "delete", [](Connection& self, Batch& batch) { self.remove(batch); }, "batch"_a, Released())
      .def(
          "report_damage", [](Connection& self, Batch& batch) { self.report_damage(batch); }, "batch"_a, Released())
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
  m.attr("DISK_HEADER_BYTES") = kDiskHeaderBytes;
  m.attr("FILE_MAGIC") = kFileMagic;
  m.attr("FILE_VERSION") = kFileVersion;
  m.attr("MAX_INDEX_KEYS") = kMaxIndexKeys;
  m.attr("MAX_NAMESPACE_BYTES") = kMaxNamespaceBytes;
  m.attr("MAX_WRITERS") = kMaxWriters;
  m.attr("STAGING_BYTES") = 2 * kSlotBytes;
}

}  // namespace
}  // namespace tensorway

NB_MODULE(_native, m) {
  tensorway::prepare_module();
  tensorway::bind_copy(m);
  tensorway::bind_file(m);
  tensorway::bind_client(m);
  tensorway::bind_node(m);
  tensorway::bind_files(m);
}
