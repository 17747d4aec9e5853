// Shares an event loop's thread between a graph and everything else on that loop.
//
// A coroutine whose results are always ready never suspends, and would starve timers and other
// tasks. So it may go on only for a turn, which starts anew each time the loop comes round.
#pragma once

#include <sys/timerfd.h>

#include "codec/python.h"
#include "core/waiter.h"

namespace asyncdag {

class Turn {
 public:
  static Turn& of_this_thread() {
    static thread_local Turn turn;
    return turn;
  }

  void start() { end_ = now() + kLength, has_lingered_long_ = false; }
  bool is_over(Nanos time) const { return time > end_; }

  // Submits are cheaper when they do not suspend, and an await normally follows soon.
  bool allows_submit() {
    parked_since_ = 0;
    return ++submits_ <= kSubmitsWithoutAwait || !is_over(now());
  }
  void note_await() { submits_ = 0; }

  // Blocks the loop for news that may be only microseconds away.
  template <typename Arrived>
  bool linger(Arrived arrived, Nanos began, Nanos limit = kLongestLinger) {
    bool has_arrived;
    without_gil([&] { has_arrived = Waiter::of_this_thread().stay_awake(arrived, began, limit); });
    parked_since_ = has_arrived ? 0 : began;
    return has_arrived;
  }

  // A wait that has outlasted its lingering is not started anew by a wake-up without news.
  Nanos start_of_wait() const { return parked_since_ ? parked_since_ : now(); }

  // While other coroutines are ready, lingering pays only if it is quicker than suspending.
  template <typename Arrived>
  bool linger_for_one(Arrived arrived, Nanos began) {
    if (!crowded_turns_) return linger(arrived, began);
    if (has_lingered_long_) return false;
    const bool has_arrived = linger(arrived, began, kSuspension);
    has_lingered_long_ = !has_arrived || now() - began > kSuspension;
    return has_arrived;
  }
  void note_woken(std::size_t waiters) {
    note_wake();
    crowded_turns_ = waiters > 1 ? kTurnsOfACrowd : std::max(crowded_turns_ - 1, 0);
  }

  // For a loop that is about to sleep: has the timerfd fire shortly before the news is expected.
  void set_alarm(int timer) {
    const Nanos time = now();
    const Nanos alarm =
        parked_since_ ? Waiter::of_this_thread().alarm_for(parked_since_, time) : kNever;
    if (alarm == kNever) return;
    alarm_ = std::max(alarm, time);
    const itimerspec at{.it_value = {.tv_sec = alarm_ / kSecond, .tv_nsec = alarm_ % kSecond}};
    timerfd_settime(timer, TFD_TIMER_ABSTIME, &at, nullptr);
  }
  // Blocks the loop after that alarm, for as long as the news is likely.
  template <typename Arrived>
  bool await_expected(Arrived arrived) {
    Waiter& waiter = Waiter::of_this_thread();
    bool has_arrived = false;
    if (parked_since_ && alarm_ && waiter.note_alarm(alarm_))
      without_gil([&] { has_arrived = waiter.await_expected(arrived, parked_since_); });
    return has_arrived;
  }

  void note_wake() {
    alarm_ = 0;
    if (parked_since_) Waiter::of_this_thread().slept(now() - std::exchange(parked_since_, 0));
  }

 private:
  static constexpr Nanos kLength = 250 * kMicrosecond;
  static constexpr Nanos kLongestLinger = 120 * kMicrosecond;
  static constexpr Nanos kSuspension = 8 * kMicrosecond;
  static constexpr int kTurnsOfACrowd = 16;
  static constexpr long kSubmitsWithoutAwait = 16;

  Nanos end_ = 0;
  Nanos parked_since_ = 0, alarm_ = 0;
  long submits_ = 0;
  int crowded_turns_ = 0;
  bool has_lingered_long_ = false;
};

}  // namespace asyncdag
