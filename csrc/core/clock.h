// Monotonic time in nanoseconds. On one host every process reads the same clock.
#pragma once

#include <chrono>
#include <cstdint>

namespace asyncdag {

using Nanos = std::int64_t;
inline constexpr Nanos kMicrosecond = 1'000;
inline constexpr Nanos kMillisecond = 1'000'000;
inline constexpr Nanos kSecond = 1'000'000'000;

inline constexpr Nanos kNever = INT64_MAX;

inline Nanos now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace asyncdag
