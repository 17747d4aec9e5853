// Decides how long a thread stays awake for news before it goes to sleep, and how.
//
// Spinning wins while the thread has a core to itself, yielding while it shares one with its
// peers, and sleeping beside unrelated CPU-bound work, which takes a whole time slice for each
// yield. The duration of a yield tells the three cases apart.
#pragma once

#include <sched.h>

#include <algorithm>

#include "core/forecast.h"

namespace asyncdag {

class Waiter {
 public:
  static constexpr Nanos kLongestPatience = 250 * kMicrosecond;

  static Waiter& of_this_thread() {
    static thread_local Waiter waiter;
    return waiter;
  }

  // Returns whether arrived() became true. `began` is when the whole wait started, and `limit`
  // is the most that the caller can spare from then. Do not spin if arrived() is a system call.
  template <typename Arrived>
  bool stay_awake(Arrived arrived, Nanos began, Nanos limit = kLongestPatience,
                  bool may_spin = true) {
    const Nanos deadline = began + std::min(patience_, limit);
    Nanos time = now();
    // Only at first. Ray's workers are niced, and Linux may ignore some thirty yields of the driver
    // before it runs one of them, so yields must follow each other closely.
    if (may_spin && core_is_mine_ && time >= sleep_until_) {
      for (const Nanos end = std::min(began + kSpin, deadline); time < end; time = now()) {
        for (int i = 0; i < 8; ++i) {
          if (arrived()) return true;
          relax();
        }
      }
    }
    return yield_until(arrived, time, deadline, may_spin);
  }

  // For a wait that stay_awake() did not end. It calls sleep(timeout), but is awake again when the
  // news is expected. It may return early without any.
  template <typename Arrived, typename Sleep>
  void doze(Arrived arrived, Sleep sleep, Nanos began, Nanos timeout) {
    const Nanos time = now(), deadline = time + timeout, alarm = alarm_for(began, time);
    if (alarm >= deadline) return sleep(timeout);
    if (alarm > time) {
      sleep(alarm - time);
      if (arrived() || !note_alarm(alarm)) return;
    }
    await_expected(arrived, began, deadline);
  }

  // These three are the steps of doze(), for an event loop. kNever means that nothing is expected.
  Nanos alarm_for(Nanos began, Nanos time) {
    const auto window = time < sleep_until_ ? std::nullopt : forecast_.next(time - began);
    expected_until_ = window ? window->end : 0;
    return window ? began + window->alarm : kNever;
  }
  bool note_alarm(Nanos alarm) {
    const Nanos late = now() - alarm;
    if (late >= 0) forecast_.add_lateness(late);
    return late >= 0;
  }
  template <typename Arrived>
  bool await_expected(Arrived arrived, Nanos began, Nanos deadline = kNever) {
    const Nanos time = now();
    const bool has_arrived =
        yield_until(arrived, time, std::min(began + expected_until_, deadline), true);
    forecast_.add_time_awake(now() - time);
    return has_arrived;
  }

  // Call after a wait that stay_awake() did not end.
  void slept(Nanos whole_wait) {
    forecast_.add_wait(whole_wait);
    patience_ = whole_wait < kLongestPatience ? kLongestPatience
                                              : std::max(patience_ / 2, kShortestPatience);
  }

 private:
  static constexpr Nanos kShortestPatience = 8 * kMicrosecond;
  static constexpr Nanos kSpin = 4 * kMicrosecond;
  static constexpr Nanos kLostSlice = 600 * kMicrosecond;
  static constexpr Nanos kLongestRest = 2 * kSecond;
  static constexpr int kYieldsToForgive = 200;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }

  template <typename Arrived>
  bool yield_until(Arrived arrived, Nanos time, Nanos deadline, bool is_quick_to_ask) {
    while (time < deadline && time >= sleep_until_) {
      time = timed_yield(is_quick_to_ask ? time : now());
      if (arrived()) return true;
    }
    return false;
  }

  Nanos timed_yield(Nanos before) {
    sched_yield();
    const Nanos after = now(), took = after - before;
    // Running another thread takes a second trip through the scheduler, at the least.
    core_is_mine_ = took < 2 * quickest_yield_;
    quickest_yield_ = std::min(quickest_yield_, took);
    if (took < kLostSlice) {
      if (++harmless_yields_ == kYieldsToForgive) rest_ = 0;
    } else {
      // One lost slice may be a passing daemon, so only repeated ones earn a long rest.
      rest_ = std::min(std::max(8 * rest_, kLostSlice), kLongestRest);
      sleep_until_ = after + rest_;
      harmless_yields_ = 0;
    }
    return after;
  }

  Forecast forecast_;
  Nanos expected_until_ = 0;
  Nanos patience_ = kLongestPatience;
  Nanos quickest_yield_ = kMicrosecond;
  Nanos rest_ = 0;
  Nanos sleep_until_ = 0;
  long harmless_yields_ = 0;
  bool core_is_mine_ = false;
};

}  // namespace asyncdag
