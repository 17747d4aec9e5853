#include "engine/program.h"

namespace asyncdag {

namespace {

std::uint64_t programs_made = 0;

}  // namespace

Program::Program(std::shared_ptr<Memory> memory, const Eventfds& eventfds, ProgramSpec spec,
                 std::uint64_t first_execution, std::shared_ptr<ActorLock> lock, nb::object events)
    : memory_(std::move(memory)),
      doorbells_(memory_->region(), eventfds),
      bell_(doorbells_.of(memory_->process())),
      lock_(std::move(lock)),
      events_(std::move(events)),
      deferred_types_(std::move(spec.deferred_types)),
      pending_types_(std::move(spec.pending_types)),
      generator_type_(std::move(spec.generator_type)),
      is_ordered_(spec.is_ordered),
      stops_on_error_(spec.stops_on_error),
      constants_(spec.constants.size()),
      number_(++programs_made),
      next_execution_(first_execution),
      inbox_targets_(spec.inboxes.size()),
      readers_(spec.registers),
      finished_(memory_->region().places()),
      alarmed_(memory_->region().places()) {
  if (nb::object listener = events_.attr("span_listener"); !listener.is_none())
    span_listener_ = listener;
  for (const std::uint32_t ring : spec.inboxes) inboxes_.emplace_back(*memory_, ring);
  for (const OutboxSpec& each : spec.outboxes) outboxes_.emplace_back(*memory_, doorbells_, each);
  for (const OutboxSpec& each : spec.alarm) alarm_.emplace_back(*memory_, doorbells_, each);
  for (nb::object& value : spec.constants) only_frame_.registers.push_back({std::move(value)});
  only_frame_.registers.resize(spec.registers);
  only_frame_.messages.resize(inboxes_.size());
  for (StepSpec& each : spec.steps) {
    for (const auto& receive : each.receives) inbox_targets_[receive.inbox] = receive.target;
    only_frame_.missing.push_back(each.reads.size());
    for (const std::uint32_t read : each.reads) readers_[read].push_back(steps_.size());
    Step& step = steps_.emplace_back(Step{std::move(each)});
    if (step.streams) add_flow(step);
    step.next_to_send = first_execution;
    step.is_read_here = std::ranges::any_of(
        step.results, [](const auto& where) { return where.target.has_value(); });
  }
  only_frame_.execution = first_execution;
  only_frame_.steps_left = steps_.size();
  call_.outputs.emplace_back(0, only_frame_);
  show(Activity::kAwaitingInput);
}

Program::State Program::advance() {
  HeldLock held;
  for (;;) {
    if (is_over()) return close_generators(), State::kOver;
    if (!is_ordered_) take_messages();
    const bool has_memory = parked_.empty() || flush();
    if (has_calls_to_cancel_ || !waiters_.empty() || !drained_.empty()) follow_up();
    if (!(is_ordered_ ? pick_in_order() : pick_ready())) {
      if (!has_memory) return State::kShortOfMemory;
      return is_ordered_ && methods_elsewhere_ ? State::kSuspended : State::kStuck;
    }
    mark(SpanKind::kWait);
    const Step& step = step_of(call_.outputs[0]);
    make_call(held);
    // Not before the result is copied, because a plain call could change what was returned.
    if (!step.leaves_lock_held) held.reset();
    if (is_over()) return close_generators(), State::kOver;
    send_or_park(call_);
    freed_later_.clear();
    mark(SpanKind::kSend);
    if (parked_.empty()) show(Activity::kAwaitingInput);
    if (!is_ordered_ || (next_step_ == 0 && !is_next_under_way_)) return State::kRan;
  }
}

bool Program::is_over(std::uint64_t execution) const {
  return is_stopped_ || memory_->has_left() || execution >= memory_->region().run_limit();
}

void Program::interrupt() {
  is_interrupted_ = true;
  bell_.ring_regardless();
}

void Program::show(Activity activity) {
  if (!is_ordered_ && call_.outputs.empty()) return;
  ProcessStatus& status = memory_->own_status();
  const Job job = is_ordered_ ? Job(next_execution_, next_step_)
                              : Job(call_.outputs[0].execution, call_.outputs[0].step_index);
  if (activity == Activity::kAwaitingInput && is_ordered_ && methods_elsewhere_)
    activity = Activity::kRunning;
  status.execution.store(job.first, std::memory_order_relaxed);
  status.step.store(steps_[job.second].id, std::memory_order_relaxed);
  status.activity.store(activity, std::memory_order_relaxed);
}

void Program::record(SpanKind kind) {
  const Nanos end = now(), begin = std::exchange(last_mark_, end);
  if (!call_.outputs.empty()) record(call_.outputs[0], kind, begin, end);
}

void Program::record(const StepOutput& output, SpanKind kind, Nanos begin, Nanos end) {
  const std::uint32_t step = step_of(output).id;
  // What began before the recording did has no valid start.
  if (recorder_.is_on() && begin >= recorder_.started())
    recorder_.add({begin, end, output.execution, step, kind});
  if (span_listener_)
    call(span_listener_, nb::int_(step), nb::cast(kind), nb::int_(begin), nb::int_(end));
}

nb::tuple Program::counts() const {
  nb::dict steps, edges;
  for (const Step& step : steps_) {
    steps[nb::int_(step.id)] =
        nb::make_tuple(step.busy.calls(), step.busy.total(), step.skips, step.unfinished);
  }
  for (const Outbox& outbox : outboxes_) edges[nb::int_(outbox.edge())] = outbox.bytes_sent();
  return nb::make_tuple(steps, edges);
}

}  // namespace asyncdag
