#include "python/client.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "client/part.h"
#include "client/scatter.h"
#include "client/transports.h"
#include "python/node.h"
#include "python/py_batch.h"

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

Part::Range range_of(Batch& batch, u32 begin, std::optional<u32> end) {
  return {batch, begin, checked_end(batch, begin, end)};
}

Connection::Terms terms_of(int fd, u64 max_value_bytes, double timeout) {
  return {fd, max_value_bytes, to_ns(timeout), check_signals};
}

nb::list keys_of(const Batch& batch, bool only_found) {
  nb::list keys;
  for (const Item& item : batch.items) {
    u64 key_at = sizeof(NameHeader) + load<NameHeader>(item.name.data()).namespace_bytes;
    if (!only_found || item.status == Status::kOk) keys.append(to_bytes(item.name.substr(key_at)));
  }
  return keys;
}

}  // namespace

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

  nb::enum_<Counting>(m, "Counting")
      .value("ALL", Counting::kAll)
      .value("HITS_ONLY", Counting::kHitsOnly)
      .value("NOTHING", Counting::kNothing);
  nb::class_<Batch>(m, "Keys")
      .def_rw("revision", &Batch::revision)
      .def_rw("counting", &Batch::counting)
      .def_rw("pin", &Batch::pin)
      .def("__len__", [](Batch& self) { return self.items.size(); })
      .def("is_damaged", &Batch::is_damaged)
      .def_prop_ro("namespace", [](Batch& self) { return to_bytes(namespace_of(self.items.at(0).name)); })
      .def("keys", &keys_of, "only_found"_a = false)
      .def("total_bytes", [](Batch& self) { return records_bytes(self.items); });

  nb::enum_<Op>(m, "Call")
      .value("GET", Op::kGet)
      .value("PUT", Op::kPut)
      .value("EXISTS", Op::kExists)
      .value("MATCH", Op::kMatch)
      .value("DELETE", Op::kDelete);
  m.def(
      "scatter",
      [](Op call, std::vector<Reader*> readers, std::vector<Batch*> parts, double seconds) {
        if (readers.size() != parts.size()) throw nb::index_error("Each part needs a reader.");
        return scatter(call, readers, parts, to_ns(seconds));
      },
      "call"_a, "readers"_a, "parts"_a, "seconds"_a, Released());

  nb::class_<Part, Batch>(m, "Part")
      .def_ro("member", &Part::member)
      .def("merge", &Part::merge)
      .def("merge_misses", &Part::merge_misses)
      .def("found", &Part::found, "end"_a);

  nb::class_<PyBatch, Batch>(m, "Batch")
      .def(
          "by_owner",
          [](PyBatch& self, const Placement& placement, bool is_put, u32 begin, std::optional<u32> end) {
            return Part::by_owner(range_of(self, begin, end), placement, is_put);
          },
          "placement"_a, "is_put"_a = false, "begin"_a = 0, "end"_a = nb::none())
      .def(
          "along_order",
          [](PyBatch& self, const Placement& placement, std::vector<u32> down, u32 first, u32 last, u32 begin,
             std::optional<u32> end) {
            std::ranges::sort(down);
            return Part::along_order(range_of(self, begin, end), placement, down, first, last);
          },
          "placement"_a, "down"_a, "first"_a, "last"_a, "begin"_a = 0, "end"_a = nb::none())
      .def(
          "among",
          [](PyBatch& self, std::vector<u32> members, u32 begin, std::optional<u32> end) {
            return Part::among(range_of(self, begin, end), members);
          },
          "members"_a, "begin"_a = 0, "end"_a = nb::none())
      .def(
          "forget",
          [](PyBatch& self, u32 begin, std::optional<u32> end) { self.forget(begin, checked_end(self, begin, end)); },
          "begin"_a = 0, "end"_a = nb::none())
      .def("mark_write_once", &PyBatch::mark_write_once)
      .def(nb::init<nb::bytes, nb::handle, nb::handle, bool, nb::handle>(), "namespace"_a, "keys"_a,
           "values"_a = nb::none(), "writable"_a = false, "adapt"_a = nb::none())
      .def_ro("allocates", &PyBatch::allocates)
      .def("expect_bytes", &PyBatch::expect_bytes, "writable"_a = false)
      .def("add_blocks", &PyBatch::add_blocks, "runs"_a, "ids"_a, "owner"_a)
      .def_prop_ro("uses_gpu", &PyBatch::uses_gpu)
      .def("gpu_pieces", &PyBatch::gpu_pieces)
      .def("stage", &PyBatch::stage, "addresses"_a, "owner"_a)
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
          [](LocalReader* self, int memory_fd, int read_counts_fd, int socket_fd, double timeout) {
            new (self) LocalReader(memory_fd, read_counts_fd, socket_fd, to_ns(timeout));
          },
          "memory_fd"_a, "read_counts_fd"_a, "socket_fd"_a, "timeout"_a, Released())
      .def(
          "try_get",
          [](LocalReader& self, Batch& batch, u64 revision) { return batch.revision = revision, self.try_get(batch); },
          Released());

  nb::class_<Connection, Reader>(m, "Connection")
      .def("check_alive", &Connection::check_alive)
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

  nb::class_<ShmConnection, Connection>(m, "ShmConnection")
      .def("__init__", [](ShmConnection* self, int fd, u64 max_value_bytes, double timeout, LocalReader& local) {
        new (self) ShmConnection(terms_of(fd, max_value_bytes, timeout), local.file);
      });
  nb::class_<TcpConnection, Connection>(m, "TcpConnection")
      .def("could_use_streams", &TcpConnection::could_use_streams, "batch"_a)
      .def(
          "add_streams", [](TcpConnection& self, std::vector<int> fds) { self.add_streams(fds); }, "fds"_a)
      .def("__init__", [](TcpConnection* self, int fd, u64 max_value_bytes, double timeout) {
        new (self) TcpConnection(terms_of(fd, max_value_bytes, timeout));
      });
  nb::class_<UcxConnection, Connection>(m, "UcxConnection")
      .def("__init__", [](UcxConnection* self, int fd, u64 max_value_bytes, double timeout, nb::capsule node) {
        without_gil([&, remote = to_remote(node)] {
          new (self) UcxConnection(terms_of(fd, max_value_bytes, timeout), remote);
        });
      });
}

}  // namespace tensorway
