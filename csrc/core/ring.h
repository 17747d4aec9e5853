// One writer's messages to any number of readers, in a fixed circle of slots.
//
// RING-1: there is no read cursor and a writer never waits. An edge carries at most one message for
// each execution, in any order, and an execution is unfinished until every reader has taken its
// messages. The driver admits no more unfinished executions than a ring has slots.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace asyncdag {

struct alignas(128) Slot {
  static constexpr std::size_t kBytes = 512;

  struct Envelope {
    std::uint64_t execution;
    std::uint32_t failed_step;
    std::uint16_t size;
    std::uint16_t flags;
  };
  static constexpr std::size_t kBodyBytes = kBytes - 8 - sizeof(Envelope);

  std::atomic<std::uint64_t> stamp;
  Envelope envelope;
  char body[kBodyBytes];
};
static_assert(sizeof(Slot) == Slot::kBytes && std::atomic<std::uint64_t>::is_always_lock_free);

// One end of a ring: the writer's, or one reader's.
class Ring {
 public:
  Ring() = default;
  // `capacity` is a power of two, and the slots start out as zeroes.
  Ring(Slot* slots, std::uint64_t capacity) : slots_(slots), mask_(capacity - 1) {}

  Slot& next() const { return slots_[position_ & mask_]; }

  // PUBLISH: pairs with the acquire in has_message(); whoever sees the stamp sees the slot.
  void publish() {
    Slot& slot = next();
    slot.stamp.store(++position_, std::memory_order_release);
  }

  bool has_message() const { return next().stamp.load(std::memory_order_acquire) == position_ + 1; }
  void pop() { ++position_; }

 private:
  Slot* slots_ = nullptr;
  std::uint64_t mask_ = 0;
  std::uint64_t position_ = 0;
};

}  // namespace asyncdag
