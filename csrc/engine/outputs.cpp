// How a program turns a step's result or failure into messages, and gets them sent.
#include "engine/program.h"

namespace asyncdag {

namespace {

// How long the oldest execution waits for others to let go of memory before it fails. The
// executions queued behind one that failed wait less, since they will probably fail too.
constexpr Nanos kMemoryGrace = 500 * kMillisecond, kRepeatedMemoryGrace = 100 * kMillisecond;

}  // namespace

void Program::pack(StepOutput& output, nb::object result) {
  const StepSpec& step = step_of(output);
  try {
    if (step.results.size() == 1) {
      store(output, step.results[0], result);
    } else {
      if (!PyTuple_CheckExact(result.ptr()) || nb::len(result) != step.results.size()) {
        result = call(events_.attr("split_returns"), nb::int_(step.id), result);
      }
      for (std::size_t i = 0; i < step.results.size(); ++i) {
        store(output, step.results[i], PyTuple_GET_ITEM(result.ptr(), i));
      }
    }
    if (step.leaf_outbox) store(output, {std::nullopt, step.leaf_outbox}, nb::none());
  } catch (nb::python_error& error) {
    fail(output, error.value());
  }
}

void Program::store(StepOutput& output, const StepSpec::Result& where, nb::handle value) {
  if (where.target) registers_[*where.target] = {nb::borrow(value), std::nullopt};
  if (!where.outbox) return;
  StepOutput::Outgoing& outgoing =
      output.outgoing.emplace_back(StepOutput::Outgoing{&outboxes_[*where.outbox], {}});
  Encoded& encoded = outgoing.encoded;
  static const PyTypeObject* encoded_type =
      reinterpret_cast<PyTypeObject*>(nb::type<Encoded>().ptr());
  if (Py_TYPE(value.ptr()) == encoded_type) {
    // The step has encoded the value itself.
    encoded = std::move(*nb::inst_ptr<Encoded>(value));
    return;
  }
  outgoing.outbox->encode(value, encoded);
  if (&output == &output_ && encoded.stream.size() > Slot::kBodyBytes && encoded.buffers.empty()) {
    freed_later_.push_back(nb::borrow(value));
  }
}

void Program::fail(StepOutput& output, nb::handle error) {
  const StepSpec& step = step_of(output);
  output.outgoing.clear();
  const Register failure{call(events_.attr("describe"), nb::int_(step.id), error), step.id};
  if (is_over(output.execution)) return;
  if (stops_on_error_) memory_->region().limit_runs(output.execution);
  // The alarm lets the driver fail the execution without waiting for its slow branches. One for
  // each execution is all that its ring has room for.
  if (stops_on_error_ || (!step.reaches_driver && output.execution >= alarms_from_)) {
    alarms_from_ = output.execution + 1;
    Encoded encoded = encode_failure(failure);
    if (alarm_.prepare(encoded, Priority::kError, output.execution))
      alarm_.publish(encoded, output.execution);
  }
  if (stops_on_error_) {
    call(events_.attr("stopped"), nb::int_(output.execution));
  } else {
    pass_on(output, failure);
  }
}

void Program::pass_on(StepOutput& output, Register failure) {
  const StepSpec& step = step_of(output);
  const auto send_to = [&](std::optional<std::uint32_t> outbox) {
    if (outbox) output.outgoing.push_back({&outboxes_[*outbox], encode_failure(failure)});
  };
  for (const StepSpec::Result& where : step.results) {
    if (where.target) registers_[*where.target] = failure;
    send_to(where.outbox);
  }
  send_to(step.leaf_outbox);
}

Encoded Program::encode_failure(const Register& failure) {
  Encoded encoded;
  alarm_.encode(failure.value, encoded);
  encoded.flags |= kFailure;
  encoded.failed_step = *failure.failed_step;
  return encoded;
}

bool Program::prepare(StepOutput& output) {
  for (auto& [outbox, encoded] : output.outgoing) {
    const Priority priority = encoded.flags & kFailure ? Priority::kError : Priority::kSpare;
    if (outbox->prepare(encoded, priority, output.execution)) continue;
    const bool is_oldest = output.execution <= memory_->region().oldest_execution().load();
    if (!is_oldest || !outbox->prepare(encoded, Priority::kOldest, output.execution)) return false;
  }
  return true;
}

// Afterwards the output no longer depends on the value, whether or not there was memory for it.
void Program::capture(StepOutput& output) {
  output.starving_since = 0;
  try {
    if (is_over(output.execution) || prepare(output) || has_given_up(output)) return;
    for (auto& [outbox, encoded] : output.outgoing) {
      if (!encoded.is_prepared) outbox->snapshot(encoded);
    }
  } catch (nb::python_error& error) {
    // Copying from a GPU is where its earlier errors show.
    return fail(output, error.value());
  }
  if (&output == &output_) show(Activity::kAwaitingMemory);
  call(events_.attr("short_of_memory"));
}

// Fails the step if waiting cannot help.
bool Program::has_given_up(StepOutput& output) {
  std::int64_t needed = 0;
  for (const StepOutput::Outgoing& outgoing : output.outgoing) needed += outgoing.encoded.size();
  if (needed <= memory_->arena().limit()) {
    if (output.execution > memory_->region().oldest_execution().load()) return false;
    if (!output.starving_since) output.starving_since = now();
    const bool is_repeated = output.starving_since - gave_up_at_ < kRepeatedMemoryGrace;
    const Nanos grace = is_repeated ? kRepeatedMemoryGrace : kMemoryGrace;
    if (now() - output.starving_since < grace) return false;
    gave_up_at_ = now();
  }
  fail(output, call(events_.attr("out_of_memory"), nb::int_(step_of(output).id), nb::int_(needed)));
  return true;
}

bool Program::send(StepOutput& output) {
  bool has_failed = false;
  try {
    if (!prepare(output) && !(has_failed = has_given_up(output))) return false;
  } catch (nb::python_error& error) {
    fail(output, error.value()), has_failed = true;
  }
  if (has_failed && !prepare(output)) return false;
  for (auto& [outbox, encoded] : output.outgoing) {
    if (encoded.refs) {
      const nb::int_ execution(output.execution), edge(outbox->ring_index());
      call(events_.attr("hold_refs"), execution, edge, encoded.refs);
    }
    if (!memory_->has_left()) outbox->publish(encoded, output.execution);
  }
  output.outgoing.clear();
  return true;
}

}  // namespace asyncdag
