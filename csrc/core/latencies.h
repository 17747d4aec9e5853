// How long executions take: all of them for Prometheus, and the recent ones for percentiles.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "core/clock.h"

namespace asyncdag {

class Latencies {
 public:
  void add(Nanos began, Nanos ended) {
    if (ended >= period_end_) begin_period(ended);
    const std::uint64_t value = std::max<Nanos>(ended - began, 0);
    const int doublings = std::bit_width(value), shift = std::max(doublings, 4) - 4;
    ++recent_[period_ % kPeriods][8 * shift + (value >> shift)];
    ++all_[doublings];
    total_seconds_ += value * 1e-9;
  }

  // Of the 10 to 15 seconds up to the latest value, and zero without any. There are eight buckets
  // for each doubling, so it is right to within about 6%.
  Nanos percentile(double share) const {
    std::array<std::uint64_t, kBuckets> below{};
    std::uint64_t count = 0;
    for (std::size_t bucket = 0; bucket < kBuckets; ++bucket) {
      for (const auto& counts : recent_) count += counts[bucket];
      below[bucket] = count;
    }
    if (count == 0) return 0;
    const Nanos bucket =
        std::ranges::lower_bound(below, std::max(1.0, share * count), std::less<double>()) -
        below.begin();
    const Nanos shift = std::max<Nanos>(bucket / 8 - 1, 0);
    return ((2 * (bucket - 8 * shift) + 1) << shift) / 2;
  }
  // Element n counts the values that are below 2**n ns, and not below half of that.
  std::vector<std::uint64_t> counts() const { return {all_.begin(), all_.end()}; }
  double total_seconds() const { return total_seconds_; }

 private:
  static constexpr std::size_t kBuckets = 512;
  static constexpr Nanos kPeriods = 3, kPeriod = 5 * kSecond;

  void begin_period(Nanos time) {
    const Nanos period = time / kPeriod;
    for (Nanos each = std::max(period_, period - kPeriods); each < period;)
      recent_[++each % kPeriods] = {};
    period_ = period, period_end_ = (period + 1) * kPeriod;
  }

  Nanos period_ = 0, period_end_ = 0;
  double total_seconds_ = 0;
  std::array<std::uint64_t, 64> all_{};
  std::array<std::array<std::uint32_t, kBuckets>, kPeriods> recent_{};
};

}  // namespace asyncdag
