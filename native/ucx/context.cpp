#include "ucx/context.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <random>

namespace tensorway::ucx {
namespace {

template <class Print>
std::string printed(Print print) {
  char* text = nullptr;
  size_t size = 0;
  FILE* stream = open_memstream(&text, &size);
  if (!stream) throw std::bad_alloc();
  print(stream);
  fclose(stream);
  std::unique_ptr<char, decltype(&std::free)> owned(text, std::free);
  return {text, size};
}

auto read_config() {
  ucp_config_t* config;
  check(ucp_config_read(nullptr, nullptr, &config), "reading the UCX_ settings");
  return std::unique_ptr<ucp_config_t, decltype(&ucp_config_release)>(config, ucp_config_release);
}

}  // namespace

void check(ucs_status_t status, const char* what) {
  if (status != UCS_OK) throw std::runtime_error(std::string(what) + ": " + ucs_status_string(status));
}

bool is_inherited(pid_t owner) { return getpid() != owner; }

u64 random_id() {
  std::random_device random;
  return u64(random()) << 32 | random();
}

std::string configuration() {
  auto config = read_config();
  return printed([&](FILE* to) { ucp_config_print(config.get(), to, nullptr, UCS_CONFIG_PRINT_CONFIG); });
}

Context::Context(const std::map<std::string, std::string>& settings) : owner(getpid()) {
  auto config = read_config();
  for (const auto& [name, value] : settings) {
    check(ucp_config_modify(config.get(), name.c_str(), value.c_str()), name.c_str());
  }
  ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                      .features = UCP_FEATURE_RMA | UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                      .mt_workers_shared = 1};
  check(ucp_init(&params, config.get(), &handle), "opening its lanes");
  has_shared_memory = describe().find(" sysv/") != std::string::npos;
}

Context::~Context() {
  if (!is_inherited(owner)) ucp_cleanup(handle);
}

std::string Context::describe() const {
  return printed([&](FILE* to) { ucp_context_print_info(handle, to); });
}

bool Context::has_cuda() const {
  ucp_context_attr_t attributes{.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
  return ucp_context_query(handle, &attributes) == UCS_OK && attributes.memory_types >> UCS_MEMORY_TYPE_CUDA & 1;
}

std::shared_ptr<ucp_worker> Context::create_worker() const {
  ucp_worker_params_t params{.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                             .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  ucp_worker_h worker;
  check(ucp_worker_create(handle, &params, &worker), "creating a worker");
  return {worker, ucp_worker_destroy};
}

Region::Region(std::shared_ptr<Context> context, u8* given, u64 size, bool cuda, bool writable)
    : data(given), size(size), cuda(cuda), writable(writable), context_(std::move(context)), id_(random_id()) {
  if (!data) {
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    madvise(mapped, size, MADV_HUGEPAGE);
    own_memory_.reset(mapped, [size](void* start) { munmap(start, size); });
    data = static_cast<u8*>(mapped);
  }
  unsigned access = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_READ;
  ucp_mem_map_params_t params{.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                            UCP_MEM_MAP_PARAM_FIELD_PROT | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                              .address = data,
                              .length = size,
                              .prot = writable ? access | UCP_MEM_MAP_PROT_REMOTE_WRITE : access,
                              .memory_type = cuda ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
  check(ucp_mem_map(context_->handle, &params, &handle), "registering memory");

  void* packed;
  size_t packed_bytes;
  if (ucs_status_t status = ucp_rkey_pack(context_->handle, handle, &packed, &packed_bytes); status != UCS_OK) {
    ucp_mem_unmap(context_->handle, handle);
    check(status, "packing an rkey");
  }
  Label label{id_, cuda};
  key.assign(reinterpret_cast<char*>(&label), sizeof label).append(static_cast<char*>(packed), packed_bytes);
  ucp_rkey_buffer_release(packed);
  context_->regions.add(id_, this);
}

Region::~Region() {
  if (is_inherited(context_->owner)) return;
  withdraw();
  ucp_mem_unmap(context_->handle, handle);
}

}  // namespace tensorway::ucx
