// The bindings, which only convert and check. src/tensorway/_native.pyi describes them.
#include <nanobind/nanobind.h>

#include "copy/copy.h"
#include "copy/helpers.h"
#include "python/client.h"
#include "python/common.h"
#include "python/files.h"
#include "python/node.h"
#include "python/py_batch.h"
#include "python/tokens.h"
#include "python/weights.h"
#include "store/disk_file.h"
#include "wire/remote_memory.h"

namespace tensorway {
namespace {

using namespace nb::literals;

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
      "memcpy_on_threads",
      [](u64 to, u64 from, u64 size, u32 threads) { memcpy_on_threads((u8*)to, (u8*)from, size, threads); }, "to"_a,
      "source"_a, "size"_a, "threads"_a, Released());
  m.def(
      "view_address",
      [](u64 address, Py_ssize_t size) {
        if (size < 0 || address == 0) throw nb::value_error("Not a range of memory.");
        return nb::steal(PyMemoryView_FromMemory((char*)address, size, PyBUF_WRITE));
      },
      "address"_a, "size"_a);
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
  m.attr("HOST") = PyBatch::kHost;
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
  tensorway::bind_tokens(m);
  tensorway::bind_weights(m);
}
