// Waits for the first of several doorbells, for a thread that serves several programs or routers.
#pragma once

#include <poll.h>

#include <vector>

#include "core/doorbell.h"
#include "core/waiter.h"

namespace asyncdag {

inline constexpr Nanos kLongestSleep = 3600 * kSecond;

struct Watched {
  Doorbell bell;
  std::uint32_t seen;
};

inline void sleep_on_eventfds(const std::vector<Watched>& watched, Nanos timeout) {
  std::vector<pollfd> eventfds;
  for (const auto& [bell, seen] : watched) {
    if (bell.arm() != seen) return;
    eventfds.push_back({bell.eventfd(), POLLIN, 0});
  }
  const timespec limit{.tv_sec = timeout / kSecond, .tv_nsec = timeout % kSecond};
  ppoll(eventfds.data(), eventfds.size(), &limit, nullptr);
  for (const pollfd& polled : eventfds) {
    eventfd_t rings;
    if (polled.revents) eventfd_read(polled.fd, &rings);
  }
}

inline void wait_for_ring(const std::vector<Watched>& watched, Nanos timeout) {
  const auto any_rang = [&] {
    return std::ranges::any_of(watched, [](const Watched& w) { return w.bell.count() != w.seen; });
  };
  Waiter& waiter = Waiter::of_this_thread();
  const Nanos began = now();
  if (waiter.stay_awake(any_rang, began, timeout)) return;
  const auto sleep = [&](Nanos limit) {
    if (watched.size() > 1) return sleep_on_eventfds(watched, limit);
    watched[0].bell.sleep(watched[0].seen, limit);
  };
  Nanos waited = now() - began;
  if (waited >= timeout) return;
  do {
    waiter.doze(any_rang, sleep, began, timeout - waited);
  } while ((waited = now() - began) < timeout && !any_rang());
  waiter.slept(waited);
}

}  // namespace asyncdag
