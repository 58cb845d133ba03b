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

Endpoints::Endpoints(const Context& context, SocketSet& sockets, u64 timeout_ns)
    : context_(context), sockets_(sockets), timeout_ns_(timeout_ns) {
  current_ = add_worker();
}

std::shared_ptr<ucp_worker> Endpoints::add_worker() {
  auto worker = context_.create_worker();
  on_message(worker.get(), kAnswer, on_answer, this);
  return workers_.emplace_back(std::move(worker));
}

void Endpoints::start(Transfer transfer) {
  auto endpoint = find(*transfer.target);
  if (endpoint->operations.empty()) endpoint->progress_at = steady_ns();
  Operation& operation = endpoint->operations.emplace_back(std::move(transfer), endpoint.get(), ++transfers_);
  wake(*endpoint, UCS_OK);
  if (endpoint->handle) issue(operation);
}

std::shared_ptr<Endpoints::Endpoint> Endpoints::find(const Target& target) {
  std::pair name{target.peer, target.worker};
  if (auto place = open_.find(name); place != open_.end()) return place->second;
  auto endpoint = open_[name] = std::make_shared<Endpoint>(this, name);
  try {
    auto socket_name = load<Socket::Name>(target.worker.data());
    if (socket_name && context_.has_shared_memory && (endpoint->socket = Socket::connect(socket_name))) {
      endpoint->worker = add_worker();
      sockets_.add(*endpoint->socket, [this, waiting = endpoint.get()] { on_socket(*waiting); });
    } else {
      endpoint->worker = current_ ? current_ : current_ = add_worker();
      connect(*endpoint, target.worker.data() + sizeof socket_name);
    }
  } catch (const std::runtime_error&) {
    wake(*endpoint, UCS_ERR_NO_RESOURCE);
  }
  return endpoint;
}

void Endpoints::connect(Endpoint& endpoint, const char* address) {
  auto on_fault = [](void* given, ucp_ep_h, ucs_status_t status) {
    auto& failed = *static_cast<Endpoint*>(given);
    failed.owner->wake(failed, status);
  };
  ucp_ep_params_t params{.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                       UCP_EP_PARAM_FIELD_ERR_HANDLER,
                         .address = reinterpret_cast<const ucp_address_t*>(address),
                         .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                         .err_handler = {on_fault, &endpoint}};
  if (ucs_status_t status = ucp_ep_create(endpoint.worker.get(), &params, &endpoint.handle); status != UCS_OK) {
    endpoint.handle = nullptr;
    return wake(endpoint, status);
  }
  for (const std::string& lane : lanes(endpoint)) {
    if (lane.ends_with("/cuda")) continue;
    (lane.starts_with("tcp/")    ? endpoint.on_tcp
     : lane.ends_with("/memory") ? endpoint.on_shm
                                 : endpoint.on_rdma) = true;
  }
}

void Endpoints::on_socket(Endpoint& endpoint) {
  std::string address;
  while (!endpoint.hung_up) {
    auto message = endpoint.socket->receive();
    if (!message) break;
    address = *message, endpoint.hung_up = message->empty();
  }
  if (endpoint.fault != UCS_OK) return;
  wake(endpoint, UCS_OK);
  // What the peer answered before it went still counts.
  while (endpoint.hung_up && ucp_worker_progress(endpoint.worker.get())) continue;
  if (address.empty() || endpoint.handle) return;
  connect(endpoint, address.data());
  for (Operation& operation : endpoint.operations) issue(operation);
}

void Endpoints::issue(Operation& operation) {
  Endpoint& endpoint = *operation.endpoint;
  if (endpoint.fault != UCS_OK) return;
  const std::string& key = operation.transfer.target->key;
  if (auto place = endpoint.keys.find(key); place != endpoint.keys.end()) {
    operation.key = place->second;
  } else {
    ucp_rkey_h unpacked;
    operation.refusal = ucp_ep_rkey_unpack(endpoint.handle, key.data() + sizeof(Region::Label), &unpacked);
    if (operation.refusal != UCS_OK) return await_answers(operation, 0);
    if (endpoint.keys.size() >= kMaxKeysPerEndpoint) endpoint.keys.clear();
    operation.key = endpoint.keys[key] = Key(unpacked, ucp_rkey_destroy);
  }
  auto region = load<Region::Label>(key.data());
  bool by_messages = (endpoint.on_tcp && !endpoint.on_rdma) || (endpoint.on_shm && !operation.transfer.is_read);
  // Only UCX can copy into a GPU.
  by_messages && !region.cuda ? issue_messages(operation, region.id) : issue_one_sided(operation);
}

