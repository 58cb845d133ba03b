#include "wire/protocol.h"

namespace tensorway {
namespace {

[[noreturn]] void malformed() { fail(EPROTO, "a frame is malformed or damaged"); }

}  // namespace

void Frame::set_questions(std::span<const Item> items) {
  header.keys = items.size();
  u64 name_at = items.size() * sizeof(WireItem), bytes = name_at;
  for (const Item& item : items) bytes += item.name.size();
  body.resize(bytes);
  for (u64 i = 0; i < items.size(); ++i) {
    WireItem question{items[i].size, items[i].checksum, items[i].position};
    std::memcpy(&body[i * sizeof question], &question, sizeof question);
    name_at += items[i].name.copy(&body[name_at], items[i].name.size());
  }
}

void Frame::set_answers(std::span<const Item> items) {
  header.keys = items.size();
  body.resize(items.size() * sizeof(WireItem));
  for (u64 i = 0; i < items.size(); ++i) {
    WireItem answer{items[i].size, items[i].checksum, u32(items[i].status)};
    std::memcpy(&body[i * sizeof answer], &answer, sizeof answer);
  }
}

std::vector<Item> Frame::questions() const {
  if (header.keys > kMaxFrameKeys || header.keys * sizeof(WireItem) > body.size()) malformed();
  std::string_view names = std::string_view(body).substr(header.keys * sizeof(WireItem));
  std::vector<Item> items(header.keys);
  for (u64 i = 0; i < items.size(); ++i) {
    if (names.size() < sizeof(NameHeader)) malformed();
    auto name = load<NameHeader>(names.data());
    u64 length = name.name_bytes();
    if (name.namespace_bytes > kMaxNamespaceBytes || name.key_bytes > kMaxKeyBytes || length > names.size())
      malformed();
    auto [size, checksum, position] = load<WireItem>(&body[i * sizeof(WireItem)]);
    items[i] = {names.substr(0, length), crc32c(names.data(), length), position, size, checksum, Status::kOk};
    names.remove_prefix(length);
  }
  if (!names.empty() || header.stamps.keys >> 32 || header.duration_ns >> 62) malformed();
  return items;
}

void Frame::read_answers(std::span<Item> items) const {
  if (body.size() != items.size() * sizeof(WireItem)) malformed();
  for (u64 i = 0; i < items.size(); ++i) {
    auto [size, checksum, status] = load<WireItem>(&body[i * sizeof(WireItem)]);
    if (status > u32(Status::kOnDisk)) malformed();
    items[i].size = size, items[i].checksum = checksum, items[i].status = Status(status);
  }
}

void Frame::send(Socket& socket, std::span<const Span> values, std::span<u32> sums, bool more) {
  header.body_bytes = body.size();
  header.check = computed_check();
  std::vector<Span> spans{{(u8*)&header, sizeof header}, {(u8*)body.data(), body.size()}};
  spans.insert(spans.end(), values.begin(), values.end());
  socket.send(spans, sums, more && !values.empty());
}

void Frame::receive(Socket& socket) {
  socket.receive({{{(u8*)&header, sizeof header}}});
  if (header.body_bytes > kMaxBodyBytes) malformed();
  body.resize(header.body_bytes);
  socket.receive({{{(u8*)body.data(), body.size()}}});
  if (header.check != computed_check()) malformed();
}

u32 Frame::computed_check() const {
  return crc32c(body.data(), body.size(), crc32c(&header.body_bytes, sizeof header - sizeof header.check));
}

void send_signal(Socket& socket) {
  u8 signal = 0;
  socket.send({{{&signal, 1}}});
}

void await_signal(Socket& socket) {
  u8 signal;
  socket.receive({{{&signal, 1}}});
}

std::vector<u32> name_sums(std::span<const Item> items) {
  std::vector<u32> sums(items.size());
  std::ranges::transform(items, sums.begin(), &Item::hash);
  return sums;
}

}  // namespace tensorway
