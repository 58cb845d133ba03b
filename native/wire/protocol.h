// The frames that follow the handshake, which carries the protocol's version. Requests are answered in order, and
// only puts are sent ahead of a reply.
//
// - kGet: the reply is followed by the values that are kOk, and then by each item's status again, since a value may
//   change while it is sent.
// - kPut: the request is followed by the values, and then by a checksum for each.
// - In either, a header that says `striped` has its values spread as streams.h tells.
// - kReserve and kCommit: a put by a client that maps the file, and copies between the two.
// - kFetch: such a client has values brought from disk into memory. Those that were are kOk.
// - kControl: the body is a message for the Python side.
// - kMoved: the whole reply to a request whose membership revision the node does not serve.
//
// Once a connection uses UCX, each side reads the values from the other's memory, and signals with single bytes:
// - kGet: the reply is followed by `extents` of WireExtent. The client signals when it has read them, and then gets
//   the statuses.
// - kPut: the values go through the client's two slots in turn. The client signals each slot that it has filled, and
//   the node each that it has read and the client needs again. Then come the checksums.
#pragma once

#include <string>
#include <vector>

#include "store/store.h"
#include "wire/socket.h"

namespace tensorway {

constexpr u64 kMaxFrameKeys = 1024;
constexpr u64 kMaxBodyBytes = 1 * kMiB;

enum class Op : u8 { kGet = 1, kExists, kMatch, kDelete, kVerify, kPut, kReserve, kCommit, kControl, kFetch, kMoved };

struct FrameHeader {
  u32 check;  // of the rest of the header, and the body
  u32 body_bytes;
  u32 keys;
  Op op;
  u8 any_size;
  union {
    u8 hold;  // of a get
    u8 pin;   // of a put: see EntryFields
  };
  // A put that was sent before the last was answered: if that found no room, this does not wait for any.
  u8 follows : 1;
  Counting counting : 2;
  u8 striped : 1;  // the values that follow are spread over the connection's Streams
  u8 unused : 4;
  u64 membership_revision;
  Stamps stamps;
  u64 own_keys;     // see PutTerms
  u64 duration_ns;  // a TTL or a lease
  u64 max_wait_ns;
  Grant grant;  // a request sets only the bytes that it wants
  u64 extents;
};

struct WireExtent {
  u64 offset, size;  // in the arena
};

// A request's body is one of these for each key, then their names. A reply's has no names.
struct WireItem {
  u64 size;
  u32 checksum;
  u32 position_or_status;
};

class Frame {
 public:
  FrameHeader header{};
  std::string body;

  void set_questions(std::span<const Item> items);
  void set_answers(std::span<const Item> items);
  // These fail with EPROTO on a malformed body. The items' names point into it.
  std::vector<Item> questions() const;
  void read_answers(std::span<Item> items) const;

  // `values` follow the frame. Unless `more` is false, something must follow them.
  void send(Socket& socket, std::span<const Span> values = {}, std::span<u32> sums = {}, bool more = true);
  void receive(Socket& socket);

 private:
  u32 computed_check() const;
};

template <class T>
Span bytes_of(std::vector<T>& values) {
  return {reinterpret_cast<u8*>(values.data()), values.size() * sizeof(T)};
}

// Where each item's checksum starts.
std::vector<u32> name_sums(std::span<const Item> items);

void send_signal(Socket& socket);
void await_signal(Socket& socket);
}  // namespace tensorway