// The first fault takes an endpoint out of the cache, so that the next transfer connects anew.
void Endpoints::wake(Endpoint& endpoint, ucs_status_t fault) {
  has_events_ = true;
  if (!std::exchange(endpoint.listed_busy, true)) busy_.push_back(open_.at(endpoint.name));
  if (fault != UCS_OK && endpoint.fault == UCS_OK) {
    endpoint.fault = fault;
    if (!endpoint.retiring) open_.erase(endpoint.name);
  }
}

void Endpoints::poll() {
  has_events_ = false;
  u64 now = steady_ns();
  busy_.remove_if([&](const auto& endpoint) { return !(endpoint->listed_busy = poll(*endpoint, now)); });
  // The other endpoints must then connect again, so this waits until there are as many stale sockets as those.
  bool overdue = now > replaced_at_ + kReplaceNs || stale_sockets_ > open_.size() + kSpareSockets;
  if (stale_sockets_ > open_.size() && overdue) replace_worker();
  std::erase_if(workers_, [](const auto& worker) { return worker.use_count() == 1; });
}

void Endpoints::replace_worker() {
  for (auto& [name, endpoint] : open_) {
    if (endpoint->worker == current_) wake(*endpoint, UCS_OK), endpoint->retiring = true;
  }
  std::erase_if(open_, [](const auto& entry) { return entry.second->retiring; });
  current_.reset(), stale_sockets_ = 0, replaced_at_ = steady_ns();
}

bool Endpoints::poll(Endpoint& endpoint, u64 now) {
  if (!endpoint.unflushed.empty() && endpoint.fault == UCS_OK) flush(endpoint);
  while (!endpoint.operations.empty()) {
    Operation& operation = endpoint.operations.front();
    if (operation.requests || (operation.unanswered && endpoint.fault == UCS_OK)) break;
    // Not the requests' own statuses: as an endpoint closes, UCX completes its waiting flush with success.
    ucs_status_t status = operation.refusal != UCS_OK ? operation.refusal : endpoint.fault;
    auto done = std::move(operation.transfer.done);
    awaiting_answers_.erase(operation.ticket);
    endpoint.operations.pop_front();
    endpoint.progress_at = now;
    done(status);
  }
  if (endpoint.hung_up) wake(endpoint, UCS_ERR_CONNECTION_RESET);
  if (endpoint.retiring && endpoint.operations.empty()) wake(endpoint, UCS_ERR_CANCELED);
  if (!endpoint.operations.empty() && now > endpoint.progress_at + timeout_ns_) wake(endpoint, UCS_ERR_TIMED_OUT);
  if (endpoint.fault == UCS_OK) return !endpoint.operations.empty();

  if (endpoint.handle) close(endpoint);
  if (UCS_PTR_IS_PTR(endpoint.closing)) {
    if (ucp_request_check_status(endpoint.closing) == UCS_INPROGRESS) return true;
    ucp_request_free(std::exchange(endpoint.closing, nullptr));
  }
  return !endpoint.operations.empty();
}

// A graceful close would wait for the peer. This one completes the endpoint's requests by itself.
void Endpoints::close(Endpoint& endpoint) {
  stale_sockets_ += endpoint.on_tcp && endpoint.worker == current_;
  endpoint.keys.clear();
  ucp_request_param_t param{.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
  endpoint.closing = ucp_ep_close_nbx(std::exchange(endpoint.handle, nullptr), &param);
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
  while (!open_.empty()) wake(*open_.begin()->second, UCS_ERR_CANCELED);
  replace_worker();
  for (const auto& endpoint : busy_) wake(*endpoint, UCS_ERR_CANCELED);
}

void Endpoints::abandon() {
  for (const auto& endpoint : busy_) {
    for (Operation& operation : endpoint->operations) operation.key.reset();
    endpoint->worker.reset();
  }
  workers_.clear();
  for (const auto& endpoint : std::exchange(busy_, {})) {
    for (Operation& operation : endpoint->operations) operation.transfer.done(endpoint->fault);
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
  if (!endpoint.handle || ucp_ep_query(endpoint.handle, &attributes) != UCS_OK) return {};
  std::vector<std::string> lanes;
  for (const auto& entry : std::span(entries, attributes.transports.num_entries)) {
    lanes.push_back(std::string(entry.transport_name) + "/" + entry.device_name);
  }
  return lanes;
}

}  // namespace tensorway::ucx
