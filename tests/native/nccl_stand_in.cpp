// A libnccl.so.2 over shared memory and the streams of cuda_stand_in.cpp.
//
// It behaves as NCCL's guide says. An init ends only when every rank has joined. A send holds its
// stream until the receive runs. Work is queued at the end of a group, and by a non-blocking
// communicator later still. A dead peer is waited for until an abort, and an abort waits for the
// whole GPU. It shows mistakes of ours, not that NCCL agrees.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

extern "C" {
void stand_in_launch(void* stream, std::function<void()>* kernel);
void stand_in_synchronize_all();
// Tests read and set these.
int nccl_version = 22809, nccl_inits = 0, nccl_ids = 0, nccl_open = 0, nccl_dies_in_init = 0;
std::atomic<int> nccl_joining = 0, nccl_most_joining = 0;
}

namespace {

enum Status { kSuccess, kSystemError = 2, kInvalidArgument = 4, kInvalidUsage, kInProgress = 7 };
constexpr int kMostRanks = 4;
constexpr std::size_t kChunk = 4 << 20;
constexpr std::size_t kItemBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct Id {
  char path[128];
};
struct Config {
  std::size_t size;
  unsigned magic, version;
  int blocking;
};
// From one rank to another. The receiver asks for each chunk.
struct Pipe {
  std::atomic<std::size_t> asked_for, filled;
  char chunk[kChunk];
};
struct Shared {
  std::atomic<int> joined;
  Pipe pipes[kMostRanks][kMostRanks];
};

struct Communicator {
  int rank, size;
  bool is_blocking;
  Shared* shared = nullptr;
  std::atomic<int> status = kSuccess;
  std::atomic<bool> is_aborted = false;

  bool until(const std::function<bool()>& condition) {
    while (!condition() && !is_aborted) usleep(50);
    return !is_aborted;
  }
  // Like the real one, it hangs if the two ends disagree.
  void send(const char* data, std::size_t bytes, int peer) {
    Pipe& pipe = shared->pipes[rank][peer];
    for (std::size_t done = 0; done < bytes; done += kChunk) {
      if (!until([&] { return pipe.asked_for == bytes - done; })) return;
      pipe.asked_for = 0;
      std::memcpy(pipe.chunk, data + done, std::min(kChunk, bytes - done));
      pipe.filled = 1;
    }
  }
  void receive(char* data, std::size_t bytes, int peer) {
    Pipe& pipe = shared->pipes[peer][rank];
    for (std::size_t done = 0; done < bytes; done += kChunk) {
      pipe.asked_for = bytes - done;
      if (!until([&] { return pipe.filled.exchange(0); })) return;
      std::memcpy(data + done, pipe.chunk, std::min(kChunk, bytes - done));
    }
  }
  void broadcast(const char* source, char* target, std::size_t bytes, int root) {
    if (rank != root) return receive(target, bytes, root);
    std::memmove(target, source, bytes);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) send(target, bytes, peer);
    }
  }
  void gather(const char* source, char* target, std::size_t bytes) {
    for (int root = 0; root < size; ++root) broadcast(source, target + root * bytes, bytes, root);
  }
};

