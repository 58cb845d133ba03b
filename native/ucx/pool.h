// Workers on one context. Every method is thread-safe. src/tensorway/ucx/pool.py checks what it is given.
#pragma once

#include <condition_variable>

#include "ucx/worker.h"
#include "wire/remote_memory.h"

namespace tensorway::ucx {

class Pool {
 public:
  struct Completion {
    u64 ticket;
    ucs_status_t status;
  };

  Pool(const std::map<std::string, std::string>& settings, u64 workers, u64 timeout_ns);
  ~Pool() { close(); }

  // These throw std::runtime_error once it is closed.
  std::shared_ptr<Context> context();
  std::shared_ptr<Worker> worker(u64 number);

  std::shared_ptr<Region> add_region(u8* data, u64 size, bool cuda, bool writable);
  void remove_region(const std::shared_ptr<Region>& region);
  // Memory that stays mapped until the pool closes, since a peer may ask for it late. It is reused once the
  // caller and its transfers have let go of it.
  std::shared_ptr<Region> staging_region(u64 size);

  // Queues a write on the next worker in rotation.
  void write(u64 ticket, std::shared_ptr<const Target> target, std::vector<Piece> pieces);
  // Waits for some. Empty once the pool is closed and all have been taken.
  std::vector<Completion> take_completions();
  // Reads of the peer's `size` bytes at `address` into `local`, through the next worker in a rotation of their own.
  // It keeps `receiver`, the address at which that peer reads from us.
  std::shared_ptr<RemoteMemory> open_remote(Target target, u64 address, u64 size, std::shared_ptr<Region> local,
                                            Inbound::Address receiver);
  void remove_peer(const std::string& peer);
  // False if a worker is stuck inside UCX. Memory that the pool was given must then never be freed.
  bool close();

 private:
  struct Completions {
    std::mutex mutex;
    std::condition_variable changed;
    std::vector<Completion> list;
    bool ended = false;
  };
  std::unique_lock<std::mutex> lock_open();

  std::mutex mutex_, closing_;
  std::shared_ptr<Context> context_;
  std::vector<std::shared_ptr<Worker>> workers_;
  std::multimap<const u8*, std::shared_ptr<Region>> regions_;
  std::vector<std::shared_ptr<Region>> staging_;
  const std::shared_ptr<Completions> completions_ = std::make_shared<Completions>();
  u64 next_writer_ = 0, next_reader_ = 0;
  bool stuck_ = false;
};

}  // namespace tensorway::ucx
