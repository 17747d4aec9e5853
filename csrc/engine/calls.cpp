// How a program calls a method, or has it run elsewhere, and takes what it returns.
#include "engine/program.h"

namespace asyncdag {

namespace {

std::uint64_t last_program_run = 0;

bool is_instance_of_any(nb::handle value, nb::handle types) {
  PyTypeObject* type = Py_TYPE(value.ptr());
  if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) && !PyCoro_CheckExact(value.ptr()))
    return false;
  for (nb::handle each : nb::borrow<nb::tuple>(types)) {
    if (PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(each.ptr()))) return true;
  }
  return false;
}

}  // namespace

void Program::make_call(HeldLock& held) {
  Step& step = step_of(call_.outputs[0]);
  // Decoding needs the lock too: it may reset a class that a plain call is using.
  if (lock_ && step.takes_lock && !held) {
    const bool is_taken = lock_->is_taken();
    show(Activity::kAwaitingLock);
    if (!lock_->acquire([&] { return is_over(); })) return;
    held.reset(lock_.get());
    if (is_taken) mark(SpanKind::kLock);
  }
  Flow* flow = flow_of(call_.outputs[0]);
  if (flow && flow->generator) return run_generator(*flow);
  std::vector<nb::list> columns;
  for (StepOutput& output : call_.outputs) {
    load_arguments(output);
    if (step.is_batched && output.needs_call) add_to_columns(output, columns);
  }
  nb::object result, error;
  const bool needs_call = std::ranges::any_of(call_.outputs, &StepOutput::needs_call);
  if (needs_call) {
    mark(SpanKind::kDecode);
    if (is_over()) return;
    begin_method(step);
    if (!(result = call_method(step, columns))) error = nb::borrow(nb::python_error().value());
  }
  columns.clear();
  for (const StepOutput& output : call_.outputs) drop_arguments(output);
  if (error) {
    take_error(call_, error);
  } else if (needs_call) {
    take_result(call_, std::move(result));
  }
  // A generator starts at once, so that calls start in the order in which they are picked.
  if (flow && flow->generator) return run_generator(*flow);
  for (StepOutput& output : call_.outputs) capture(output);
}

void Program::switch_to_graph() {
  if (std::exchange(last_program_run, number_) != number_) call(events_.attr("switch_to_graph"));
}

// Each call decodes its own copy, so two methods never share a value that came from outside.
void Program::load_arguments(StepOutput& output) {
  const Step& step = step_of(output);
  Frame& frame = *output.frame;
  if (!is_ordered_ && is_cancelled(output.execution)) return skip(output);
  Flow* flow = flow_of(output);
  const bool is_end = flow && flow->makes_items && !output.item;
  if (is_end && (flow->failure.failure || !step.streams->is_per_item))
    return pass_on(output, flow->failure.failure ? flow->failure : Register{nb::none()});
  try {
    switch_to_graph();
    for (const StepSpec::Receive& receive : step.receives) {
      const Received& message = *frame.messages[receive.inbox];
      frame.registers[receive.target] = receive.stays_encoded && !message.is_failure()
                                            ? Register{nb::cast(message, nb::rv_policy::copy)}
                                            : load(message, receive.is_last_reader);
    }
    if (flow && !load_streams(output, *flow)) return void(output.needs_call = false);
  } catch (nb::python_error& error) {
    return fail(output, error.value());
  }
  // A failure wins over a skip, so that no branch can hide an exception.
  bool is_skipped = false;
  for (const std::uint32_t index : step.reads) {
    const Register& read = frame.registers[index];
    if (read.failure && !(read.failure & kSkipped)) return pass_on(output, read);
    is_skipped |= read.failure;
  }
  if (is_skipped) return skip(output);
  if (is_end) pass_on(output, {nb::none()});
}

Register Program::load(const Received& message, bool is_last_use) {
  const std::uint16_t failure = message.envelope.flags & (kFailure | kWithoutBody | kInStream);
  nb::object value = failure & kWithoutBody ? nb::none() : decode(message, is_last_use);
  if (message.spilled_body && message.buffers.empty()) freed_later_.push_back(value);
  return {std::move(value), failure, message.envelope.failed_step};
}

// A batch may have several items of one frame, so each is taken before the next is loaded.
void Program::add_to_columns(const StepOutput& output, std::vector<nb::list>& columns) {
  const std::vector<std::uint32_t>& arguments = step_of(output).arguments;
  columns.resize(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i)
    columns[i].append(output.frame->registers[arguments[i]].value);
}

void Program::begin_method(Step& step) {
  show(Activity::kRunning);
  call_.is_in_method = true;
  call_.began = step.busy.begin();
  if (is_timed()) call_.began = last_mark_;
}

