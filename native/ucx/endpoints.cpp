#include "ucx/endpoints.h"

#include <algorithm>
#include <span>
#include <utility>

#include "ucx/messages.h"

namespace tensorway::ucx {
namespace {

constexpr u64 kMaxKeysPerEndpoint = 1024;
// A worker takes milliseconds to make, so a run of removals shares one.
constexpr u64 kReplaceNs = 250 * kMillisecond;
constexpr u64 kSpareSockets = 32;

}  // namespace

Endpoints::Endpoints(const Context& context, u64 timeout_ns) : context_(context), timeout_ns_(timeout_ns) {
  add_worker();
}

void Endpoints::add_worker() {
  auto worker = context_.create_worker();
  on_message(worker.get(), kAnswer, on_answer, this);
  current_ = workers_.emplace_back(std::move(worker));
}

void Endpoints::start(Transfer transfer) {
  std::shared_ptr<Endpoint> endpoint;
  Key key;
  if (ucs_status_t status = find(*transfer.target, endpoint, key); status != UCS_OK) {
    transfer.pieces.clear();
    return transfer.done(status);
  }
  if (endpoint->flights.empty()) endpoint->progress_at = steady_ns();
  Flight& flight = endpoint->flights.emplace_back(std::move(transfer), endpoint.get(), std::move(key), ++transfers_);
  wake(*endpoint, UCS_OK);
  auto region = load<Region::Label>(flight.transfer.target->key.data());
  bool by_messages = (endpoint->on_tcp && !endpoint->on_rdma) || (endpoint->on_shm && !flight.transfer.is_read);
  // Only UCX can copy into a GPU.
  by_messages && !region.cuda ? issue_messages(flight, region.id) : issue_one_sided(flight);
}

ucs_status_t Endpoints::find(const Target& target, std::shared_ptr<Endpoint>& found, Key& key) {
  std::pair name{target.peer, target.worker};
  if (auto place = open_.find(name); place != open_.end()) {
    found = place->second;
  } else {
    try {
      if (!current_) add_worker();
    } catch (const std::runtime_error&) {
      return UCS_ERR_NO_RESOURCE;
    }
    found = std::make_shared<Endpoint>(this, current_, name);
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
    if (ucs_status_t status = ucp_ep_create(current_.get(), &params, &found->handle); status != UCS_OK) {
      found->handle = nullptr;
      wake(*found, status);
    }
    if (found->fault != UCS_OK) return found->fault;
    for (const std::string& lane : lanes(*found)) {
      if (lane.ends_with("/cuda")) continue;
      (lane.starts_with("tcp/") ? found->on_tcp : lane.ends_with("/memory") ? found->on_shm : found->on_rdma) = true;
    }
  }

  if (auto place = found->keys.find(target.key); place != found->keys.end()) return key = place->second, UCS_OK;
  ucp_rkey_h unpacked;
  if (ucs_status_t status = ucp_ep_rkey_unpack(found->handle, target.key.data() + sizeof(Region::Label), &unpacked);
      status != UCS_OK) {
    return status;
  }
  if (found->keys.size() >= kMaxKeysPerEndpoint) found->keys.clear();
  key = found->keys[target.key] = Key(unpacked, ucp_rkey_destroy);
  return UCS_OK;
}

// The first fault takes an endpoint out of the cache, so that the next transfer connects anew.
void Endpoints::wake(Endpoint& endpoint, ucs_status_t fault) {
  has_news_ = true;
  if (!std::exchange(endpoint.listed_busy, true)) busy_.push_back(open_.at(endpoint.name));
  if (fault != UCS_OK && endpoint.fault == UCS_OK) {
    endpoint.fault = fault;
    if (!endpoint.retiring) open_.erase(endpoint.name);
  }
}

void Endpoints::tend() {
  has_news_ = false;
  u64 now = steady_ns();
  busy_.remove_if([&](const auto& endpoint) { return !(endpoint->listed_busy = tend(*endpoint, now)); });
  // The other endpoints must then connect again, so this waits until there are as many stale sockets as those.
  bool overdue = now > replaced_at_ + kReplaceNs || stale_sockets_ > open_.size() + kSpareSockets;
  if (may_be_jammed_ || (stale_sockets_ > open_.size() && overdue)) replace_worker();
  std::erase_if(workers_, [](const auto& worker) { return worker.use_count() == 1; });
}

void Endpoints::replace_worker() {
  for (auto& [name, endpoint] : open_) wake(*endpoint, UCS_OK), endpoint->retiring = true;
  open_.clear(), current_.reset(), stale_sockets_ = 0, may_be_jammed_ = false, replaced_at_ = steady_ns();
}

bool Endpoints::tend(Endpoint& endpoint, u64 now) {
  if (!endpoint.unflushed.empty() && endpoint.fault == UCS_OK) flush(endpoint);
  while (!endpoint.flights.empty()) {
    Flight& flight = endpoint.flights.front();
    if (flight.requests || (flight.unanswered && endpoint.fault == UCS_OK)) break;
    // Not the requests' own statuses: as an endpoint closes, UCX completes its waiting flush with success.
    ucs_status_t status = flight.refused ? UCS_ERR_INVALID_ADDR : endpoint.fault;
    may_be_jammed_ |= endpoint.fault != UCS_OK && endpoint.on_shm && endpoint.worker == current_;
    auto done = std::move(flight.transfer.done);
    awaiting_answers_.erase(flight.ticket);
    endpoint.flights.pop_front();
    endpoint.progress_at = now;
    done(status);
  }
  if (endpoint.retiring && endpoint.flights.empty()) wake(endpoint, UCS_ERR_CANCELED);
  if (!endpoint.flights.empty() && now > endpoint.progress_at + timeout_ns_) wake(endpoint, UCS_ERR_TIMED_OUT);
  if (endpoint.fault == UCS_OK) return !endpoint.flights.empty();

  if (endpoint.handle) close(endpoint);
  if (UCS_PTR_IS_PTR(endpoint.closing)) {
    if (ucp_request_check_status(endpoint.closing) == UCS_INPROGRESS) return true;
    ucp_request_free(std::exchange(endpoint.closing, nullptr));
  }
  return !endpoint.flights.empty();
}

// A graceful close would wait for the peer. This one completes the endpoint's requests by itself.
void Endpoints::close(Endpoint& endpoint) {
  if (endpoint.on_shm && (endpoint.fault == UCS_ERR_CANCELED || endpoint.fault == UCS_ERR_TIMED_OUT)) {
    let_run(send_message(endpoint.handle, kGoodbye, {}, nullptr, 0));
  }
  stale_sockets_ += endpoint.on_tcp && endpoint.worker == current_;
  endpoint.keys.clear();
  endpoint.closing = force_close(std::exchange(endpoint.handle, nullptr));
}

void Endpoints::close(const std::string& peer) {
  for (auto place = open_.lower_bound({peer, ""}); place != open_.end() && place->first.first == peer;) {
    wake(*place++->second, UCS_ERR_CANCELED);
  }
  for (const auto& endpoint : busy_) {
    if (endpoint->name.first == peer) wake(*endpoint, UCS_ERR_CANCELED);
  }
}

void Endpoints::close_all() {
  replace_worker();
  for (const auto& endpoint : busy_) wake(*endpoint, UCS_ERR_CANCELED);
}

void Endpoints::abandon() {
  for (const auto& endpoint : busy_) {
    for (Flight& flight : endpoint->flights) flight.key.reset();
    endpoint->worker.reset();
  }
  workers_.clear();
  for (const auto& endpoint : std::exchange(busy_, {})) {
    for (Flight& flight : endpoint->flights) flight.transfer.done(endpoint->fault);
  }
}

Endpoints::Stats Endpoints::stats() const {
  Stats stats{transfers_, open_.size(), 0};
  for (const auto& [name, endpoint] : open_) stats.keys += endpoint->keys.size();
  return stats;
}

std::vector<std::string> Endpoints::lanes(const std::string& peer) const {
  std::vector<std::string> all;
  for (auto place = open_.lower_bound({peer, ""}); place != open_.end() && place->first.first == peer; ++place) {
    std::ranges::move(lanes(*place->second), std::back_inserter(all));
  }
  return all;
}

std::vector<std::string> Endpoints::lanes(const Endpoint& endpoint) {
  ucp_transport_entry_t entries[64];
  ucp_ep_attr_t attributes{.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
  attributes.transports = {entries, std::size(entries), sizeof entries[0]};
  if (ucp_ep_query(endpoint.handle, &attributes) != UCS_OK) return {};
  std::vector<std::string> lanes;
  for (const auto& entry : std::span(entries, attributes.transports.num_entries)) {
    lanes.push_back(std::string(entry.transport_name) + "/" + entry.device_name);
  }
  return lanes;
}

}  // namespace tensorway::ucx
