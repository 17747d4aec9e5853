#include "engine/serve.h"

#include "core/watching.h"
#include "engine/turn.h"

namespace asyncdag {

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
      if (state == Program::State::kShortOfMemory) timeout = std::min(timeout, kMemoryRetry);
      if (program.due() != kNever) timeout = std::clamp<Nanos>(program.due() - now(), 0, timeout);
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
    // Lingering would hold up the coroutines that are running.
    if (state == Program::State::kStuck &&
        (program.has_calls_elsewhere() ||
         !turn.linger([&] { return bell.count() != seen; }, time)) &&
        bell.arm() == seen) {
      return state;
    }
  }
}

}  // namespace asyncdag
