#include "engine/serve.h"

#include <poll.h>

#include "engine/turn.h"

namespace asyncdag {

namespace {

constexpr Nanos kLongestSleep = 3600 * kSecond;

struct Watched {
  Doorbell bell;
  std::uint32_t seen;
};

void sleep_on_eventfds(const std::vector<Watched>& watched, Nanos timeout) {
  std::vector<pollfd> eventfds;
  for (const auto& [bell, seen] : watched) {
    if (bell.arm() != seen) return;
    eventfds.push_back({bell.eventfd(), POLLIN, 0});
  }
  poll(eventfds.data(), eventfds.size(), timeout / kMillisecond);
  for (const pollfd& polled : eventfds) {
    eventfd_t rings;
    if (polled.revents) eventfd_read(polled.fd, &rings);
  }
}

void wait_for_ring(const std::vector<Watched>& watched, Nanos timeout) {
  const auto any_rang = [&] {
    return std::ranges::any_of(watched, [](const Watched& w) { return w.bell.count() != w.seen; });
  };
  Waiter& waiter = Waiter::of_this_thread();
  const Nanos began = now();
  if (waiter.stay_awake(any_rang, began)) return;
  if (watched.size() == 1) {
    watched[0].bell.sleep(watched[0].seen, timeout);
  } else {
    sleep_on_eventfds(watched, timeout);
  }
  waiter.slept(now() - began);
}

}  // namespace

void serve_on_thread(const std::vector<std::shared_ptr<Program>>& programs) {
  std::vector<Watched> watched(programs.size());
  for (;;) {
    bool any_ran = false;
    Nanos timeout = kLongestSleep;
    for (std::size_t i = 0; i < programs.size(); ++i) {
      Program& program = *programs[i];
      watched[i] = {program.bell(), program.bell().count()};
      if (program.take_interrupt()) return;
      const Program::State state = program.advance();
      if (state == Program::State::kOver) return;
      if (state == Program::State::kShortOfMemory) timeout = kMemoryRetry;
      any_ran |= state == Program::State::kRan;
    }
    if (!any_ran) without_gil([&] { wait_for_ring(watched, timeout); });
  }
}

Program::State serve_for_a_turn(Program& program) {
  Turn& turn = Turn::of_this_thread();
  turn.note_wake();
  turn.start();
  const Doorbell bell = program.bell();
  for (;;) {
    const std::uint32_t seen = bell.count();
    const Program::State state = program.advance();
    if (state != Program::State::kRan && state != Program::State::kStuck) return state;
    const Nanos time = now();
    if (turn.is_over(time)) return Program::State::kRan;
    if (state == Program::State::kStuck &&
        !turn.linger([&] { return bell.count() != seen; }, time) && bell.arm() == seen) {
      return state;
    }
  }
}

}  // namespace asyncdag
