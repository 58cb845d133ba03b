#include "ucx/endpoints.h"

#include <algorithm>
#include <span>
#include <utility>

namespace tensorway::ucx {
namespace {

// Each request that completes counts as progress, so a long transfer on a slow lane does not time out.
constexpr u64 kMaxRequestBytes = 4 * kMiB;
constexpr u64 kMaxKeysPerEndpoint = 1024;

}  // namespace

void Endpoints::start(Transfer transfer) {
  std::shared_ptr<Endpoint> endpoint;
  Key key;
  if (ucs_status_t status = find(*transfer.target, endpoint, key); status != UCS_OK) {
    transfer.pieces.clear();
    return transfer.done(status);
  }
  ++transfers_;
  if (endpoint->flights.empty()) endpoint->progress_at = steady_ns();
  Flight& flight = endpoint->flights.emplace_back(std::move(transfer), endpoint.get(), std::move(key));
  for (const Piece& piece : flight.transfer.pieces) issue(flight, piece);
  if (!flight.transfer.is_read) ++flight.requests, endpoint->unflushed.push_back(&flight);
  wake(*endpoint, flight.status);
}

ucs_status_t Endpoints::find(const Target& target, std::shared_ptr<Endpoint>& found, Key& key) {
  std::pair name{target.peer, target.worker};
  if (auto place = open_.find(name); place != open_.end()) {
    found = place->second;
  } else {
    found = std::make_shared<Endpoint>(this, name);
    auto on_fault = [](void* given, ucp_ep_h, ucs_status_t status) {
      auto& endpoint = *static_cast<Endpoint*>(given);
      endpoint.owner->wake(endpoint, status);
    };
    ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                         UCP_EP_PARAM_FIELD_ERR_HANDLER,
                           .address = reinterpret_cast<const ucp_address_t*>(target.worker.data()),
                           .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                           .err_handler = {on_fault, found.get()}};
    open_.emplace(name, found);
    if (ucs_status_t status = ucp_ep_create(worker_, &params, &found->handle); status != UCS_OK) {
      found->handle = nullptr;
      wake(*found, status);
    }
    if (found->fault != UCS_OK) return found->fault;
  }

  if (auto place = found->keys.find(target.key); place != found->keys.end()) return key = place->second, UCS_OK;
  ucp_rkey_h unpacked;
  if (ucs_status_t status = ucp_ep_rkey_unpack(found->handle, target.key.data(), &unpacked); status != UCS_OK) {
    return status;
  }
  if (found->keys.size() >= kMaxKeysPerEndpoint) found->keys.clear();
  key = found->keys[target.key] = Key(unpacked, ucp_rkey_destroy);
  return UCS_OK;
}

void Endpoints::issue(Flight& flight, const Piece& piece) {
  ucp_request_param_t param{
      .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
      .user_data = &flight,
      .memory_type = piece.cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
  param.cb.send = [](void* request, ucs_status_t status, void* given) {
    ucp_request_free(request);
    complete(*static_cast<Flight*>(given), status);
  };
  if (piece.region) param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH, param.memh = piece.region->handle;

  for (u64 at = 0; at < piece.size && flight.status == UCS_OK; at += kMaxRequestBytes) {
    u64 size = std::min(piece.size - at, kMaxRequestBytes);
    ucp_ep_h to = flight.endpoint->handle;
    void* request = flight.transfer.is_read
                        ? ucp_get_nbx(to, piece.local + at, size, piece.remote + at, flight.key.get(), &param)
                        : ucp_put_nbx(to, piece.local + at, size, piece.remote + at, flight.key.get(), &param);
    if (UCS_PTR_IS_ERR(request)) flight.status = UCS_PTR_STATUS(request);
    flight.requests += UCS_PTR_IS_PTR(request);
  }
}

// A put completes once its source is free. Only a flush says that it has arrived, and one serves a whole group.
void Endpoints::flush(Endpoint& endpoint) {
  using Group = std::vector<Flight*>;
  auto on_flushed = [](void* request, ucs_status_t status, void* given) {
    if (request) ucp_request_free(request);
    std::unique_ptr<Group> group(static_cast<Group*>(given));
    for (Flight* flight : *group) complete(*flight, status);
  };
  ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                            .user_data = new Group(std::exchange(endpoint.unflushed, {}))};
  param.cb.send = on_flushed;
  void* request = endpoint.fault == UCS_OK ? ucp_ep_flush_nbx(endpoint.handle, &param) : UCS_STATUS_PTR(endpoint.fault);
  if (!UCS_PTR_IS_PTR(request)) on_flushed(nullptr, UCS_PTR_RAW_STATUS(request), param.user_data);
}

