#include "python/files.h"

#include <nanobind/ndarray.h>

#include <charconv>

#include "files/fields.h"
#include "files/folder.h"
#include "files/mapped_shards.h"
#include "files/pickle_limits.h"

namespace tensorway {
namespace {

using namespace nb::literals;

nb::tuple list_folder(int folder, u64 most, nb::handle make_entry) {
  nb::list entries, ctimes, others;
  for (auto& [name, is_folder, file] : without_gil([&] { return next_children(folder, most); })) {
    if (file) {
      entries.append(make_entry(to_bytes(name), file->mode, file->size, file->mtime_ns));
      ctimes.append(file->ctime_ns);
    } else {
      others.append(nb::make_tuple(to_bytes(name), is_folder));
    }
  }
  return nb::make_tuple(entries, ctimes, others);
}

nb::list differing(int folder, nb::list entries) {
  static const nb::handle kName = PyUnicode_InternFromString("name"), kMode = PyUnicode_InternFromString("mode"),
                          kSize = PyUnicode_InternFromString("size"), kMtime = PyUnicode_InternFromString("mtime_ns");
  std::vector<nb::bytes> names;
  for (nb::handle entry : entries) names.push_back(nb::cast<nb::bytes>(entry.attr(kName)));
  std::vector<std::optional<RegularFile>> found(names.size());
  without_gil([&] {
    for (u64 i = 0; i < names.size(); ++i) found[i] = regular_file(folder, PyBytes_AS_STRING(names[i].ptr()));
  });
  nb::list indexes;
  for (u64 i = 0; i < names.size(); ++i) {
    auto has = [entry = entries[i]](nb::handle field, std::int64_t value) {
      std::int64_t given;
      return nb::try_cast(entry.attr(field), given) && given == value;
    };
    auto& file = found[i];
    if (!file || !has(kMtime, file->mtime_ns) || !has(kSize, file->size) || !has(kMode, file->mode)) indexes.append(i);
  }
  return indexes;
}

template <class Number>
using Array = nb::ndarray<const Number, nb::ndim<1>, nb::c_contig>;

// New bytes objects, at which it points the fields.
template <class Fields>
nb::list make_room(Fields& fields) {
  auto pieces = nb::steal<nb::list>(PyList_New(fields.size()));
  if (!pieces) throw nb::python_error();
  for (u64 i = 0; i < fields.size(); ++i) {
    PyObject* piece = PyBytes_FromStringAndSize(nullptr, fields[i].size);
    if (!piece) throw nb::python_error();
    PyList_SET_ITEM(pieces.ptr(), i, piece);
    fields[i].to = reinterpret_cast<u8*>(PyBytes_AS_STRING(piece));
  }
  return pieces;
}

nb::list read_checked(Array<std::int64_t> fds, Array<std::int64_t> offsets, Array<std::int64_t> sizes,
                      Array<u32> checksums, bool advise) {
  u64 count = fds.size();
  if (offsets.size() != count || sizes.size() != count || checksums.size() != count) {
    throw nb::index_error("The columns disagree.");
  }
  std::vector<Field> fields(count);
  for (u64 i = 0; i < count; ++i) {
    if (offsets(i) < 0) throw nb::index_error("An offset is negative.");
    fields[i] = {int(fds(i)), checksums(i), u64(offsets(i)), u64(sizes(i))};
  }
  nb::list pieces = make_room(fields);
  u64 done = without_gil([&] { return read_fields(fields, advise); });
  if (PyList_SetSlice(pieces.ptr(), done, count, nullptr)) throw nb::python_error();
  return pieces;
}

using Numbers = nb::ndarray<nb::ro, nb::ndim<1>, nb::c_contig>;

void make_shards(MappedShards* self, Numbers first, Numbers base, Numbers distance, Numbers size, Numbers checksum) {
  if (first.size() != base.size() + 1 || distance.size() != size.size() || checksum.size() != size.size()) {
    throw nb::index_error("The columns disagree.");
  }
  auto column = [](const Numbers& numbers) { return Column{numbers.data(), numbers.itemsize(), numbers.size()}; };
  new (self) MappedShards({column(first), column(base), column(distance), column(size), column(checksum)});
}

nb::object read_mapped(const MappedShards& shards, Array<std::int64_t> records, u64 most_bytes) {
  MappedShards::Plan plan;
  if (!shards.locate({records.data(), records.size()}, plan) || plan.total_bytes > most_bytes) return nb::none();
  nb::list pieces = make_room(plan.fields);
  return without_gil([&] { return gather(plan.fields); }) ? nb::object(pieces) : nb::none();
}

nb::str check_pickle(nb::bytes data, u64 start) {
  std::string_view excess = pickle_excess(view(data).substr(start));
  return excess.empty() ? nb::str("") : nb::str(excess.data(), excess.size());
}

bool parse_integers(nb::list column, nb::ndarray<std::int64_t, nb::ndim<1>, nb::c_contig> out) {
  if (out.size() != column.size()) throw nb::index_error("Each member needs a place.");
  std::int64_t* number = out.data();
  for (nb::handle member : column) {
    std::string_view text = view(nb::cast<nb::bytes>(member));
    auto [end, error] = std::from_chars(text.begin(), text.end(), *number++);
    if (error != std::errc{} || end != text.end()) return false;
  }
  return true;
}

}  // namespace

void bind_files(nb::module_& m) {
  m.def("list_folder", &list_folder, "folder"_a, "most"_a, "make_entry"_a);
  m.def("differing", &differing, "folder"_a, "entries"_a);
  m.def("parse_integers", &parse_integers, "column"_a, "out"_a.noconvert());
  m.def("read_fields", &read_checked, "fds"_a, "offsets"_a, "sizes"_a, "checksums"_a, "advise"_a);
  m.def("pickle_excess", &check_pickle, "data"_a, "start"_a);
  nb::class_<MappedShards>(m, "MappedShards")
      .def("__init__", &make_shards, "first"_a.noconvert(), "base"_a.noconvert(), "distance"_a.noconvert(),
           "size"_a.noconvert(), "checksum"_a.noconvert(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>())
      .def("add", &MappedShards::add, "fd"_a, "size"_a, "records"_a, Released())
      .def("read", &read_mapped, "records"_a, "most_bytes"_a);
}

}  // namespace tensorway
