// A libcuda.so.1 over host memory, so that our calls go through NVIDIA's real binding without a
// GPU.
//
// It has one stream, on a thread. As in the real driver, calls need a current context, counters
// must be pinned, and freeing waits for the stream. It shows mistakes of ours, not that CUDA
// agrees.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>

namespace {

enum Status { kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kNotFound = 500 };
struct Handle {
  char path[64];
};
struct Allocation {
  int file;
  std::size_t size;
};

thread_local int contexts = 0;
std::mutex mutex;
auto& work = *new std::deque<std::function<void()>>;
std::map<char*, std::size_t> pinned;
std::map<void*, Allocation> allocations;
std::atomic<long> queued = 0, done = 0;

void until(const std::function<bool()>& condition) {
  while (!condition()) usleep(50);
}

void run_stream() {
  for (;; ++done) {
    until([] { return done < queued; });
    std::unique_lock lock(mutex);
    const auto next = std::move(work.front());
    work.pop_front();
    lock.unlock();
    next();
  }
}

Status enqueue(std::function<void()> next) {
  const std::lock_guard lock(mutex);
  work.push_back(std::move(next));
  if (queued++ == 0) std::thread(run_stream).detach();
  return kSuccess;
}

Status map(void** address, int file) {
  struct stat about;
  if (fstat(file, &about) < 0) return kInvalidValue;
  *address = mmap(nullptr, about.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const std::lock_guard lock(mutex);
  allocations[*address] = {file, static_cast<std::size_t>(about.st_size)};
  return kSuccess;
}

}  // namespace

extern "C" {

long stand_in_queued() { return queued; }
long stand_in_done() { return done; }
long stand_in_held() { return pinned.size() + allocations.size(); }
void stand_in_stall(int milliseconds) {
  enqueue([=] { usleep(1000 * milliseconds); });
}
int stand_in_is_pinned(void* address) {
  const std::lock_guard lock(mutex);
  for (const auto& [start, size] : pinned) {
    if (start <= address && address < start + size) return true;
  }
  return false;
}

int cuGetProcAddress_v2(const char* name, void** function, int, std::uint64_t, int*) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return *function ? kSuccess : kNotFound;
}
int cuInit(unsigned) { return kSuccess; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, kSuccess; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &mutex, kSuccess; }
int cuCtxPushCurrent(void* context) { return context == &mutex ? ++contexts, 0 : kInvalidValue; }
int cuCtxPopCurrent(void**) { return --contexts, kSuccess; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return *mode == 1 ? kSuccess : kInvalidValue; }

int cuMemHostRegister(char* address, std::size_t size, unsigned) {
  if (!contexts) return kInvalidContext;
  const std::lock_guard lock(mutex);
  return pinned.emplace(address, size).second ? kSuccess : kInvalidValue;
}
int cuMemHostUnregister(char* address) {
  if (!contexts) return kInvalidContext;
  const std::lock_guard lock(mutex);
  return pinned.erase(address) ? kSuccess : kInvalidValue;
}
int cuMemHostGetDevicePointer(void** on_device, void* address, unsigned) {
  return *on_device = address, stand_in_is_pinned(address) ? kSuccess : kInvalidValue;
}

int cuMemAlloc(void** address, std::size_t size) {
  if (!contexts) return kInvalidContext;
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  return ftruncate(file, size) < 0 ? kInvalidValue : map(address, file);
}
int cuMemFree(void* address) {
  if (!contexts) return kInvalidContext;
  until([] { return done == queued; });
  const std::lock_guard lock(mutex);
  const auto [file, size] = allocations.extract(address).mapped();
  return munmap(address, size) | close(file);
}
int cuIpcGetMemHandle(Handle* handle, void* address) {
  // Real handles are full of zero bytes too.
  *handle = {};
  std::sprintf(handle->path + 1, "/proc/%d/fd/%d", getpid(), allocations.at(address).file);
  return kSuccess;
}
int cuIpcOpenMemHandle(void** address, Handle handle, unsigned flags) {
  if (!contexts) return kInvalidContext;
  return flags == 1 ? map(address, open(handle.path + 1, O_RDWR | O_CLOEXEC)) : kInvalidValue;
}
int cuIpcCloseMemHandle(void* address) { return cuMemFree(address); }

int cuMemcpyAsync(void* to, void* from, std::size_t size, void*) {
  if (!contexts) return kInvalidContext;
  return enqueue([=] { std::memcpy(to, from, size); });
}
int cuStreamWaitValue32(void*, std::atomic<std::uint32_t>* at, std::uint32_t value, int flags) {
  if (!contexts || flags || !stand_in_is_pinned(at)) return kInvalidValue;
  return enqueue([=] { until([=] { return static_cast<std::int32_t>(*at - value) >= 0; }); });
}
int cuStreamWriteValue32(void*, std::atomic<std::uint32_t>* at, std::uint32_t value, int flags) {
  if (!contexts || flags || !stand_in_is_pinned(at)) return kInvalidValue;
  return enqueue([=] { *at = value; });
}
}
