// How a thread of the driver blocks.
#pragma once

#include "core/waiter.h"
#include "engine/driver.h"
#include "engine/turn.h"

namespace asyncdag {

// A negative or absent timeout has no limit.
template <typename Done>
bool Driver::wait(Done done, std::optional<double> timeout) {
  // A signal may go to another thread, or arrive just before the sleep.
  constexpr Nanos kSignalCheck = 100 * kMillisecond;
  constexpr double kLongestTimeout = 1e9;

  if (drain(); done()) return true;
  const Nanos began = now();
  const bool has_limit = timeout && *timeout >= 0 && *timeout < kLongestTimeout;
  const Nanos limit = has_limit ? static_cast<Nanos>(*timeout * kSecond) : INT64_MAX;
  Waiter& waiter = Waiter::of_this_thread();
  bool has_slept = false;
  while (!done()) {
    if (!connection_) return false;
    // Another thread may disconnect meanwhile; the doorbell must stay mapped.
    const std::shared_ptr<Memory> memory = connection_->memory;
    const Doorbell bell = connection_->bell;
    const std::uint32_t seen = connection_->drained_at;
    const auto arrived = [&] { return bell.count() != seen; };
    if (!has_slept) {
      bool has_rung;
      without_gil([&] { has_rung = waiter.stay_awake(arrived, began, limit); });
      if (!has_rung) {
        if (limit > 0) call(events_.attr("before_blocking"));
        has_slept = true;
      }
    } else {
      const Nanos left = limit - (now() - began);
      if (left <= 0) {
        // A caller that waits in slices would otherwise stay awake at the start of each.
        if (limit > Waiter::kLongestPatience) waiter.slept(limit);
        return false;
      }
      const auto sleep = [&](Nanos timeout) { bell.sleep(seen, timeout); };
      without_gil([&] { waiter.doze(arrived, sleep, began, std::min(left, kSignalCheck)); });
      check(PyErr_CheckSignals());
    }
    drain();
  }
  if (has_slept) waiter.slept(now() - began);
  return true;
}

// `done` drains, and is true once the graph has ended.
template <typename Done>
bool Execution::linger_until(Done done) {
  Turn& turn = Turn::of_this_thread();
  turn.note_await();
  const Nanos began = now();
  if (turn.is_over(began)) return false;
  while (!done()) {
    const std::shared_ptr<Driver::Connection> connection = driver_->connection_;
    const std::uint32_t seen = connection->drained_at;
    if (!turn.linger_for_one([&] { return connection->bell.count() != seen; }, began)) return false;
  }
  return true;
}

}  // namespace asyncdag
