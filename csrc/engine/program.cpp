#include "engine/program.h"

namespace asyncdag {

namespace {

// How long the oldest execution waits for others to let go of memory before it fails. The
// executions queued behind one that failed wait less, since they will probably fail too.
constexpr Nanos kMemoryGrace = 500 * kMillisecond, kRepeatedMemoryGrace = 100 * kMillisecond;

}  // namespace

Program::Program(std::shared_ptr<Memory> memory,
                 const std::unordered_map<std::uint32_t, int>& eventfds, ProgramSpec spec,
                 std::uint64_t first_execution, std::shared_ptr<ActorLock> lock, bool can_suspend,
                 nb::object events)
    : memory_(std::move(memory)),
      doorbells_(memory_->region(), eventfds),
      bell_(doorbells_.of(memory_->seat())),
      steps_(std::move(spec.steps)),
      alarm_(*memory_, doorbells_, spec.alarm),
      lock_(std::move(lock)),
      events_(std::move(events)),
      stops_on_error_(spec.stops_on_error),
      can_suspend_(can_suspend),
      execution_(first_execution) {
  for (nb::object& value : spec.registers) registers_.push_back({std::move(value), std::nullopt});
  for (const std::uint32_t ring : spec.inboxes) inputs_.push_back({Inbox(*memory_, ring), {}});
  for (const OutboxSpec& outbox : spec.outboxes)
    outboxes_.emplace_back(*memory_, doorbells_, outbox);
  show(Activity::kAwaitingInput);
}

bool Program::is_over() const {
  return memory_->has_left() || execution_ >= memory_->region().run_limit();
}

void Program::interrupt() {
  is_interrupted_ = true;
  bell_.ring_regardless();
}

void Program::show(Activity activity) {
  Seat& seat = memory_->own_seat();
  seat.execution.store(execution_, std::memory_order_relaxed);
  seat.step.store(step().id, std::memory_order_relaxed);
  seat.activity.store(activity, std::memory_order_relaxed);
}

Program::State Program::advance() {
  HeldLock held;
  for (;;) {
    if (phase_ == Phase::kInMethod) return State::kSuspended;
    if (is_over()) return State::kOver;
    if (phase_ == Phase::kGathering) {
      if (!gather()) return State::kStuck;
      run_step(held);
      // Not before the result is copied, because a plain call could change what was returned.
      if (!step().leaves_lock_held) held.reset();
      continue;
    }
    if (!send()) return State::kShortOfMemory;
    phase_ = Phase::kGathering;
    if (++step_index_ == steps_.size()) {
      step_index_ = 0;
      ++execution_;
    }
    show(Activity::kAwaitingInput);
    if (step_index_ == 0) return State::kRan;
  }
}

bool Program::gather() {
  for (const StepSpec::Receive& receive : step().receives) {
    Input& input = inputs_[receive.inbox];
    if (input.message) continue;
    if (!input.inbox.has_message()) return false;
    input.message = input.inbox.take();
  }
  return true;
}

void Program::run_step(HeldLock& held) {
  try {
    if (const Register* failure = load_arguments()) {
      pass_on(*failure);
    } else {
      if (lock_ && step().takes_lock && !held) {
        show(Activity::kAwaitingLock);
        if (lock_->acquire([&] { return is_over(); })) held.reset(lock_.get());
      }
      if (is_over()) return;
      show(Activity::kRunning);
      phase_ = Phase::kInMethod;
      nb::object result = owned(call_method());
      if (can_suspend_ && PyCoro_CheckExact(result.ptr())) {
        coroutine_ = std::move(result);
        return;
      }
      finish(std::move(result));
    }
  } catch (nb::python_error& error) {
    fail(error.value());
  }
  start_sending();
}

// Each step decodes its own copy, so two methods never share a value that came from outside.
const Program::Register* Program::load_arguments() {
  for (const StepSpec::Receive& receive : step().receives) {
    const Received& message = *inputs_[receive.inbox].message;
    Register& target = registers_[receive.target];
    target.value = decode(message);
    if (message.is_failure()) target.failed_step = message.envelope.failed_step;
  }
  arguments_.assign(1, nullptr);
  for (const std::uint32_t index : step().arguments) {
    if (registers_[index].failed_step) return &registers_[index];
    arguments_.push_back(registers_[index].value.ptr());
  }
  return nullptr;
}

PyObject* Program::call_method() {
  PyObject* names = step().keyword_names.is_none() ? nullptr : step().keyword_names.ptr();
  const std::size_t positional = step().arguments.size() - (names ? PyTuple_GET_SIZE(names) : 0);
  return vectorcall(step().function, arguments_.data() + 1,
                    positional | PY_VECTORCALL_ARGUMENTS_OFFSET, names);
}

void Program::drop_arguments() {
  for (const std::uint32_t index : step().last_uses) registers_[index] = {};
  for (const StepSpec::Receive& receive : step().receives) {
    if (receive.is_last_reader) inputs_[receive.inbox].message.reset();
  }
}

void Program::finish(nb::object result) {
  const auto& results = step().results;
  if (results.size() == 1) {
    store(results[0], result);
  } else {
    if (!PyTuple_CheckExact(result.ptr()) || nb::len(result) != results.size()) {
      result = call(events_.attr("split_returns"), nb::int_(step().id), result);
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      store(results[i], PyTuple_GET_ITEM(result.ptr(), i));
    }
  }
  if (step().leaf_outbox) store({std::nullopt, step().leaf_outbox}, nb::none());
}

void Program::store(const StepSpec::Result& where, nb::handle value) {
  if (where.target) registers_[*where.target] = {nb::borrow(value), std::nullopt};
  if (!where.outbox) return;
  outgoing_.push_back({&outboxes_[*where.outbox], {}});
  outgoing_.back().outbox->encode(value, outgoing_.back().draft);
}

void Program::resume(nb::object value) {
  try {
    finish(std::move(value));
  } catch (nb::python_error& error) {
    fail(error.value());
  }
  start_sending();
}

void Program::resume_with_error(nb::handle error) {
  fail(error);
  start_sending();
}

void Program::fail(nb::handle error) {
  outgoing_.clear();
  const Register failure{call(events_.attr("describe"), nb::int_(step().id), error), step().id};
  if (is_over()) return;
  if (stops_on_error_) memory_->region().limit_runs(execution_);
  // The alarm lets the driver fail the execution without waiting for its slow branches.
  if ((stops_on_error_ || !step().reaches_driver) && last_alarm_ != execution_) {
    last_alarm_ = execution_;
    Draft draft = draft_of(failure);
    if (alarm_.prepare(draft, Claim::kError)) alarm_.publish(draft, execution_);
  }
  if (stops_on_error_) {
    call(events_.attr("stopped"), nb::int_(execution_));
  } else {
    pass_on(failure);
  }
}

void Program::pass_on(Register failure) {
  for (const StepSpec::Result& where : step().results) {
    if (where.target) registers_[*where.target] = failure;
    if (where.outbox) outgoing_.push_back({&outboxes_[*where.outbox], draft_of(failure)});
  }
  if (step().leaf_outbox) outgoing_.push_back({&outboxes_[*step().leaf_outbox], draft_of(failure)});
}

Draft Program::draft_of(const Register& failure) {
  Draft draft;
  alarm_.encode(failure.value, draft);
  draft.flags |= kFailure;
  draft.failed_step = *failure.failed_step;
  return draft;
}

bool Program::prepare_outgoing() {
  for (auto& [outbox, draft] : outgoing_) {
    if (outbox->prepare(draft, draft.flags & kFailure ? Claim::kError : Claim::kSpare)) continue;
    const bool is_oldest = execution_ <= memory_->region().oldest_execution().load();
    if (!is_oldest || !outbox->prepare(draft, Claim::kOldest)) return false;
  }
  return true;
}

void Program::start_sending() {
  drop_arguments();
  phase_ = Phase::kSending;
  starving_since_ = 0;
  try {
    if (is_over() || prepare_outgoing() || has_given_up()) return;
    for (auto& [outbox, draft] : outgoing_) {
      if (!draft.is_prepared) outbox->snapshot(draft);
    }
  } catch (nb::python_error& error) {
    // Copying from a GPU is where its earlier errors show.
    return fail(error.value());
  }
  show(Activity::kAwaitingMemory);
  call(events_.attr("short_of_memory"));
}

// Fails the step if waiting cannot help.
bool Program::has_given_up() {
  std::int64_t needed = 0;
  for (const Outgoing& outgoing : outgoing_) needed += outgoing.draft.size();
  if (needed <= memory_->arena().limit()) {
    if (execution_ > memory_->region().oldest_execution().load()) return false;
    if (!starving_since_) starving_since_ = now();
    const bool is_repeated = starving_since_ - gave_up_at_ < kRepeatedMemoryGrace;
    if (now() - starving_since_ < (is_repeated ? kRepeatedMemoryGrace : kMemoryGrace)) return false;
    gave_up_at_ = now();
  }
  outgoing_.clear();
  fail(call(events_.attr("out_of_memory"), nb::int_(step().id), nb::int_(needed)));
  return true;
}

bool Program::send() {
  if (!prepare_outgoing() && !(has_given_up() && prepare_outgoing())) return false;
  for (auto& [outbox, draft] : outgoing_) {
    if (draft.refs) {
      call(events_.attr("hold_refs"), nb::int_(execution_), nb::int_(outbox->ring_index()),
           draft.refs);
    }
    if (!memory_->has_left()) outbox->publish(draft, execution_);
  }
  outgoing_.clear();
  return true;
}

}  // namespace asyncdag
