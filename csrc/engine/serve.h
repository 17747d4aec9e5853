// The two ways for an executor to run programs: on a thread of their own, or in turns on an event
// loop.
#pragma once

#include "engine/program.h"

namespace asyncdag {

// Nobody rings when memory comes free, so a program that needs some looks again this often.
inline constexpr Nanos kMemoryRetry = kMillisecond;

// Gives each program one execution in turn, until one of them is over or interrupted.
void serve_on_thread(const std::vector<std::shared_ptr<Program>>& programs);

// Runs for at most one turn. After kStuck, the next message makes the eventfd readable.
Program::State serve_for_a_turn(Program& program);

}  // namespace asyncdag
