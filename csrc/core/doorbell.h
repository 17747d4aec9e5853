// How a writer tells a consumer that there is news, on any of its channels.
//
// One shared word holds a count of rings and a flag for each way of sleeping. Both sides change
// it only by read-modify-write, so either the sleeper sees the new count or the writer sees the
// flag. The labels WAKE-1 to WAKE-4 are checked by tests/native/doorbell.pml.
#pragma once

#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <ctime>

#include "core/clock.h"

namespace asyncdag {

class Doorbell {
 public:
  using Word = std::atomic<std::uint32_t>;
  static_assert(Word::is_always_lock_free && sizeof(Word) == 4, "the kernel reads this word");

  Doorbell() = default;
  Doorbell(Word* word, int eventfd) : word_(word), eventfd_(eventfd) {}

  int eventfd() const { return eventfd_; }

  // WAKE-1: read this before looking at the channels, and pass it to sleep(). It pairs with
  // ring(): whoever sees a count also sees every message published before that ring.
  std::uint32_t count() const { return word_->load(std::memory_order_acquire) & ~kFlags; }

  void ring() const {
    if (word_->fetch_add(kOneRing, std::memory_order_acq_rel) & kFlags) {
      wake(word_->fetch_and(~kFlags, std::memory_order_acq_rel));
    }
  }

  // WAKE-4: a writer that is killed between clearing the flags and its system call leaves a
  // sleeper with no flag. Whoever ends a graph must therefore not trust the flags.
  void ring_regardless() const {
    word_->fetch_add(kOneRing, std::memory_order_acq_rel);
    wake(kFlags);
  }

  // WAKE-2: the count is checked again by the operation that raises the flag, and once more by
  // the kernel. Without that a ring after the last look at the channels is slept through.
  // Any number of threads may sleep at once. Returns early on a signal.
  void sleep(std::uint32_t seen, Nanos timeout) const {
    std::uint32_t word = word_->fetch_or(kOnFutex, std::memory_order_acq_rel) | kOnFutex;
    if ((word & ~kFlags) != seen) return;
    timespec limit{.tv_sec = timeout / kSecond, .tv_nsec = timeout % kSecond};
    syscall(SYS_futex, word_, FUTEX_WAIT, word, &limit, nullptr, 0);
  }

  // WAKE-3: makes the next ring write to the eventfd, and returns the count. The caller must
  // compare that count, or look at its channels again, before it sleeps.
  std::uint32_t arm() const {
    return word_->fetch_or(kOnEventfd, std::memory_order_acq_rel) & ~kFlags;
  }

 private:
  static constexpr std::uint32_t kOnFutex = 1, kOnEventfd = 2, kFlags = 3, kOneRing = 4;

  void wake(std::uint32_t flags) const {
    if (flags & kOnFutex) syscall(SYS_futex, word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    if (flags & kOnEventfd) eventfd_write(eventfd_, 1);
  }

  Word* word_ = nullptr;
  int eventfd_ = -1;
};

}  // namespace asyncdag