// Returns null with Python's error set if the method raised.
nb::object Program::call_method(Step& step, const std::vector<nb::list>& columns) {
  arguments_.assign(1, nullptr);
  for (const std::uint32_t index : step.arguments) {
    arguments_.push_back(step.is_batched && index >= constants_
                             ? columns[arguments_.size() - 1].ptr()
                             : call_.outputs[0].frame->registers[index].value.ptr());
  }
  PyObject* names = step.keyword_names.is_none() ? nullptr : step.keyword_names.ptr();
  const std::size_t positional = step.arguments.size() - (names ? PyTuple_GET_SIZE(names) : 0);
  return nb::steal(vectorcall(step.function, arguments_.data() + 1,
                              positional | PY_VECTORCALL_ARGUMENTS_OFFSET, names));
}

void Program::drop_arguments(const StepOutput& output) {
  for (const std::uint32_t index : step_of(output).last_uses) output.frame->registers[index] = {};
  for (const StepSpec::Receive& receive : step_of(output).receives) {
    if (receive.is_last_reader) output.frame->messages[receive.inbox].reset();
  }
}

// Ends the span of the method, or for a deferred result that of the wait for it.
void Program::end_method(Call& call) {
  const bool was_in_method = std::exchange(call.is_in_method, false);
  if (was_in_method && &call != &call_)
    --methods_elsewhere_, --step_of(call.outputs[0]).calls_elsewhere;
  end_span(call, was_in_method);
}

void Program::end_span(Call& call, bool was_in_method) {
  Step& step = step_of(call.outputs[0]);
  if (was_in_method) step.busy.end(call.began);
  if (!is_timed()) return;
  const Nanos end = now();
  Nanos began = std::exchange(call.began, end);
  if (&call == &call_ || (was_in_method && is_ordered_)) last_mark_ = end;
  if (!was_in_method && is_ordered_) began = std::max(began, std::exchange(step.last_finish, end));
  for (const StepOutput& output : call.outputs) {
    if (output.needs_call)
      record(output, was_in_method ? SpanKind::kCall : SpanKind::kFinish, began, end);
  }
}

// Returns false if the result is yet to come.
bool Program::take_result(Call& call, nb::object result) {
  if (call.is_generator) return end_method(call), true;
  if (result.type().is(generator_type_)) return begin_generator(call, result), false;
  if (&call == &call_ && is_instance_of_any(result, pending_types_))
    return hand_over(call, result), false;
  const bool may_defer = call.is_in_method;
  end_method(call);
  if (may_defer && is_instance_of_any(result, deferred_types_))
    return hand_over(call, result), false;
  if (step_of(call.outputs[0]).is_batched) {
    pack_batch(call, std::move(result));
  } else {
    pack(call.outputs[0], std::move(result));
  }
  return true;
}

void Program::take_error(Call& call, nb::handle error) {
  end_method(call);
  for (StepOutput& output : call.outputs) {
    if (output.needs_call) fail(output, error);
  }
}

void Program::hand_over(Call& call, nb::handle result) {
  Call later;
  later.is_in_method = std::exchange(call.is_in_method, false);
  later.is_generator = std::exchange(call.is_generator, false);
  later.began = call.began;
  for (StepOutput& output : call.outputs) {
    if (output.needs_call) later.outputs.push_back(std::move(output));
  }
  std::erase_if(call.outputs, [](const StepOutput& output) { return output.needs_call; });
  ++handed_over_;
  if (later.is_in_method) ++methods_elsewhere_, ++step_of(later.outputs[0]).calls_elsewhere;
  if (!later.is_in_method) on_handed_over(later.outputs[0]);
  const nb::int_ step(step_of(later.outputs[0]).id);
  asyncdag::call(events_.attr("finish"), step, nb::cast(std::move(later)), result);
}

bool Program::begin(Call& call) {
  if (call.began || is_timed()) call.began = now();
  return !is_over(call.outputs[0].execution) && !is_cancelled(call);
}

bool Program::is_cancelled(const Call& call) const {
  return std::ranges::all_of(call.outputs, [&](const StepOutput& output) {
    return is_cancelled(output.execution) || (output.item && *output.item >= flow_of(output)->cut);
  });
}

void Program::finish(Call& call, nb::object value) {
  --handed_over_;
  const bool holds_up_program = is_ordered_ && call.is_in_method;
  if (!take_result(call, std::move(value))) return;
  for (StepOutput& output : call.outputs) capture(output);
  send_or_park(call);
  if (!holds_up_program || !is_timed()) return;
  const Nanos began = std::exchange(last_mark_, now());
  record(call.outputs[0], SpanKind::kSend, began, last_mark_);
}

void Program::finish_with_error(Call& call, nb::handle error) {
  --handed_over_;
  take_error(call, error);
  send_or_park(call);
}

}  // namespace asyncdag
