// The read calls, which are the same whether they look in the memory file or ask the node.
#pragma once

#include <memory>

#include "client/batch.h"
#include "wire/protocol.h"

namespace tensorway {

class Reader {
 public:
  Reader(int socket_fd, u64 timeout_ns) : socket_fd_(socket_fd), timeout_ns_(timeout_ns) {}
  virtual ~Reader() = default;

  // True if it left values that are on disk, for a Connection to get.
  bool get(Batch& batch, u32 begin, u32 end);
  void exists(Batch& batch);
  void match_prefix(Batch& batch, u64 lease_ns);

 protected:
  virtual bool reaches_disk() const { return false; }
  // Answers one round, or throws.
  virtual void look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) = 0;
  // The same, filling the caller's memory and extending `sums` with what arrived.
  virtual void read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) = 0;

  // Copies of the next items with this status, from `begin` on, that fit a frame. Moves `begin` past them.
  static std::vector<Item> next_round(const Batch& batch, u32& begin, u32 end, Status status);
  static void record(Batch& batch, std::span<const Item> round);
  void read_mapped(const MemoryFile& file, Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold,
                   u64 started_ns);
  void check_mapping(const MemoryFile& file, const Batch& batch) const;
  virtual void check_alive() const;

  const int socket_fd_;
  const u64 timeout_ns_;
};

// Reads with no round trip. Thread-safe.
class LocalReader : public Reader {
 public:
  // Once the node's liveness word is cleared and `socket_fd` has hung up, the file may be a dead node's, and calls fail
  // with ESTALE.
  LocalReader(int memory_fd, int read_counts_fd, int socket_fd, u64 timeout_ns)
      : Reader(socket_fd, timeout_ns),
        file(std::make_shared<MemoryFile>(memory_fd, MemoryFile::kClient, read_counts_fd)),
        life_(file->control().liveness.generation()) {}

  // A whole get, if nothing is in its way. If it returns false, get() goes on from where it stopped.
  bool try_get(Batch& batch);

  const std::shared_ptr<const MemoryFile> file;

 private:
  void look_up(Op op, std::span<Item> round, Batch& batch, u64 lease_ns) override;
  void read(Batch& batch, std::span<Item> round, std::span<u32> sums, bool hold) override;
  void check_alive() const override;

  const u64 life_;
};

}  // namespace tensorway
