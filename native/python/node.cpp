#include "python/node.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/batch.h"
#include "wire/session.h"

namespace tensorway {
namespace {

using namespace nb::literals;

nb::tuple usage(CacheStore& store) {
  CacheStore::Usage all = without_gil([&] { return store.usage(); });
  const IndexWriter::Totals& totals = all.totals;
  nb::dict usage, disk;
  usage["keys"] = totals.keys, usage["used_bytes"] = totals.value_bytes, usage["reserved_bytes"] = all.reserved_bytes;
  usage["evictions"] = totals.evictions, usage["expirations"] = totals.expirations;
  usage["pinned_keys"] = totals.pinned_keys, usage["pinned_bytes"] = totals.pinned_bytes;
  usage["pinnable_bytes"] = all.pinnable_bytes;
  usage["checksum_failures"] = all.checksum_failures;
  disk["keys"] = totals.disk_keys, disk["used_bytes"] = totals.disk_value_bytes;
  disk["pending_bytes"] = totals.leaving_bytes;
  disk["spills"] = totals.spills, disk["spills_dropped"] = totals.spills_dropped;
  disk["writes"] = all.disk_writes, disk["written_bytes"] = all.disk_written_bytes, disk["errors"] = all.disk_errors;
  disk["stalls"] = all.disk_stalls, disk["stalled"] = int(all.is_disk_stalled);
  return nb::make_tuple(usage, disk);
}

nb::dict namespaces(CacheStore& store) {
  nb::dict all;
  for (const auto& [space, quota, pinnable_bytes] : without_gil([&] { return store.namespaces(); })) {
    const ReadCounts::Row* reads = store.file.read_counts.find(space.name);
    nb::dict usage;
    usage["keys"] = space.keys, usage["bytes"] = space.value_bytes, usage["disk_bytes"] = space.disk_value_bytes;
    usage["quota_bytes"] = quota, usage["pinned_bytes"] = space.pinned_bytes, usage["pinnable_bytes"] = pinnable_bytes;
    usage["hits"] = reads ? reads->hits.load() : 0, usage["misses"] = reads ? reads->misses.load() : 0;
    usage["evictions"] = space.evictions;
    all[to_bytes(space.name)] = usage;
  }
  return all;
}

const Counters& counters_of(CacheStore& store, u32 transport) {
  if (transport >= kTransports) throw nb::index_error("No such transport.");
  return store.file.shared().counters[transport];
}

nb::dict traffic(CacheStore& store, u32 transport) {
  const Counters& counters = counters_of(store, transport);
  u64 disk_hits = counters.hits[kDiskTier], disk_bytes = counters.read_bytes[kDiskTier];
  nb::dict traffic;
  traffic["hits"] = counters.hits[kMemoryTier] + disk_hits, traffic["misses"] = counters.misses.load();
  traffic["read_bytes"] = counters.read_bytes[kMemoryTier] + disk_bytes;
  traffic["disk_hits"] = disk_hits, traffic["disk_read_bytes"] = disk_bytes;
  traffic["puts"] = counters.puts.load(), traffic["written_bytes"] = counters.written_bytes.load();
  traffic["prefix_keys"] = counters.prefix_keys.load(), traffic["prefix_hits"] = counters.prefix_hits.load();
  traffic["further_hits"] = counters.further_hits.load();
  return traffic;
}

nb::tuple latency(CacheStore& store, u32 transport, bool of_puts) {
  const Counters& counters = counters_of(store, transport);
  const Latency& took = of_puts ? counters.puts_took : counters.gets_took;
  nb::list buckets;
  for (const auto& bucket : took.buckets) buckets.append(bucket.load());
  return nb::make_tuple(buckets, took.total_ns / 1e9);
}

nb::tuple row_of(std::string_view name, const EntryFields& fields) {
  auto header = load<NameHeader>(name.data());
  name.remove_prefix(sizeof header);
  return nb::make_tuple(to_bytes(name.substr(0, header.namespace_bytes)), to_bytes(name.substr(header.namespace_bytes)),
                        fields.size, fields.expires_ns, fields.pin, bool(header.is_write_once));
}

nb::tuple list(CacheStore& store, u32 cursor, std::optional<nb::bytes> space, bool plain, bool write_once,
               bool only_pinned) {
  std::vector<IndexWriter::Listed> listed;
  Selection wanted{space ? std::optional(view(*space)) : std::nullopt, plain, write_once, only_pinned};
  cursor = without_gil([&] { return store.list(cursor, wanted, listed); });
  nb::list rows;
  for (const auto& [name, fields] : listed) rows.append(row_of(name, fields));
  return nb::make_tuple(cursor, rows);
}

nb::list describe(CacheStore& store, const Batch& batch) {
  nb::list rows;
  for (u64 now = wall_ns(); const Item& item : batch.items) {
    auto found = find(store.file, item);
    if (found && !found->fields.has_expired(now)) rows.append(row_of(item.name, found->fields));
  }
  return rows;
}

nb::tuple clear(CacheStore& store, u32 writer, u32 cursor, std::optional<nb::bytes> space, u64 revision, bool plain,
                bool write_once) {
  u64 removed = 0;
  Selection wanted{space ? std::optional(view(*space)) : std::nullopt, plain, write_once};
  cursor = without_gil([&] { return store.clear(writer, cursor, wanted, revision, removed); });
  return nb::make_tuple(cursor, removed);
}

}  // namespace

void bind_node(nb::module_& m) {
  m.attr("READ_COUNTS_BYTES") = ReadCounts::kFileBytes;
  m.attr("STARTED_OFFSET") = offsetof(Control, started_ns);
  m.attr("NODE_ID_OFFSET") = offsetof(Control, membership);
  nb::class_<CacheStore>(m, "CacheStore")
      .def(
          "__init__",
          [](CacheStore* self, int fd, const Quotas& quotas, int read_counts_fd, int disk_fd, u64 disk_bytes,
             u64 spill_room, u64 disk_id, u64 fresh_id) {
            new (self) CacheStore(fd, {disk_fd, disk_bytes, spill_room, disk_id, fresh_id}, quotas, read_counts_fd);
          },
          "fd"_a, "quotas"_a, "read_counts_fd"_a, "disk_fd"_a = -1, "disk_bytes"_a = 0, "spill_room"_a = 0,
          "disk_id"_a = 0, "fresh_disk_id"_a = 0, Released())
      .def_prop_ro("max_value_bytes", &CacheStore::max_value_bytes)
      .def("open_writer", &CacheStore::open_writer, "lock_fd"_a, Released())
      .def("close_writer", &CacheStore::close_writer, "writer"_a, Released())
      .def("fence", &CacheStore::fence, "writer"_a, Released())
      .def("usage", &usage)
      .def("namespaces", &namespaces)
      .def("keep_only_pinned", &CacheStore::keep_only_pinned, Released())
      .def("traffic", &traffic, "transport"_a)
      .def_prop_ro("arena",
                   [](CacheStore& self) { return nb::make_tuple(u64(self.file.arena()), self.file.shape.arena_bytes); })
      .def("list", &list, "cursor"_a, "namespace"_a.none(), "plain"_a, "write_once"_a, "only_pinned"_a = false)
      .def("describe", &describe, "keys"_a)
      .def("clear", &clear, "writer"_a, "cursor"_a, "namespace"_a.none(), "revision"_a, "plain"_a, "write_once"_a)
      .def("latency", &latency, "transport"_a, "of_puts"_a)
      .def_prop_rw(
          "membership",
          [](CacheStore& self) {
            return std::pair(self.file.control().membership.node_id, self.file.control().membership.revision);
          },
          [](CacheStore& self, std::pair<u64, u64> terms) {
            self.file.control().membership = {terms.first, terms.second};
          })
      .def_prop_ro("has_served", [](CacheStore& self) { return self.file.control().liveness.starts != 0; })
      .def("mark_alive", [](CacheStore& self) { self.alive.emplace(self.file.control().liveness); })
      .def("mark_stopped", [](CacheStore& self) { self.alive.reset(); })
      .def("serve_revision", &CacheStore::serve_revision, "revision"_a, Released())
      .def("keep_owned", &CacheStore::keep_owned, "placement"_a.none(), Released())
      .def_prop_ro("disk_id", [](CacheStore& self) { return self.file.control().disk_id; })
      .def("spill", &CacheStore::spill, Released())
      .def("await_disk_fault", &CacheStore::await_disk_fault, Released())
      .def("stop_spilling", &CacheStore::stop_spilling, Released())
      .def(
          "save",
          [](CacheStore& self, int fd, u64 folder_bytes, double seconds, bool keeps_memory) {
            auto saved = self.save(fd, folder_bytes, to_ns(seconds), keeps_memory);
            return std::pair(saved.keys, saved.pinned_keys);
          },
          "manifest_fd"_a, "folder_bytes"_a, "seconds"_a, "keeps_memory"_a, Released())
      .def("load", &CacheStore::load, "manifest_fd"_a, Released());

  nb::class_<Session>(m, "Session")
      .def(
          "__init__",
          [](Session* self, CacheStore& store, int fd, u32 writer, bool shared, double timeout) {
            new (self) Session(store, fd, writer, shared ? kShm : kTcp, to_ns(timeout));
          },
          "store"_a, "fd"_a, "writer"_a, "shared"_a, "timeout"_a, nb::keep_alive<1, 2>())
      .def(
          "confine",
          [](Session& self, const std::vector<std::string>& namespaces, bool read_only) {
            self.confine({{namespaces.begin(), namespaces.end()}, read_only});
          },
          "namespaces"_a, "read_only"_a)
      .def(
          "use_ucx",
          [](Session& self, nb::capsule client) {
            without_gil([&, remote = to_remote(client)] { self.use_ucx(remote); });
          },
          "client"_a)
      .def(
          "tally",
          [](Session& self, nb::bytes space, u64 misses, u64 prefix_keys, u64 prefix_hits, u64 further_hits) {
            self.tally(view(space), misses, prefix_keys, prefix_hits, further_hits);
          },
          "namespace"_a, "misses"_a, "prefix_keys"_a, "prefix_hits"_a, "further_hits"_a)
      .def(
          "add_streams", [](Session& self, std::vector<int> fds) { self.add_streams(fds); }, "fds"_a)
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
