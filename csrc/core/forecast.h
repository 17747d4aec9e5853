// Predicts when a thread's wait will end from its last few, so that it can be awake by then.
//
// Waking a sleeping thread takes tens of microseconds, and a method that takes milliseconds often
// takes nearly the same time in every call. A wrong forecast costs only a little CPU time.
#pragma once

#include <algorithm>
#include <array>
#include <optional>

#include "core/clock.h"

namespace asyncdag {

class Forecast {
 public:
  // When to set the timer for, and when to give up. Both count from the start of the wait.
  struct Window {
    Nanos alarm, end;
  };

  void add_wait(Nanos wait) {
    waits_[count_++ % waits_.size()] = wait;
    allowance_ = std::min(allowance_ + wait / kShare, 4 * kWidest);
  }
  void add_time_awake(Nanos time) { allowance_ -= std::min(time, kWidest); }
  // This follows a high percentile of how late the thread's timers fire.
  void add_lateness(Nanos late) {
    lateness_ += late > lateness_ ? std::min(late - lateness_, kMargin) : -lateness_ / 100;
  }

  // The first time after `elapsed` around which several recent waits have ended.
  std::optional<Window> next(Nanos elapsed) const {
    if (allowance_ <= 0) return std::nullopt;
    auto waits = waits_;
    std::ranges::sort(waits);
    const auto end_of_group = [&](auto first) {
      return std::upper_bound(first, waits.end(), *first + std::min(*first / kShare, kWidest));
    };
    for (auto first = waits.begin(); first != waits.end(); ++first) {
      const auto last = end_of_group(first);
      if (*first < kShortest || last - first < kFewestInGroup || last[-1] + kMargin <= elapsed)
        continue;
      // An early outlier would move the window off the others.
      if (end_of_group(first + 1) - (first + 1) > last - first) continue;
      return Window{*first - kMargin - lateness_, last[-1] + kMargin};
    }
    return std::nullopt;
  }

 private:
  // A thread is awake for at most one part in this many of its waits.
  static constexpr Nanos kShare = 16;
  static constexpr Nanos kShortest = 400 * kMicrosecond, kWidest = 400 * kMicrosecond;
  static constexpr Nanos kMargin = 15 * kMicrosecond;
  static constexpr int kFewestInGroup = 4;

  std::array<Nanos, 16> waits_{};
  std::size_t count_ = 0;
  Nanos allowance_ = 0;
  Nanos lateness_ = 80 * kMicrosecond;
};

}  // namespace asyncdag