void Endpoints::complete(Flight& flight, ucs_status_t status) {
  Endpoint& endpoint = *flight.endpoint;
  --flight.requests;
  // Later puts go on completing into a socket's buffer while the peer is stopped.
  if (&flight == &endpoint.flights.front()) endpoint.progress_at = steady_ns();
  endpoint.owner->wake(endpoint, status);
  if (flight.status == UCS_OK && status != UCS_OK) flight.status = endpoint.fault;
}

// The first fault takes an endpoint out of the cache, so that the next transfer connects anew.
void Endpoints::wake(Endpoint& endpoint, ucs_status_t fault) {
  has_news_ = true;
  if (!std::exchange(endpoint.listed_busy, true)) busy_.push_back(open_.at(endpoint.name));
  if (fault != UCS_OK && endpoint.fault == UCS_OK) {
    endpoint.fault = fault;
    open_.erase(endpoint.name);
  }
}

void Endpoints::tend() {
  has_news_ = false;
  u64 now = steady_ns();
  busy_.remove_if([&](const auto& endpoint) { return !(endpoint->listed_busy = tend(*endpoint, now)); });
}

bool Endpoints::tend(Endpoint& endpoint, u64 now) {
  if (!endpoint.unflushed.empty()) flush(endpoint);
  while (!endpoint.flights.empty() && endpoint.flights.front().requests == 0) {
    auto done = std::move(endpoint.flights.front().transfer.done);
    ucs_status_t status = endpoint.flights.front().status;
    endpoint.flights.pop_front();
    endpoint.progress_at = now;
    done(status);
  }
  if (!endpoint.flights.empty() && now > endpoint.progress_at + timeout_ns_) wake(endpoint, UCS_ERR_TIMED_OUT);
  if (endpoint.fault == UCS_OK) return !endpoint.flights.empty();

  if (endpoint.handle) {
    // A graceful close would wait for the peer. This one completes the endpoint's requests with an error.
    ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    endpoint.keys.clear();
    endpoint.closing = ucp_ep_close_nbx(std::exchange(endpoint.handle, nullptr), &param);
  }
  if (UCS_PTR_IS_PTR(endpoint.closing)) {
    if (ucp_request_check_status(endpoint.closing) == UCS_INPROGRESS) return true;
    ucp_request_free(std::exchange(endpoint.closing, nullptr));
  }
  return !endpoint.flights.empty();
}

void Endpoints::close(const std::string& peer) {
  for (auto place = open_.lower_bound({peer, ""}); place != open_.end() && place->first.first == peer;) {
    wake(*place++->second, UCS_ERR_CANCELED);
  }
}

void Endpoints::close_all() {
  while (!open_.empty()) wake(*open_.begin()->second, UCS_ERR_CANCELED);
}

void Endpoints::abandon() {
  for (const auto& endpoint : busy_) {
    for (Flight& flight : endpoint->flights) flight.transfer.done(endpoint->fault);
  }
  // An rkey must not be destroyed after its worker.
  if (!busy_.empty()) new auto(std::move(busy_));
}

Endpoints::Stats Endpoints::stats() const {
  Stats stats{transfers_, open_.size(), 0};
  for (const auto& [name, endpoint] : open_) stats.keys += endpoint->keys.size();
  return stats;
}

std::vector<std::string> Endpoints::lanes(const std::string& peer) const {
  std::vector<std::string> lanes;
  for (auto place = open_.lower_bound({peer, ""}); place != open_.end() && place->first.first == peer; ++place) {
    ucp_transport_entry_t entries[64];
    ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
    attributes.transports = {entries, std::size(entries), sizeof entries[0]};
    if (ucp_ep_query(place->second->handle, &attributes) != UCS_OK) continue;
    for (const auto& entry : std::span(entries, attributes.transports.num_entries)) {
      lanes.push_back(std::string(entry.transport_name) + "/" + entry.device_name);
    }
  }
  return lanes;
}

}  // namespace tensorway::ucx