struct BFloat16 {
  BFloat16(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    bits = (wide + 0x7FFF + (wide >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
  std::uint16_t bits;
};

template <typename Item>
void combine(const char* all, char* target, std::size_t count, std::size_t stride, int ranks,
             int op) {
  for (std::size_t i = 0; i < count; ++i) {
    const Item* items = reinterpret_cast<const Item*>(all) + i;
    Item total = *items;
    for (int rank = 1; rank < ranks; ++rank) {
      const Item next = items[rank * stride];
      total = op == 1   ? Item(total * next)
              : op == 2 ? (next > total ? next : total)
              : op == 3 ? (next < total ? next : total)
                        : Item(total + next);
    }
    reinterpret_cast<Item*>(target)[i] = op == 4 ? Item(total / ranks) : total;
  }
}

// Each rank has `whole` items, and gets `count` of the result, from `first` on.
void reduce(Communicator& group, const char* source, char* target, std::size_t whole,
            std::size_t first, std::size_t count, int type, int op) {
  static constexpr decltype(&combine<float>) kByType[] = {
      combine<std::int8_t>,  combine<std::uint8_t>,  combine<std::int32_t>, combine<std::uint32_t>,
      combine<std::int64_t>, combine<std::uint64_t>, combine<_Float16>,     combine<float>,
      combine<double>,       combine<BFloat16>};
  std::vector<char> all(whole * kItemBytes[type] * group.size);
  group.gather(source, all.data(), whole * kItemBytes[type]);
  kByType[type](all.data() + first * kItemBytes[type], target, count, whole, group.size, op);
}

struct Job {
  Communicator* communicator;
  std::function<void()> run;
};
thread_local int depth = 0;
thread_local std::vector<Job> inits, launches;
thread_local std::vector<Communicator*> aborts;

void run_jobs(std::vector<Job> inits, std::vector<Job> launches) {
  std::vector<std::jthread> side_by_side;
  for (const Job& init : inits) side_by_side.emplace_back(init.run);
  side_by_side.clear();
  for (const Job& launch : launches) launch.run();
  for (const auto& jobs : {inits, launches}) {
    for (const Job& job : jobs) {
      int expected = kInProgress;
      job.communicator->status.compare_exchange_strong(expected, kSuccess);
    }
  }
}

}  // namespace

extern "C" {

int ncclGroupStart() { return ++depth, kSuccess; }

int ncclGroupEnd() {
  if (depth == 0) return kInvalidUsage;
  if (--depth > 0) return kSuccess;
  for (Communicator* each : aborts) each->is_aborted = true;
  for (Communicator* each : std::exchange(aborts, {})) {
    while (each->status == kInProgress) usleep(50);
    stand_in_synchronize_all();
    if (each->shared) munmap(std::exchange(each->shared, nullptr), sizeof(Shared));
    --nccl_open;
  }
  bool is_blocking = true;
  for (const auto& jobs : {inits, launches}) {
    for (const Job& job : jobs) {
      job.communicator->status = kInProgress;
      is_blocking &= job.communicator->is_blocking;
    }
  }
  if (is_blocking) return run_jobs(std::exchange(inits, {}), std::exchange(launches, {})), kSuccess;
  std::thread([joining = std::exchange(inits, {}), queued = std::exchange(launches, {})] {
    usleep(200);
    run_jobs(joining, queued);
  }).detach();
  return kInProgress;
}

int ncclGetVersion(int* version) { return *version = nccl_version, kSuccess; }
const char* ncclGetErrorString(int) { return "an error in the stand-in"; }

int ncclGetUniqueId(Id* id) {
  // Real ids are full of zero bytes too.
  *id = {};
  const int file = memfd_create("nccl-stand-in", MFD_CLOEXEC);
  std::sprintf(id->path + 1, "/proc/%d/fd/%d", getpid(), file);
  return ++nccl_ids, ftruncate(file, sizeof(Shared)) ? kSystemError : kSuccess;
}

int ncclCommInitRankConfig(Communicator** made, int size, Id id, int rank, Config* config) {
  if (size > kMostRanks || (config && config->magic != 0xcafebeef)) return kInvalidArgument;
  if (nccl_dies_in_init) usleep(500'000), _exit(1);
  // Never freed, so that a use after an abort is reported.
  Communicator* own = *made = new Communicator{rank, size, !config || config->blocking != 0};
  ++nccl_inits, ++nccl_open;
  ncclGroupStart();
  inits.push_back({own, [=] {
                     nccl_most_joining = std::max<int>(nccl_most_joining, ++nccl_joining);
                     const int file = open(id.path + 1, O_RDWR | O_CLOEXEC);
                     void* memory =
                         mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
                     close(file);
                     if (memory != MAP_FAILED) ++(own->shared = (Shared*)memory)->joined;
                     own->until([=] { return own->shared && own->shared->joined == size; });
                     usleep(20'000);
                     --nccl_joining;
                   }});
  return ncclGroupEnd();
}
int ncclCommInitRank(Communicator** made, int size, Id id, int rank) {
  return ncclCommInitRankConfig(made, size, id, rank, nullptr);
}

int ncclCommGetAsyncError(Communicator* own, int* status) {
  return *status = own->status, own->is_aborted ? kInvalidUsage : kSuccess;
}
void nccl_break(Communicator* own) { own->status = kSystemError; }
static bool is_ready(Communicator* own) { return own->status == kSuccess && !own->is_aborted; }
int ncclCommCount(Communicator* own, int* size) {
  return *size = own->size, is_ready(own) ? kSuccess : kInvalidArgument;
}

int ncclCommAbort(Communicator* own) {
  if (own->is_aborted) return kInvalidUsage;
  ncclGroupStart();
  aborts.push_back(own);
  return ncclGroupEnd();
}
int ncclCommDestroy(Communicator* own) { return stand_in_synchronize_all(), ncclCommAbort(own); }

// CuPy loads only if these exist.
#define UNUSED(name) \
  int name() { return kInvalidUsage; }
UNUSED(ncclCommInitAll)
UNUSED(ncclCommSplit)
UNUSED(ncclCommCuDevice)
UNUSED(ncclCommUserRank)
UNUSED(ncclBcast)
UNUSED(ncclReduce)

static int queue(Communicator* own, void* stream, std::function<void()> kernel) {
  if (!is_ready(own)) return kInvalidArgument;
  ncclGroupStart();
  launches.push_back({own, [=]() mutable {
                        if (!own->is_aborted) stand_in_launch(stream, &kernel);
                      }});
  return ncclGroupEnd();
}

int ncclSend(char* data, std::size_t count, int type, int peer, Communicator* own, void* stream) {
  return queue(own, stream, [=] { own->send(data, count * kItemBytes[type], peer); });
}
int ncclRecv(char* data, std::size_t count, int type, int peer, Communicator* own, void* stream) {
  return queue(own, stream, [=] { own->receive(data, count * kItemBytes[type], peer); });
}
int ncclBroadcast(char* source, char* target, std::size_t count, int type, int root,
                  Communicator* own, void* stream) {
  return queue(own, stream,
               [=] { own->broadcast(source, target, count * kItemBytes[type], root); });
}
int ncclAllGather(char* source, char* target, std::size_t count, int type, Communicator* own,
                  void* stream) {
  return queue(own, stream, [=] { own->gather(source, target, count * kItemBytes[type]); });
}
int ncclAllReduce(char* source, char* target, std::size_t count, int type, int op,
                  Communicator* own, void* stream) {
  return queue(own, stream, [=] { reduce(*own, source, target, count, 0, count, type, op); });
}
int ncclReduceScatter(char* source, char* target, std::size_t count, int type, int op,
                      Communicator* own, void* stream) {
  return queue(own, stream, [=] {
    reduce(*own, source, target, count * own->size, count * own->rank, count, type, op);
  });
}
}
