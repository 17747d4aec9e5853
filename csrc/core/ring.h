// One writer's messages to any number of readers, in a fixed circle of slots.
//
// RING-1: there is no read cursor and a writer never waits. An edge carries one message for each
// execution, in any order, and an execution is unfinished until every reader has taken its
// messages. The driver admits no more unfinished executions than a ring has slots.
//
// RING-2: in a stream, items come before that one message, and at most kCredit of them are unread.
// Its ring has an overflow with room for all those. Only a message whose ordinary slot is still
// unread goes there, so the overflow seldom costs memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace asyncdag {

inline constexpr int kCredit = 32;

struct alignas(128) Slot {
  static constexpr std::size_t kBytes = 512;

  struct Envelope {
    std::uint64_t execution;
    std::uint32_t failed_step : 24;
    std::uint32_t credit : 8;  // What an item costs, or what a reader gives back.
    std::uint16_t size;
    std::uint16_t flags;
  };
  static constexpr std::size_t kBodyBytes = kBytes - 16 - sizeof(Envelope);

  std::atomic<std::uint64_t> stamp;
  std::atomic<std::uint64_t> readers_left;  // Only in a ring with an overflow.
  Envelope envelope;
  char body[kBodyBytes];
};
static_assert(sizeof(Slot) == Slot::kBytes && std::atomic<std::uint64_t>::is_always_lock_free);

// One end of a ring: the writer's, or one reader's.
class Ring {
 public:
  // How many times larger than the ring its overflow is. It lies right behind the ring.
  static constexpr std::uint64_t kOverflowFactor = kCredit + 1;

  Ring() = default;
  // `capacity` is a power of two, and the slots start out as zeroes.
  Ring(Slot* slots, std::uint64_t capacity, bool has_overflow = false)
      : slots_(slots), mask_(capacity - 1), overflow_(has_overflow ? slots + capacity : nullptr) {}

  // REUSE: pairs with the release in pop(); the readers are done with a slot that is handed out.
  Slot& free_slot() const {
    const bool is_unread = overflow_ && ordinary().readers_left.load(std::memory_order_acquire);
    return is_unread ? *overflow_ : ordinary();
  }
  // PUBLISH: pairs with the acquire in is_next(); whoever sees the stamp sees the slot.
  void publish(Slot& slot, std::size_t readers) {
    if (overflow_) slot.readers_left.store(readers, std::memory_order_relaxed);
    pass(slot);
    slot.stamp.store(count_, std::memory_order_release);
  }

  bool has_message() const { return is_next(ordinary()) || (overflow_ && is_next(*overflow_)); }
  Slot& next() const { return overflow_ && !is_next(ordinary()) ? *overflow_ : ordinary(); }
  void pop() {
    Slot& slot = next();
    pass(slot);
    if (overflow_) slot.readers_left.fetch_sub(1, std::memory_order_release);
  }

  // For a ring that nobody uses, so that a new writer and reader can start at its beginning.
  void empty() const {
    const auto empty = [](Slot* slot, Slot* end) {
      for (; slot < end && slot->stamp.load(); ++slot) slot->stamp = slot->readers_left = 0;
    };
    empty(slots_, slots_ + mask_ + 1);
    if (overflow_) empty(slots_ + mask_ + 1, end_of_overflow());
  }

 private:
  Slot& ordinary() const { return slots_[position_ & mask_]; }
  Slot* end_of_overflow() const { return slots_ + (mask_ + 1) * (1 + kOverflowFactor); }
  bool is_next(const Slot& slot) const {
    return slot.stamp.load(std::memory_order_acquire) == count_ + 1;
  }
  void pass(const Slot& slot) {
    ++count_;
    if (&slot != overflow_) {
      ++position_;
    } else if (++overflow_ == end_of_overflow()) {
      overflow_ = slots_ + mask_ + 1;
    }
  }

  Slot* slots_ = nullptr;
  std::uint64_t mask_ = 0;
  Slot* overflow_ = nullptr;  // The next slot there.
  std::uint64_t position_ = 0, count_ = 0;
};

}  // namespace asyncdag
