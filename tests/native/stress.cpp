// Drives the ring, doorbell, waiter, arena and copy from several threads, with no Python.
// Threads stand in for processes, so that the sanitizers see every access.
#include <poll.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>
#include <thread>

#include "core/copy.h"
#include "core/region.h"
#include "core/waiter.h"

using namespace asyncdag;

namespace {

constexpr std::uint64_t kMessages = 20'000, kWindow = 4;
constexpr std::uint32_t kReaders = 3;
constexpr std::int64_t kLimit = 4 << 20;
// Far longer than the test may take, so a lost wake-up fails it.
constexpr Nanos kForever = 3600 * kSecond;

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

int new_file(std::uint64_t size) {
  const int file = memfd_create("stress", 0);
  require(ftruncate(file, size) == 0, "sizing a file");
  return file;
}

// Each thread waits in a different way.
void await_message(const Ring& ring, const Doorbell& bell, std::uint32_t style) {
  for (std::uint32_t seen = bell.count(); !ring.has_message(); seen = bell.count()) {
    const auto rang = [&] { return bell.count() != seen; };
    if (style == 0 && Waiter::of_this_thread().stay_awake(rang, now())) continue;
    if (style != 1) {
      bell.sleep(seen, kForever);
    } else if (bell.arm() == seen) {
      pollfd polled{bell.eventfd(), POLLIN, 0};
      poll(&polled, 1, -1);
      eventfd_t rings;
      eventfd_read(bell.eventfd(), &rings);
    }
  }
}

void fill(Arena& arena, BlockId block, std::uint64_t number) {
  std::memset(arena.data(block), number % 251, arena.block(block).size);
}

void verify(Arena& arena, BlockId block, std::uint64_t number) {
  const auto* data = reinterpret_cast<unsigned char*>(arena.data(block));
  const std::uint64_t size = arena.block(block).size;
  for (const std::uint64_t at : {std::uint64_t{0}, size / 2, size - 1}) {
    require(data[at] == number % 251, "a leased block keeps its bytes");
  }
}

void send(Ring& ring, BlockId block, std::uint64_t number, std::size_t readers = 1) {
  Slot& slot = ring.free_slot();
  slot.envelope.execution = number;
  std::memcpy(slot.body, &block, sizeof block);
  ring.publish(slot, readers);
}

BlockId receive(Ring& ring, Arena& arena, std::uint64_t number) {
  BlockId block;
  require(ring.next().envelope.execution == number, "messages arrive in order");
  std::memcpy(&block, ring.next().body, sizeof block);
  ring.pop();
  verify(arena, block, number);
  return block;
}

BlockId allocate(Arena& arena, std::mt19937& random, std::uint64_t number) {
  const std::uint64_t size = 1 + random() % (1 << (random() % 17));
  const Nanos deadline = now() + 10 * kSecond;
  BlockId block;
  // The room may be in a block that another thread is just giving back.
  while (!(block = arena.allocate(size, Priority::kOldest))) {
    require(now() < deadline, "trimming makes room");
  }
  fill(arena, block, number);
  return block;
}

void run_reader(Region& region, const std::vector<Doorbell>& bells, std::uint32_t process) {
  Arena& arena = region.arena();
  Ring inbox = region.ring(0), outbox = region.ring(process);
  std::mt19937 random(process);
  std::deque<std::pair<BlockId, std::uint64_t>> held;
  for (std::uint64_t number = 0; number < kMessages; ++number) {
    await_message(inbox, bells[process], process - 1);
    const BlockId input = receive(inbox, arena, number);
    held.emplace_back(input, number);
    const bool forwards = random() % 2;
    if (forwards) arena.add_leases_for_others(input, 1);
    send(outbox, forwards ? input : allocate(arena, random, number), number);
    bells[0].ring();
    const std::size_t to_hold = number + 1 == kMessages ? 0 : random() % 8;
    for (; held.size() > to_hold; held.pop_front()) {
      verify(arena, held.front().first, held.front().second);
      arena.release(held.front().first);
    }
  }
}

void run_driver(Region& region, const std::vector<Doorbell>& bells) {
  Arena& arena = region.arena();
  Ring outbox = region.ring(0);
  std::vector<Ring> inboxes;
  for (std::uint32_t process = 1; process <= kReaders; ++process) inboxes.push_back(region.ring(process));
  std::mt19937 random(0);
  for (std::uint64_t sent = 0, retired = 0; retired < kMessages;) {
    if (sent < kMessages && sent - retired < kWindow && (sent == retired || random() % 2)) {
      const BlockId block = allocate(arena, random, sent);
      arena.add_leases_for_others(block, kReaders - 1);
      send(outbox, block, sent++, kReaders);
      for (std::uint32_t process = 1; process <= kReaders; ++process) bells[process].ring();
      continue;
    }
    for (Ring& inbox : inboxes) {
      await_message(inbox, bells[0], retired % 3);
      arena.release(receive(inbox, arena, retired));
    }
    if (++retired % 500 == 0) arena.trim();
  }
}

void check_leaving(Region& region) {
  Arena& arena = region.arena();
  require(arena.leased_bytes() == 0, "every lease was released");
  require(arena.allocate(kLimit + 1, Priority::kOldest) == kNoBlock, "the limit holds");
  const BlockId kept = arena.allocate(5000, Priority::kSpare), lost = arena.allocate(1, Priority::kSpare);
  fill(arena, kept, 7);
  fill(arena, lost, 7);
  arena.keep(kept);
  region.mark_left({0, 1, 2, 3});
  verify(arena, kept, 7);
  verify(arena, lost, 0);
  require(arena.committed_by_other_graphs() == 0, "the budget was refunded");
}

void check_copy() {
  std::vector<char> from((17 << 20) + 45), to(from.size() + 128);
  for (std::size_t i = 0; i < from.size(); i += 61) from[i] = i;
  char* aligned = to.data() + (64 - reinterpret_cast<std::uintptr_t>(to.data()) % 64);
  copy_payload(aligned, from.data() + 1, from.size() - 1);
  require(std::memcmp(aligned, from.data() + 1, from.size() - 1) == 0, "a large copy is exact");
}

}  // namespace

int main() {
  const int file = new_file(Arena::kFileBytes), budget = new_file(sizeof(Budget));
  require(pwrite(budget, &kLimit, sizeof kLimit, 0) == sizeof kLimit, "setting the limit");
  // One view for all, since the sanitizer tracks addresses. Mapping it up front makes that safe.
  Region region(file, budget, {kReaders + 1, kReaders + 1, kWindow});
  Arena& arena = region.arena();
  for (const std::uint64_t size : {1 << 22, 1 << 23, 1 << 12}) {
    const BlockId block = arena.allocate(size, Priority::kError);
    arena.data(block);
    arena.release(block);
  }
  std::vector<Doorbell> bells;
  for (std::uint32_t process = 0; process <= kReaders; ++process) {
    bells.emplace_back(&region.status(process).bell, eventfd(0, EFD_NONBLOCK));
  }
  {
    std::vector<std::jthread> readers;
    for (std::uint32_t process = 1; process <= kReaders; ++process) {
      readers.emplace_back([&, process] { run_reader(region, bells, process); });
    }
    run_driver(region, bells);
  }
  check_leaving(region);
  check_copy();
  std::puts("ok");
}
