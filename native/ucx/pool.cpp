#include "ucx/pool.h"

#include <malloc.h>

#include <utility>

namespace tensorway::ucx {
namespace {

constexpr u64 kStopNs = 5 * kSecond;

class Remote : public RemoteMemory {
 public:
  Remote(std::weak_ptr<Worker> worker, Target target, u64 address, u64 size, std::shared_ptr<Region> local,
         Inbound::Address receiver)
      : worker_(std::move(worker)),
        target_(std::make_shared<Target>(std::move(target))),
        address_(address),
        size_(size),
        local_(std::move(local)),
        receiver_(std::move(receiver)) {}
  ~Remote() override { cancel(); }

  Span local() const override { return {local_->data, local_->size}; }

  void start(std::span<const Move> moves) override {
    auto result = std::make_shared<std::promise<ucs_status_t>>();
    auto probe = std::make_shared<u8>();
    Transfer transfer{target_, true, {}, [result, probe](ucs_status_t status) { result->set_value(status); }};
    if (moves.empty()) transfer.pieces.push_back({probe.get(), address_, 1});
    for (auto [to, offset, size] : moves) {
      if (size > size_ || offset > size_ - size || !local_->holds(to, size)) fail(EPROTO, "a read is out of range");
      transfer.pieces.push_back({to, address_ + offset, size, false, local_});
    }
    auto worker = worker_.lock();
    if (!worker) fail(ECANCELED, "the UCX pool is closed");
    result_ = result->get_future();
    worker->start(std::move(transfer));
  }

  bool wait(u64 ns) override {
    if (result_.wait_for(std::chrono::nanoseconds(ns)) != std::future_status::ready) return false;
    if (ucs_status_t status = result_.get(); status != UCS_OK) {
      int code = status == UCS_ERR_TIMED_OUT ? ETIMEDOUT : status == UCS_ERR_CANCELED ? ECANCELED : ECONNABORTED;
      fail(code, (std::string("UCX: ") + ucs_status_string(status)).c_str());
    }
    return true;
  }

  void cancel() override {
    if (auto worker = worker_.lock())
      worker->post([target = target_](Endpoints& all, Inbound&) { all.close(target->peer); });
  }

 private:
  const std::weak_ptr<Worker> worker_;
  const std::shared_ptr<const Target> target_;
  const u64 address_, size_;
  const std::shared_ptr<Region> local_;
  const Inbound::Address receiver_;
  std::future<ucs_status_t> result_;
};

// UCX frees tens of megabytes as it ends, and glibc would keep a varying part of that resident.
struct TrimsHeap {
  ~TrimsHeap() {
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }
};

}  // namespace

Pool::Pool(const std::map<std::string, std::string>& settings, u64 workers, u64 timeout_ns)
    : context_(std::make_shared<Context>(settings)) {
  try {
    while (workers_.size() < workers) workers_.push_back(Worker::launch(context_, timeout_ns));
  } catch (...) {
    close();
    throw;
  }
}

std::shared_ptr<Context> Pool::context() { return lock_open(), context_; }

std::shared_ptr<Worker> Pool::worker(u64 number) { return lock_open(), workers_.at(number); }

std::shared_ptr<Region> Pool::add_region(u8* data, u64 size, bool cuda, bool writable) {
  auto region = std::make_shared<Region>(context(), data, size, cuda, writable);
  auto lock = lock_open();
  return regions_.emplace(data, std::move(region))->second;
}

void Pool::remove_region(const std::shared_ptr<Region>& region) {
  region->withdraw();
  std::lock_guard lock(mutex_);
  for (auto [place, end] = regions_.equal_range(region->data); place != end;) {
    place = place->second == region ? regions_.erase(place) : std::next(place);
  }
}

std::shared_ptr<Region> Pool::staging_region(u64 size) {
  auto lock = lock_open();
  for (const auto& region : staging_) {
    if (region.use_count() == 1 && region->size == size) return region;
  }
  return staging_.emplace_back(std::make_shared<Region>(context_, nullptr, size, false, false));
}

void Pool::write(u64 ticket, std::shared_ptr<const Target> target, std::vector<Piece> pieces) {
  auto done = [ticket, completions = completions_](ucs_status_t status) {
    std::lock_guard lock(completions->mutex);
    completions->list.push_back({ticket, status});
    completions->changed.notify_one();
  };
  auto lock = lock_open();
  // A source that lies in no region is registered by UCX for each write, or copied.
  for (Piece& piece : pieces) {
    auto after = regions_.upper_bound(piece.local);
    if (after != regions_.begin() && (--after)->second->holds(piece.local, piece.size)) piece.region = after->second;
  }
  workers_[next_writer_++ % workers_.size()]->start({std::move(target), false, std::move(pieces), done});
}

std::vector<Pool::Completion> Pool::take_completions() {
  std::unique_lock lock(completions_->mutex);
  completions_->changed.wait(lock, [&] { return !completions_->list.empty() || completions_->ended; });
  return std::exchange(completions_->list, {});
}

std::shared_ptr<RemoteMemory> Pool::open_remote(Target target, u64 address, u64 size, std::shared_ptr<Region> local,
                                                Inbound::Address receiver) {
  auto lock = lock_open();
  auto worker = workers_[next_reader_++ % workers_.size()];
  return std::make_shared<Remote>(worker, std::move(target), address, size, std::move(local), std::move(receiver));
}

void Pool::remove_peer(const std::string& peer) {
  std::lock_guard lock(mutex_);
  for (const auto& worker : workers_) worker->post([peer](Endpoints& endpoints, Inbound&) { endpoints.close(peer); });
}

bool Pool::close() {
  std::lock_guard once(closing_);
  TrimsHeap at_end;
  std::unique_lock lock(mutex_);
  auto context = std::move(context_);
  auto workers = std::exchange(workers_, {});
  auto regions = std::pair(std::exchange(regions_, {}), std::exchange(staging_, {}));
  lock.unlock();

  for (const auto& worker : workers) worker->stop();
  for (const auto& worker : workers) stuck_ = stuck_ || !worker->wait_until_stopped(kStopNs);
  if (stuck_) new auto(std::move(regions));
  std::lock_guard ending(completions_->mutex);
  completions_->ended = true;
  completions_->changed.notify_all();
  return !stuck_;
}

std::unique_lock<std::mutex> Pool::lock_open() {
  std::unique_lock lock(mutex_);
  if (!context_) throw std::runtime_error("the pool is closed");
  return lock;
}

}  // namespace tensorway::ucx
