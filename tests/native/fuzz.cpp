// libFuzzer's targets for what the native code parses. FUZZ_TARGET chooses one, and FUZZ_SEEDS names a folder that is
// first given inputs which the real code wrote. To replay a failure: FUZZ_TARGET=NAME build/faults/fuzzer/fuzz FILE
//
// Each target mends the checksums of its input, so that damage gets past them to the code behind.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <thread>

#include "client/transports.h"
#include "wire/session.h"

namespace tensorway {
namespace {

constexpr Shape kShape{.memory_bytes = 2 * kKiB, .arena_bytes = 8 * kKiB, .max_keys = 14};
constexpr u64 kDiskBytes = 8 * kKiB, kDiskId = 7;
constexpr u32 kKeys = 10;
const Quotas kQuotas{{"q", kKiB}};

void require(bool holds, const char* promise) {
  if (!holds) std::fprintf(stderr, "Broken: %s\n", promise), std::abort();
}

template <class T>
std::string bytes_in(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

struct File {
  const int fd = memfd_create("fuzz", 0);
  explicit File(std::string_view content = {}) { write(0, content); }
  ~File() { close(fd); }
  void write(u64 at, std::string_view bytes) const {
    require(pwrite(fd, bytes.data(), bytes.size(), at) == ssize_t(bytes.size()), "a file is written");
  }
  std::string read(u64 at = 0, u64 size = 64 * kKiB) const {
    std::string bytes(size, 0);
    bytes.resize(pread(fd, bytes.data(), size, at));
    return bytes;
  }
};

struct EmptyMemory : File {
  EmptyMemory() {
    Header header{kFileMagic, kFileVersion, 0, kShape};
    header.check = header.computed_check();
    write(0, bytes_in(header));
    require(ftruncate(fd, Offsets(kShape).end) == 0, "a file is sized");
  }
};

// A connection whose far end has said all that it will.
struct Line {
  int near, far;
  explicit Line(std::string_view said) {
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0, "sockets are made");
    near = ends[0], far = ends[1];
    require(send(far, said.data(), said.size(), MSG_DONTWAIT) == ssize_t(said.size()), "the input fits a socket");
  }
  ~Line() { close(near), close(far); }
  std::string heard() const {
    std::string bytes(64 * kKiB, 0);
    bytes.resize(std::max<ssize_t>(recv(far, bytes.data(), bytes.size(), MSG_DONTWAIT), 0));
    return bytes;
  }
};

// The odd keys are under the quota, and every third is write-once.
std::string name_of(u32 key) {
  std::string space = key % 2 ? "q" : "";
  return bytes_in(NameHeader{u16(space.size()), 2, key % 3 == 2}) + space + 'k' + char('0' + key);
}

std::string value_of(u32 key) { return std::string(key * 70, 'a' + key); }

// Each value has an allocation of its own, so ASan sees a byte too many.
struct Keys : Batch {
  std::vector<std::string> names, values;
  explicit Keys(u32 begin = 0, u32 end = kKeys) {
    for (u32 key = begin; key < end; ++key) names.push_back(name_of(key)), values.push_back(value_of(key));
    first_piece_ = {0};
    for (u32 i = 0; i < names.size(); ++i) {
      u32 hash = crc32c(names[i].data(), names[i].size());
      items.push_back({names[i], hash, i, values[i].size(), crc32c(values[i].data(), values[i].size(), hash)});
      pieces_.push_back({reinterpret_cast<u8*>(values[i].data()), values[i].size()});
      first_piece_.push_back(i + 1);
    }
    stamps.keys = items.size();
  }
  void allocate(std::span<const Item>) override {}
};

void put(CacheStore& store, u32 key) {
  Keys one(key, key + 1);
  one.items[0].status = Status::kOk;
  u32 writer = store.open_writer(-1);
  PutTerms terms{.pin = key == 1 || key == 2};
  Grant grant = store.reserve(writer, records_bytes(one.items), one.items, terms, 0);
  require(grant.bytes, "a put finds room");
  for (const Span& span : store.file.lay_out(grant.first, one.items)) std::memset(span.data, 'a' + key, span.size);
  store.commit(writer, one.items, terms, 0);
  store.close_writer(writer);
}

// Empty unless the value is there, and passes its checksum.
std::optional<std::string> get(CacheStore& store, u32 key) {
  Keys one(key, key + 1);
  store.fetch(one.items, true);
  Reading reading(store.file, one.items, one.stamps, {.any_size = true});
  std::string found;
  for (const Span& span : reading.spans) found.append(reinterpret_cast<char*>(span.data), span.size);
  reading.confirm(kShm);
  Item item = one.items[0];
  store.verify(one.items);
  if (item.status != Status::kOk || crc32c(found.data(), found.size(), item.hash) != item.checksum) return {};
  return found;
}

// Whatever the store has been through, it still works, and has all its space.
void check_health(CacheStore& store) {
  std::vector<IndexWriter::Listed> listed;
  store.list(0, {}, listed);
  require(store.usage().totals.value_bytes <= kShape.memory_bytes, "the memory's limit holds");
  for (u32 key = 0; key < kKeys; ++key) get(store, key);
  // Pins may leave no room for a put.
  store.stop_spilling();  // or the clear would wait for a spiller
  u64 removed = 0;
  store.clear(store.open_writer(-1), 0, {}, 0, removed);
  put(store, 3);
  require(get(store, 3) == value_of(3), "a new value comes back");
  u32 writer = store.open_writer(-1);
  Keys under_quota(3, 4);
  store.remove(writer, under_quota.items, 0);
  put(store, 4);
  for (const auto& usage : store.namespaces())
    require(!usage.quota || usage.pinnable_bytes == usage.quota, "no quota is lost");
  require(store.reserve(writer, kShape.arena_bytes - kLineBytes, {}, {}, 0).bytes, "no space is lost");
}

// The wire. An input is a run of pieces, each with its length in two bytes. One that can hold a header is sent as a
// frame, unless the length's top bit is set.

std::string piece(std::string_view bytes, bool is_frame) {
  return bytes_in(u16(bytes.size() | (is_frame ? 0 : 0x8000))).append(bytes);
}

std::string stream_of(std::string_view input) {
  std::string stream;
  while (input.size() >= 2) {
    u16 lead = load<u16>(input.data());
    std::string bytes(input.substr(2, lead & 0x7fff));
    input.remove_prefix(2 + bytes.size());
    if (lead < 0x8000 && bytes.size() >= sizeof(FrameHeader)) {
      auto header = load<FrameHeader>(bytes.data());
      header.body_bytes = bytes.size() - sizeof header, header.max_wait_ns = 0;
      bytes.replace(0, sizeof header, bytes_in(header));
      bytes.replace(0, 4, bytes_in(crc32c(&bytes[4], bytes.size() - 4)));
    }
    stream += bytes;
  }
  return stream;
}

// One frame, and what follows it.
std::string input_of(std::string_view message) {
  u64 bytes = sizeof(FrameHeader) + load<FrameHeader>(message.data()).body_bytes;
  return piece(message.substr(0, bytes), true) + piece(message.substr(bytes), false);
}

constexpr u8 kCalls = 8;

void call(u8 number, const Line& line, Keys& keys, std::shared_ptr<const MemoryFile> file) try {
  Connection::Terms terms{line.near, kShape.memory_bytes * 32, kMillisecond, nullptr};
  TcpConnection tcp(terms);
  ShmConnection shm(terms, file);
  Connection& node = number == 6 ? static_cast<Connection&>(shm) : tcp;
  if (number == 0) node.get(keys, 0, keys.items.size());
  if (number == 1) node.exists(keys);
  if (number == 2) node.match_prefix(keys, kSecond);
  if (number == 3) node.remove(keys);
  if (number == 4) keys.items[0].status = Status::kDamaged, node.report_damage(keys);
  if (number == 7) keys.pin = 2;
  if (number >= 5) node.put(keys, 0, keys.items.size(), kSecond);
} catch (const std::system_error&) {
} catch (const Moved&) {
}

// The bits of a request's first byte.
enum : u8 { kOverShm = 1, kScoped = 2, kReadOnly = 4 };

// Returns the node's replies.
std::string serve(std::string_view input) {
  EmptyMemory memory;
  CacheStore store(memory.fd, {}, kQuotas);
  for (u32 key : {0, 1, 2, 3, 6}) put(store, key);
  std::string requests = stream_of(input.substr(1));
  Line line(requests);
  shutdown(line.far, SHUT_WR);
  const bool is_scoped = input[0] & kScoped, is_read_only = is_scoped && input[0] & kReadOnly;
  u32 writer = store.open_writer(-1);
  try {
    Session session(store, line.near, writer, input[0] & kOverShm && !is_scoped ? kShm : kTcp, kMillisecond);
    if (is_scoped) session.confine({{"q"}, is_read_only});
    while (auto message = session.serve()) session.reply_control(*message);
  } catch (const std::system_error&) {
  }
  store.close_writer(writer);
  std::string replies = line.heard(), secret = value_of(6).substr(0, 16);
  if (is_scoped) {
    require(replies.find(secret) == replies.npos || requests.find(secret) != requests.npos, "a scope hides the rest");
    require(get(store, 2) == value_of(2), "a scope changes no other namespace");
    require(!is_read_only || get(store, 3) == value_of(3), "a read-only scope changes nothing");
  }
  check_health(store);
  return replies;
}

std::string request_of(u8 number, Keys&& keys = Keys(1, 5)) {
  EmptyMemory memory;
  Line line("");
  call(number, line, keys, std::make_shared<MemoryFile>(memory.fd, MemoryFile::kClient));
  return char(number == 6) + input_of(line.heard());
}

void fuzz_requests(std::string_view input) { serve(input); }

// The same input, with another header on its frame.
std::string edited(std::string input, void (*edit)(FrameHeader&)) {
  auto header = load<FrameHeader>(&input[3]);
  edit(header);
  return input.replace(3, sizeof header, bytes_in(header));
}

void stripe(FrameHeader& header) { header.striped = true; }

std::vector<std::string> seed_requests() {
  std::vector<std::string> seeds;
  for (u8 number = 0; number < kCalls; ++number) {
    seeds.push_back(request_of(number));
    for (char scope : {+kScoped, kScoped | kReadOnly})
      seeds.push_back(scope + request_of(number, Keys(3, 4)).substr(1));
  }
  seeds.push_back(edited(request_of(5), stripe));
  seeds.push_back(edited(request_of(0), [](FrameHeader& header) { header.op = Op::kFetch; }));
  for (u8 pin : {0, 2}) {
    Frame commit{{.op = Op::kCommit, .pin = pin, .grant = {.bytes = 64}}};
    commit.set_questions(Keys(1, 5).items);
    seeds.push_back(request_of(6) + piece(bytes_in(commit.header) + commit.body, true));
  }
  return seeds;
}

// The first byte chooses the call.
void fuzz_replies(std::string_view input) {
  static EmptyMemory memory;
  static auto file = std::make_shared<MemoryFile>(memory.fd, MemoryFile::kClient);
  Line line(stream_of(input.substr(1)));
  Keys keys(1, 5);
  u8 number = u8(input[0]) % kCalls;
  call(number, line, keys, file);
  for (const Item& item : keys.items) {
    const std::string& found = keys.values[item.position];
    bool is_whole = crc32c(found.data(), found.size(), item.hash) == item.checksum;
    require(number != 0 || item.status != Status::kOk || is_whole, "a value that is OK has passed its checksum");
  }
}

std::vector<std::string> seed_replies() {
  std::vector<std::string> seeds;
  for (u8 number = 0; number < kCalls; ++number) seeds.push_back(char(number) + input_of(serve(request_of(number))));
  seeds.push_back(edited(seeds.front(), stripe));
  // A reservation that is granted, though its first key is refused.
  seeds.push_back(seeds[6]);
  seeds.back()[3 + sizeof(FrameHeader) + offsetof(WireItem, position_or_status)] = char(Status::kNoSpace);
  return seeds;
}

// The files. They start as a store's that has had values chained, spilled and reserved.

DiskTerms terms_of(const File& disk) { return {disk.fd, kDiskBytes, kKiB, kDiskId, kDiskId}; }

// The parts of the memory file that an input stands for, in order.
std::vector<Extent> parts() {
  Offsets offsets(kShape);
  return {{offsetof(Control, last_version), 8},
          {offsetof(Control, writers), 2 * sizeof(Reservation)},
          {offsets.buckets, offsets.entries - offsets.buckets + kShape.slots() * sizeof(Entry)},
          {offsets.shared, 8},
          {offsets.hints, kShape.slots() * sizeof(Hint)},
          {offsets.arena, kShape.arena_bytes}};
}

struct Left {
  std::string memory, disk, manifest;
};

const Left& left_by_a_node() {
  static const Left left = [] {
    EmptyMemory memory;
    File disk, manifest;
    CacheStore store(memory.fd, terms_of(disk), kQuotas);
    // While this is held, the values have little room and so are chained.
    u32 writer = store.open_writer(-1);
    store.reserve(writer, 2 * kKiB, Keys(3, 4).items, {}, 0);
    std::thread spiller([&] { store.spill(); });
    for (u32 i = 0; i < 3 * kKeys; ++i) {
      put(store, i * 7 % kKeys);
      while (store.usage().totals.leaving_bytes) std::this_thread::yield();
    }
    store.stop_spilling(), spiller.join();
    Left left;
    for (Extent part : parts()) left.memory += memory.read(part.offset, part.length);
    require(store.usage().totals.disk_keys > 0, "the seed has values on disk");
    store.save(manifest.fd, kMiB, 100 * kSecond, true);
    left.disk = disk.read(), left.manifest = manifest.read();
    return left;
  }();
  return left;
}

void fuzz_memory(std::string_view input) {
  EmptyMemory memory;
  File disk(left_by_a_node().disk);
  for (Extent part : parts()) {
    memory.write(part.offset, input.substr(0, part.length));
    input.remove_prefix(std::min<u64>(part.length, input.size()));
  }
  {
    MemoryFile file(memory.fd, MemoryFile::kNode);
    for (u32 slot = 0; slot < kShape.slots(); ++slot) {
      EntryFields& fields = file.entry(slot).fields;
      if (fields.pin < 3) fields.check = fields.computed_check();
    }
    for (u64 at = 0; at < kShape.arena_bytes; at += kLineBytes) {
      auto& link = *reinterpret_cast<Link*>(file.arena() + at);
      if (link.next.length && link.next.length >> 32 == 0) link.check = link.computed_check(at);
    }
  }
  // The first writer is still there when the store recovers.
  int lock_fd = open(("/proc/self/fd/" + std::to_string(memory.fd)).c_str(), O_RDONLY);
  struct flock range{.l_type = F_RDLCK, .l_len = 1};
  require(fcntl(lock_fd, F_OFD_SETLK, &range) == 0, "a writer's lock is taken");
  DiskTerms terms = terms_of(disk);
  memory.write(offsetof(Control, disk_id), bytes_in(kDiskId));
  CacheStore store(memory.fd, terms, kQuotas);
  close(lock_fd);
  check_health(store);
}

std::vector<std::string> seed_memory() { return {left_by_a_node().memory}; }

void fuzz_manifest(std::string_view input) {
  std::string mended(input);
  for (u64 at = 0; at + 8 <= mended.size();) {
    auto body = std::string_view(mended).substr(at + 8, load<u32>(&mended[at]));
    if (mended[at + 4]) mended.replace(at + 4, 4, bytes_in(crc32c(body.data(), body.size())));
    at += 8 + body.size();
  }
  EmptyMemory memory;
  File disk(left_by_a_node().disk), manifest(mended), next;
  CacheStore store(memory.fd, terms_of(disk), kQuotas);
  store.load(manifest.fd);
  get(store, 5);
  store.save(next.fd, kMiB, kSecond, false);
  check_health(store);
}

std::vector<std::string> seed_manifest() { return {left_by_a_node().manifest}; }

struct Target {
  void (*fuzz)(std::string_view);
  std::vector<std::string> (*seed)();
} target;

}  // namespace
}  // namespace tensorway

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  using namespace tensorway;
  const std::map<std::string, Target> targets{{"requests", {fuzz_requests, seed_requests}},
                                              {"replies", {fuzz_replies, seed_replies}},
                                              {"memory", {fuzz_memory, seed_memory}},
                                              {"manifest", {fuzz_manifest, seed_manifest}}};
  auto chosen = targets.find(std::getenv("FUZZ_TARGET") ?: "");
  require(chosen != targets.end(), "FUZZ_TARGET is requests, replies, memory or manifest");
  target = chosen->second;
  if (const char* folder = std::getenv("FUZZ_SEEDS")) {
    for (u32 number = 0; const std::string& seed : target.seed()) {
      std::ofstream(std::string(folder) + "/seed-" + std::to_string(number++), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size > 0) tensorway::target.fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
