// The bindings of the UCX pool. src/tensorway/_ucx.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <utility>

#include "python/common.h"
#include "ucx/pool.h"

namespace tensorway::ucx {
namespace {

using namespace nb::literals;

struct PyRegion {
  std::shared_ptr<Region> region;
};

struct PyReceiver {
  Inbound::Address address;
};

struct PyPool {
  std::unique_ptr<Pool> pool;
  const pid_t owner = getpid();
  ~PyPool() {
    if (is_inherited(owner)) (void)pool.release();
  }
};

Target to_target(const nb::bytes& peer, const nb::bytes& worker, const nb::bytes& key) {
  return {std::string(view(peer)), std::string(view(worker)), std::string(view(key))};
}

template <class Question>
auto ask(Pool& pool, u64 number, Question question) {
  using Answer = std::invoke_result_t<Question, Endpoints&, Inbound&>;
  auto task = std::make_shared<std::packaged_task<Answer(Endpoints&, Inbound&)>>(question);
  auto answer = task->get_future();
  WithoutGil released;
  if (!pool.worker(number)->post([task](Endpoints& endpoints, Inbound& inbound) { (*task)(endpoints, inbound); }) ||
      answer.wait_for(std::chrono::seconds(30)) != std::future_status::ready) {
    throw std::runtime_error("a worker does not answer");
  }
  return answer.get();
}

void write(PyPool& self, u64 ticket, nb::bytes peer, nb::bytes worker, nb::bytes key, u64 remote,
           std::vector<std::tuple<u64, u64>> spans, std::vector<u64> on_gpu) {
  std::vector<Piece> pieces;
  pieces.reserve(spans.size());
  for (auto [address, size] : spans) {
    bool cuda = std::ranges::binary_search(on_gpu, address);
    pieces.push_back({reinterpret_cast<u8*>(address), std::exchange(remote, remote + size), size, cuda});
  }
  self.pool->write(ticket, std::make_shared<Target>(to_target(peer, worker, key)), std::move(pieces));
}

nb::list take_completions(PyPool& self) {
  nb::list taken;
  for (auto [ticket, status] : without_gil([&] { return self.pool->take_completions(); })) {
    taken.append(nb::make_tuple(ticket, int(status)));
  }
  return taken;
}

nb::capsule open_remote(PyPool& self, nb::bytes peer, nb::bytes worker, nb::bytes key, u64 address, u64 size,
                        PyRegion& local, PyReceiver& receiver) {
  using Held = std::shared_ptr<RemoteMemory>;
  auto* remote =
      new Held(self.pool->open_remote(to_target(peer, worker, key), address, size, local.region, receiver.address));
  return nb::capsule(remote, RemoteMemory::kCapsule, [](void* held) noexcept { delete static_cast<Held*>(held); });
}

void bind(nb::module_& m) {
  m.def("configuration", &configuration);
  m.def("status_text", [](int status) { return ucs_status_string(ucs_status_t(status)); }, "status"_a);
  m.attr("CANCELED") = int(UCS_ERR_CANCELED);
  m.attr("REFUSED") = int(UCS_ERR_INVALID_ADDR);
  m.attr("TIMED_OUT") = int(UCS_ERR_TIMED_OUT);

  nb::class_<PyRegion>(m, "Region")
      .def_prop_ro("address", [](PyRegion& self) { return u64(self.region->data); })
      .def_prop_ro("size", [](PyRegion& self) { return self.region->size; })
      .def_prop_ro("key", [](PyRegion& self) { return to_bytes(self.region->key); });

  nb::class_<PyReceiver>(m, "Receiver").def_prop_ro("address", [](PyReceiver& self) {
    return to_bytes(*self.address);
  });

  nb::class_<PyPool>(m, "Pool")
      .def(
          "__init__",
          [](PyPool* self, const std::map<std::string, std::string>& settings, u64 workers, double timeout) {
            new (self) PyPool{std::make_unique<Pool>(settings, workers, to_ns(timeout))};
          },
          "settings"_a, "workers"_a, "timeout"_a, Released())
      .def("describe", [](PyPool& self) { return self.pool->context()->describe(); })
      .def("has_cuda", [](PyPool& self) { return self.pool->context()->has_cuda(); })
      .def(
          "receiver",
          [](PyPool& self, u64 number) {
            return PyReceiver{
                ask(*self.pool, number, [](Endpoints&, Inbound& inbound) { return inbound.address_for_new_peer(); })};
          },
          "worker"_a)
      .def(
          "add_region",
          [](PyPool& self, u64 address, u64 size, bool cuda, bool writable) {
            return PyRegion{self.pool->add_region(reinterpret_cast<u8*>(address), size, cuda, writable)};
          },
          "address"_a, "size"_a, "cuda"_a, "writable"_a, Released())
      .def(
          "remove_region", [](PyPool& self, PyRegion& region) { self.pool->remove_region(region.region); }, "region"_a)
      .def(
          "staging_region", [](PyPool& self, u64 size) { return PyRegion{self.pool->staging_region(size)}; }, "size"_a,
          Released())
      .def("write", &write, "ticket"_a, "peer"_a, "worker"_a, "key"_a, "remote_address"_a, "spans"_a, "on_gpu"_a)
      .def("take_completions", &take_completions)
      .def("open_remote", &open_remote, "peer"_a, "worker"_a, "key"_a, "address"_a, "size"_a, "local"_a, "receiver"_a)
      .def(
          "remove_peer", [](PyPool& self, nb::bytes peer) { self.pool->remove_peer(std::string(view(peer))); },
          "peer"_a)
      .def(
          "stats",
          [](PyPool& self, u64 number) {
            auto [transfers, endpoints, keys] =
                ask(*self.pool, number, [](Endpoints& all, Inbound&) { return all.stats(); });
            return std::tuple(transfers, endpoints, keys);
          },
          "worker"_a)
      .def(
          "lanes",
          [](PyPool& self, u64 number, nb::bytes peer) {
            return ask(*self.pool, number,
                       [name = std::string(view(peer))](Endpoints& all, Inbound&) { return all.lanes(name); });
          },
          "worker"_a, "peer"_a)
      .def("close", [](PyPool& self) { return self.pool->close(); }, Released());
}

}  // namespace
}  // namespace tensorway::ucx

NB_MODULE(_ucx, m) {
  tensorway::prepare_module();
  tensorway::ucx::bind(m);
}
