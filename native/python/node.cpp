#include "python/node.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "wire/session.h"

namespace tensorway {
namespace {

using namespace nb::literals;

nb::tuple usage(Store& store) {
  Store::Usage all = without_gil([&] { return store.usage(); });
  const Table::Totals& totals = all.totals;
  nb::dict usage, disk;
  usage["keys"] = totals.keys, usage["used_bytes"] = totals.value_bytes, usage["reserved_bytes"] = all.reserved_bytes;
  usage["evictions"] = totals.evictions, usage["expirations"] = totals.expirations;
  usage["checksum_failures"] = all.checksum_failures;
  disk["keys"] = totals.disk_keys, disk["used_bytes"] = totals.disk_value_bytes;
  disk["pending_bytes"] = totals.leaving_bytes;
  disk["spills"] = totals.spills, disk["spills_dropped"] = totals.spills_dropped;
  disk["writes"] = all.disk_writes, disk["written_bytes"] = all.disk_written_bytes, disk["errors"] = all.disk_errors;
  return nb::make_tuple(usage, disk);
}

const Counters& counters_of(Store& store, u32 transport) {
  if (transport >= kTransports) throw nb::index_error("No such transport.");
  return store.file.shared().counters[transport];
}

nb::dict traffic(Store& store, u32 transport) {
  const Counters& counters = counters_of(store, transport);
  u64 disk_hits = counters.hits[kDiskTier], disk_bytes = counters.read_bytes[kDiskTier];
  nb::dict traffic;
  traffic["hits"] = counters.hits[kMemoryTier] + disk_hits, traffic["misses"] = counters.misses.load();
  traffic["read_bytes"] = counters.read_bytes[kMemoryTier] + disk_bytes;
  traffic["disk_hits"] = disk_hits, traffic["disk_read_bytes"] = disk_bytes;
  traffic["puts"] = counters.puts.load(), traffic["written_bytes"] = counters.written_bytes.load();
  traffic["prefix_keys"] = counters.prefix_keys.load(), traffic["prefix_hits"] = counters.prefix_hits.load();
  return traffic;
}

nb::tuple latency(Store& store, u32 transport, bool of_puts) {
  const Counters& counters = counters_of(store, transport);
  const Latency& took = of_puts ? counters.puts_took : counters.gets_took;
  nb::list buckets;
  for (const auto& bucket : took.buckets) buckets.append(bucket.load());
  return nb::make_tuple(buckets, took.total_ns / 1e9);
}

nb::tuple list(Store& store, u32 cursor, std::optional<nb::bytes> space) {
  std::vector<Table::Listed> listed;
  auto wanted = space ? std::optional(view(*space)) : std::nullopt;
  cursor = without_gil([&] { return store.list(cursor, wanted, listed); });
  nb::list rows;
  for (const auto& [name, fields] : listed) {
    auto text = std::string_view(name).substr(sizeof(NameHeader));
    u64 split = load<NameHeader>(name.data()).namespace_bytes;
    rows.append(
        nb::make_tuple(to_bytes(text.substr(0, split)), to_bytes(text.substr(split)), fields.size, fields.expires_ns));
  }
  return nb::make_tuple(cursor, rows);
}

nb::tuple clear(Store& store, u32 writer, u32 cursor, nb::bytes space, u64 revision) {
  u64 removed = 0;
  cursor = without_gil([&, wanted = view(space)] { return store.clear(writer, cursor, wanted, revision, removed); });
  return nb::make_tuple(cursor, removed);
}

}  // namespace

void bind_node(nb::module_& m) {
  nb::class_<Store>(m, "Store")
      .def(
          "__init__",
          [](Store* self, int fd, int disk_fd, u64 disk_bytes, u64 spill_room, u64 disk_id, u64 fresh_id) {
            new (self) Store(fd, {disk_fd, disk_bytes, spill_room, disk_id, fresh_id});
          },
          "fd"_a, "disk_fd"_a = -1, "disk_bytes"_a = 0, "spill_room"_a = 0, "disk_id"_a = 0, "fresh_disk_id"_a = 0,
          Released())
      .def_prop_ro("max_value_bytes", &Store::max_value_bytes)
      .def("open_writer", &Store::open_writer, "lock_fd"_a, Released())
      .def("close_writer", &Store::close_writer, "writer"_a, Released())
      .def("fence", &Store::fence, "writer"_a, Released())
      .def("usage", &usage)
      .def("traffic", &traffic, "transport"_a)
      .def_prop_ro("arena",
                   [](Store& self) { return nb::make_tuple(u64(self.file.arena()), self.file.shape.arena_bytes); })
      .def("list", &list, "cursor"_a, "namespace"_a.none())
      .def("clear", &clear, "writer"_a, "cursor"_a, "namespace"_a, "revision"_a)
      .def("latency", &latency, "transport"_a, "of_puts"_a)
      .def_prop_rw(
          "membership",
          [](Store& self) {
            return std::pair(self.file.control().membership.node_id, self.file.control().membership.revision);
          },
          [](Store& self, std::pair<u64, u64> terms) { self.file.control().membership = {terms.first, terms.second}; })
      .def_prop_ro("has_served", [](Store& self) { return self.file.control().pulse.has_started(); })
      .def("start_pulse", [](Store& self) { self.file.control().pulse.start(); })
      .def("stop_pulse", [](Store& self) { self.file.control().pulse.stop(); })
      .def("serve_revision", &Store::serve_revision, "revision"_a, Released())
      .def("keep_owned", &Store::keep_owned, "placement"_a.none(), Released())
      .def_prop_ro("disk_id", [](Store& self) { return self.file.control().disk_id; })
      .def("spill", &Store::spill, Released())
      .def("stop_spilling", &Store::stop_spilling, Released())
      .def(
          "save",
          [](Store& self, int fd, u64 folder_bytes, double patience, bool keeps_memory) {
            return self.save(fd, folder_bytes, to_ns(patience), keeps_memory);
          },
          "manifest_fd"_a, "folder_bytes"_a, "patience"_a, "keeps_memory"_a, Released())
      .def("load", &Store::load, "manifest_fd"_a, Released());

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

}  // namespace tensorway
