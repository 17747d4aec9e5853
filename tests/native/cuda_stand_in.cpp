// A libcuda.so.1 over host memory, so that our calls go through NVIDIA's real binding without a
// GPU.
//
// Each stream has a thread. As in the real driver, calls need a current context, counters must be
// pinned, and freeing waits for all streams. It shows mistakes of ours, not that CUDA agrees.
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
#include <utility>

extern "C" {
// Tests set these. The real driver may hold up a query while another thread waits inside it.
int cuda_queries_block = 0, cuda_has_faulted = 0, cuda_stalls_next_kernel_for = 0;
}

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kInvalidContext = 201,
  kNotFound = 500,
  kNotReady = 600,
  kAssert = 710
};
struct Handle {
  char path[64];
};
struct Allocation {
  int file;
  std::size_t size;
};

thread_local int contexts = 0;
std::mutex mutex;
std::map<char*, std::size_t> pinned;
std::map<void*, Allocation> allocations;

void until(const std::function<bool()>& condition) {
  while (!condition()) usleep(50);
}

// A stream's handle is its number. An event's is its stream's and its place there.
constexpr long kMostStreams = 1024;
struct Stream {
  std::deque<std::function<void()>> work;
  std::atomic<long> queued = 0, done = 0;
};
Stream* const streams = new Stream[kMostStreams];
std::atomic<int> stream_count = 1, synchronizing = 0;

void run(Stream& stream) {
  for (std::unique_lock lock(mutex); !stream.work.empty(); stream.work.pop_front(), ++stream.done) {
    const auto next = stream.work.front();
    lock.unlock();
    next();
    lock.lock();
  }
}

Status enqueue(long number, std::function<void()> next) {
  Stream& stream = streams[number];
  const std::lock_guard lock(mutex);
  const int milliseconds = std::exchange(cuda_stalls_next_kernel_for, 0);
  stream.work.push_back([=] { milliseconds ? usleep(1000 * milliseconds), next() : next(); });
  if (stream.queued++ == stream.done) std::thread(run, std::ref(stream)).detach();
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

int stand_in_new_stream() { return 1 + stream_count++ % (kMostStreams - 1); }
long stand_in_record(int stream) { return (streams[stream].queued + 1) * kMostStreams + stream; }
int stand_in_has_happened(long event) {
  return streams[event % kMostStreams].done >= event / kMostStreams - 1;
}
void stand_in_wait(int stream, long event) {
  enqueue(stream, [=] { until([=] { return stand_in_has_happened(event); }); });
}
void stand_in_synchronize(int stream) {
  const long event = stand_in_record(stream);
  ++synchronizing;
  until([=] { return stand_in_has_happened(event); });
  --synchronizing;
}
void stand_in_synchronize_all() {
  for (int stream = 0; stream < kMostStreams; ++stream) stand_in_synchronize(stream);
}
void stand_in_launch(long stream, std::function<void()>* kernel) { enqueue(stream, *kernel); }
void stand_in_stall(int milliseconds) {
  enqueue(0, [=] { usleep(1000 * milliseconds); });
}
long stand_in_queued(int stream) { return streams[stream].queued; }
long stand_in_held() { return pinned.size() + allocations.size(); }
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
  stand_in_synchronize_all();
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

int cuEventQuery(long event) {
  if (!contexts) return kInvalidContext;
  if (cuda_queries_block) until([] { return synchronizing == 0; });
  return cuda_has_faulted ? kAssert : stand_in_has_happened(event) ? kSuccess : kNotReady;
}

int cuMemcpyAsync(void* to, void* from, std::size_t size, long stream) {
  if (!contexts) return kInvalidContext;
  return enqueue(stream, [=] { std::memcpy(to, from, size); });
}
int cuStreamWaitValue32(long stream, std::atomic<std::uint32_t>* at, std::uint32_t value,
                        int flags) {
  if (!contexts || flags || !stand_in_is_pinned(at)) return kInvalidValue;
  return enqueue(stream,
                 [=] { until([=] { return static_cast<std::int32_t>(*at - value) >= 0; }); });
}
int cuStreamWriteValue32(long stream, std::atomic<std::uint32_t>* at, std::uint32_t value,
                         int flags) {
  if (!contexts || flags || !stand_in_is_pinned(at)) return kInvalidValue;
  return enqueue(stream, [=] { *at = value; });
}
}
