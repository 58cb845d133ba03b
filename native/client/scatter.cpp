#include "client/scatter.h"

#include <poll.h>

namespace tensorway {
namespace {

int outcome_of(auto call) try { return call(); } catch (const Moved&) {
  return kUnfinished;
} catch (const std::system_error& error) {
  return error.code().value();
}

int finish(Op op, Reader& reader, Batch& part, u64 duration_ns) {
  if (op == Op::kGet && (reader.get(part, 0, part.items.size()) || part.is_damaged())) return kUnfinished;
  if (op == Op::kExists) reader.exists(part);
  if (op == Op::kMatch) reader.match_prefix(part, duration_ns);
  if (op == Op::kPut) dynamic_cast<Connection&>(reader).put(part, 0, part.items.size(), duration_ns);
  if (op == Op::kDelete) dynamic_cast<Connection&>(reader).remove(part);
  return 0;
}

}  // namespace

std::vector<int> scatter(Op op, std::span<Reader* const> readers, std::span<Batch* const> parts, u64 duration_ns) {
  std::vector<int> outcomes(parts.size(), kUnfinished);
  std::vector<u64> waiting;
  std::vector<Socket*> sockets;
  for (u64 i = 0; i < parts.size(); ++i) {
    outcomes[i] = outcome_of([&] {
      auto* connection = dynamic_cast<Connection*>(readers[i]);
      if (!connection || !connection->send_ahead(op, *parts[i], duration_ns)) {
        return finish(op, *readers[i], *parts[i], duration_ns);
      }
      waiting.push_back(i), sockets.push_back(&connection->socket());
      return int(ETIMEDOUT);  // unless its reply comes
    });
    // A node that takes no more bytes has cost a timeout. The rest are left, so that several do not cost one each.
    if (outcomes[i] == ETIMEDOUT && (waiting.empty() || waiting.back() != i)) break;
  }
  while (!waiting.empty()) {
    u64 ready = 0;
    if (outcome_of([&] { return ready = Socket::await_any(sockets, POLLIN), 0; })) break;
    u64 i = waiting[ready];
    waiting.erase(waiting.begin() + ready), sockets.erase(sockets.begin() + ready);
    outcomes[i] = outcome_of([&] { return finish(op, *readers[i], *parts[i], duration_ns); });
  }
  return outcomes;
}

}  // namespace tensorway
