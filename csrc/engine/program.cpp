#include "engine/program.h"

namespace asyncdag {

namespace {

std::uint64_t programs_made = 0, last_program_run = 0;

}  // namespace

Program::Program(std::shared_ptr<Memory> memory, const Eventfds& eventfds, ProgramSpec spec,
                 std::uint64_t first_execution, std::shared_ptr<ActorLock> lock, bool can_suspend,
                 nb::object events)
    : memory_(std::move(memory)),
      doorbells_(memory_->region(), eventfds),
      bell_(doorbells_.of(memory_->process())),
      steps_(std::move(spec.steps)),
      alarm_(*memory_, doorbells_, spec.alarm),
      lock_(std::move(lock)),
      events_(std::move(events)),
      deferred_types_(std::move(spec.deferred_types)),
      stops_on_error_(spec.stops_on_error),
      can_suspend_(can_suspend),
      number_(++programs_made),
      undelivered_(steps_.size()),
      busy_(steps_.size()) {
  if (nb::object listener = events_.attr("span_listener"); !listener.is_none())
    span_listener_ = listener;
  output_.execution = first_execution;
  for (nb::object& value : spec.registers) registers_.push_back({std::move(value), std::nullopt});
  for (const std::uint32_t ring : spec.inboxes) inputs_.push_back({Inbox(*memory_, ring), {}});
  for (const OutboxSpec& outbox : spec.outboxes) {
    outboxes_.emplace_back(*memory_, doorbells_, outbox);
  }
  show(Activity::kAwaitingInput);
}

bool Program::is_over(std::uint64_t execution) const {
  return memory_->has_left() || execution >= memory_->region().run_limit();
}

void Program::interrupt() {
  is_interrupted_ = true;
  bell_.ring_regardless();
}

void Program::show(Activity activity) {
  ProcessStatus& status = memory_->own_status();
  status.execution.store(output_.execution, std::memory_order_relaxed);
  status.step.store(step().id, std::memory_order_relaxed);
  status.activity.store(activity, std::memory_order_relaxed);
}

Program::State Program::advance() {
  HeldLock held;
  for (;;) {
    if (phase_ == Phase::kInMethod) return State::kSuspended;
    if (is_over()) return State::kOver;
    if (phase_ == Phase::kGathering) {
      if (!gather()) return State::kStuck;
      mark(SpanKind::kWait);
      run_step(held);
      // Not before the result is copied, because a plain call could change what was returned.
      if (!step().leaves_lock_held) held.reset();
      continue;
    }
    if (phase_ == Phase::kAwaitingDeferred && undelivered_[output_.step_index])
      return State::kStuck;
    if (!send(output_)) return State::kShortOfMemory;
    freed_later_.clear();
    mark(phase_ == Phase::kSending ? SpanKind::kSend : SpanKind::kWait);
    phase_ = Phase::kGathering;
    if (++output_.step_index == steps_.size()) {
      output_.step_index = 0;
      ++output_.execution;
    }
    show(Activity::kAwaitingInput);
    if (output_.step_index == 0) return State::kRan;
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

void Program::switch_to_graph() {
  if (std::exchange(last_program_run, number_) != number_) call(events_.attr("switch_to_graph"));
}

void Program::run_step(HeldLock& held) {
  try {
    // Decoding needs the lock too: it may reset a class that a plain call is using.
    if (lock_ && step().takes_lock && !held) {
      const bool is_taken = lock_->is_taken();
      show(Activity::kAwaitingLock);
      if (!lock_->acquire([&] { return is_over(); })) return;
      held.reset(lock_.get());
      if (is_taken) mark(SpanKind::kLock);
    }
    switch_to_graph();
    if (const Register* failure = load_arguments()) {
      pass_on(output_, *failure);
      return finish_step();
    }
    mark(SpanKind::kDecode);
  } catch (nb::python_error& error) {
    return resume_with_error(error.value());
  }
  if (is_over()) return;
  show(Activity::kRunning);
  phase_ = Phase::kInMethod;
  call_began_ = busy_[output_.step_index].begin();
  nb::object result = nb::steal(call_method());
  if (!result) {
    resume_with_error(nb::python_error().value());
  } else if (can_suspend_ && PyCoro_CheckExact(result.ptr())) {
    coroutine_ = std::move(result);
  } else {
    resume(std::move(result));
  }
}

// Each step decodes its own copy, so two methods never share a value that came from outside.
const Program::Register* Program::load_arguments() {
  for (const StepSpec::Receive& receive : step().receives) {
    const Received& message = *inputs_[receive.inbox].message;
    Register& target = registers_[receive.target];
    const bool stays_encoded = receive.stays_encoded && !message.is_failure();
    target.value = stays_encoded ? nb::cast(message, nb::rv_policy::copy)
                                 : decode(message, receive.is_last_reader);
    if (message.spilled_body && message.buffers.empty()) freed_later_.push_back(target.value);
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

void Program::end_call() {
  if (phase_ != Phase::kInMethod) return;
  busy_[output_.step_index].end(call_began_);
  mark(SpanKind::kCall);
}

void Program::record(SpanKind kind) {
  const Nanos end = now(), begin = std::exchange(last_mark_, end);
  // The first mark of a recording has only a stale one before it.
  if (begin >= recorder_.started()) recorder_.add({begin, end, output_.execution, step().id, kind});
  if (!span_listener_) return;
  call(span_listener_, nb::int_(step().id), nb::cast(kind), nb::int_(begin), nb::int_(end));
}

void Program::record_finishing(const StepOutput& output, Nanos began) {
  if (!recorder_.is_on()) return;
  recorder_.add({began, now(), output.execution, step_of(output).id, SpanKind::kFinish});
}

nb::tuple Program::counts() const {
  nb::dict steps, edges;
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    steps[nb::int_(steps_[i].id)] = nb::make_tuple(busy_[i].calls(), busy_[i].total());
  }
  for (const Outbox& outbox : outboxes_) edges[nb::int_(outbox.ring_index())] = outbox.bytes_sent();
  return nb::make_tuple(steps, edges);
}

void Program::resume(nb::object value) {
  end_call();
  if (is_deferred(value)) return defer(value);
  pack(output_, std::move(value));
  finish_step();
}

void Program::resume_with_error(nb::handle error) {
  end_call();
  fail(output_, error);
  finish_step();
}

void Program::finish_step() {
  drop_arguments();
  capture(output_);
  phase_ = Phase::kSending;
  if (undelivered_[output_.step_index]) defer(nb::none());
}

bool Program::is_deferred(nb::handle result) const {
  PyTypeObject* type = Py_TYPE(result.ptr());
  if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) return false;
  for (nb::handle deferred : nb::borrow<nb::tuple>(deferred_types_)) {
    if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(deferred.ptr()))) return true;
  }
  return false;
}

// `result` is None for an output that is already filled.
void Program::defer(nb::handle result) {
  drop_arguments();
  const bool is_read_here = std::ranges::any_of(
      step().results, [](const auto& where) { return where.target.has_value(); });
  phase_ = is_read_here ? Phase::kAwaitingDeferred : Phase::kSending;
  ++undelivered_[output_.step_index];
  StepOutput output;
  output.step_index = output_.step_index;
  output.execution = output_.execution;
  output.outgoing = std::exchange(output_.outgoing, {});
  call(events_.attr("defer"), nb::int_(step().id), nb::cast(std::move(output)), result);
}

void Program::fill(StepOutput& output, nb::object value) {
  pack(output, std::move(value));
  capture(output);
}

void Program::fill_with_error(StepOutput& output, nb::handle error) { fail(output, error); }

bool Program::deliver(StepOutput& output) {
  if (!is_over(output.execution) && !send(output)) return false;
  --undelivered_[output.step_index];
  if (phase_ == Phase::kAwaitingDeferred) bell_.ring();
  return true;
}

}  // namespace asyncdag
