// How a program turns a step's result or failure into messages, and gets them sent.
#include "engine/program.h"

namespace asyncdag {

namespace {

// How long the oldest execution waits for others to let go of memory before it fails. The
// executions queued behind one that failed wait less, since they will probably fail too.
constexpr Nanos kMemoryGrace = 500 * kMillisecond, kRepeatedMemoryGrace = 100 * kMillisecond;

Register skipped() { return {nb::none(), kFailure | kSkipped}; }

void encode_failure(const Outbox& outbox, const Register& failure, Encoded& encoded) {
  if (!(failure.failure & kWithoutBody)) outbox.encode(failure.value, encoded);
  encoded.flags |= failure.failure;
  encoded.failed_step = failure.failed_step;
}

}  // namespace

void Program::pack_batch(Call& call, nb::object result) {
  const std::size_t count = std::ranges::count_if(call.outputs, &StepOutput::needs_call);
  try {
    if (!PyList_CheckExact(result.ptr()) || nb::len(result) != count) {
      result = asyncdag::call(events_.attr("split_batch"), nb::int_(step_of(call.outputs[0]).id),
                              result, nb::int_(count));
    }
  } catch (nb::python_error& error) {
    for (StepOutput& output : call.outputs) {
      if (output.needs_call) fail(output, error.value());
    }
    return;
  }
  // Encoding may run Python, which could change the list.
  const nb::object rows = owned(PyList_AsTuple(result.ptr()));
  std::size_t position = 0;
  for (StepOutput& output : call.outputs) {
    if (!output.needs_call) continue;
    const nb::handle row = PyTuple_GET_ITEM(rows.ptr(), position++);
    PyExceptionInstance_Check(row.ptr()) ? fail(output, row) : pack(output, nb::borrow(row));
  }
}

void Program::pack(StepOutput& output, nb::object result) {
  const Step& step = step_of(output);
  try {
    if (step.num_returns > 1 &&
        !(PyTuple_CheckExact(result.ptr()) && nb::len(result) == step.num_returns)) {
      result = call(events_.attr("split_returns"), nb::int_(step.id), result);
    }
    bool is_true = false;
    for (const StepSpec::Result& where : step.results) {
      const nb::handle value =
          step.num_returns > 1 ? PyTuple_GET_ITEM(result.ptr(), where.index) : result.ptr();
      if (!where.truth) {
        store(output, where, {nb::borrow(value)});
        continue;
      }
      // The result for true comes just before that for false, and both go by one answer.
      if (*where.truth) is_true = static_cast<bool>(nb::bool_(value));
      store(output, where, is_true == *where.truth ? Register{nb::none()} : skipped());
    }
    if (step.leaf_outbox && !output.item) store(output, {.outbox = step.leaf_outbox}, {nb::none()});
  } catch (nb::python_error& error) {
    fail(output, error.value());
  }
}

void Program::store(StepOutput& output, const StepSpec::Result& where, Register value) {
  if (where.target) output.frame->registers[*where.target] = value;
  if (!where.outbox) return;
  Outbox& outbox = outboxes_[*where.outbox];
  Encoded& encoded = output.outgoing.emplace_back(StepOutput::Outgoing{&outbox, {}}).encoded;
  static const PyTypeObject* encoded_type =
      reinterpret_cast<PyTypeObject*>(nb::type<Encoded>().ptr());
  if (value.failure) {
    encode_failure(outbox, value, encoded);
  } else if (Py_TYPE(value.value.ptr()) == encoded_type) {
    // The step has encoded the value itself.
    encoded = std::move(*nb::inst_ptr<Encoded>(value.value));
  } else {
    outbox.encode(value.value, encoded);
    const bool is_executors = &output == call_.outputs.data();
    if (is_executors && encoded.stream.size() > Slot::kBodyBytes && encoded.buffers.empty())
      freed_later_.push_back(value.value);
  }
}

void Program::fail(StepOutput& output, nb::handle error) {
  const Step& step = step_of(output);
  output.outgoing.clear();
  output.needs_call = false;
  Flow* flow = flow_of(output);
  if (!PyErr_GivenExceptionMatches(error.ptr(), PyExc_SystemExit)) {
    if (is_cancelled(output.execution)) return skip(output);
    if (output.item && *output.item >= flow->cut) return;
  }
  const Register failure{call(events_.attr("describe"), nb::int_(step.id), error),
                         static_cast<std::uint16_t>(flow ? kFailure | kInStream : kFailure),
                         step.id};
  if (is_over(output.execution)) return;
  // The failure ends the stream, after the items before it.
  if (output.item && *output.item < flow->cut) flow->cut = *output.item, flow->failure = failure;
  if (flow) return output.item ? void() : pass_on(output, failure);
  if (stops_on_error_) memory_->region().limit_runs(output.execution);
  // The alarm lets the driver fail the execution without waiting for its slow branches. One for
  // each execution is all that its ring has room for.
  std::uint64_t& alarmed = alarmed_[memory_->region().place_of(output.execution)];
  if (!alarm_.empty() && (stops_on_error_ || !step.reaches_driver) &&
      std::exchange(alarmed, output.execution + 1) != output.execution + 1) {
    Encoded encoded;
    encode_failure(alarm_[0], failure, encoded);
    if (alarm_[0].prepare(encoded, Priority::kError, output.execution))
      alarm_[0].publish(encoded, output.execution);
  }
  if (stops_on_error_) {
    call(events_.attr("stopped"), nb::int_(output.execution));
  } else {
    pass_on(output, failure);
  }
}

void Program::pass_on(StepOutput& output, Register failure) {
  output.needs_call = false;
  for (const StepSpec::Result& where : step_of(output).results) store(output, where, failure);
  if (!output.item) store(output, {.outbox = step_of(output).leaf_outbox}, failure);
}

void Program::skip(StepOutput& output) {
  ++step_of(output).skips;
  if (recorder_.is_on()) record(output, SpanKind::kSkip, now(), now());
  pass_on(output, skipped());
}

bool Program::prepare(StepOutput& output) {
  for (auto& [outbox, encoded] : output.outgoing) {
    const Priority priority = encoded.flags & kFailure ? Priority::kError : Priority::kSpare;
    if (outbox->prepare(encoded, priority, output.execution)) continue;
    const std::uint64_t oldest = memory_->region().oldest_execution().load();
    if (output.execution <= oldest) {
      if (outbox->prepare(encoded, Priority::kOldest, output.execution)) continue;
    } else if (!is_ordered_ &&
               2 * memory_->arena().leased_after(oldest) < memory_->arena().limit()) {
      // The oldest execution may take an hour, so the others cannot wait until they are the oldest.
      // They still stop at half, or they would leave it no room.
      if (outbox->prepare(encoded, Priority::kOldest, kNewestExecution)) continue;
    }
    return false;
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
  if (&output == call_.outputs.data()) show(Activity::kAwaitingMemory);
  call(events_.attr("short_of_memory"));
}

// Fails the step if waiting cannot help.
bool Program::has_given_up(StepOutput& output) {
  const std::int64_t needed = output.size();
  if (needed <= memory_->arena().limit()) {
    if (is_cancelled(output.execution)) return output.outgoing.clear(), skip(output), true;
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
  Flow* flow = output.item ? flow_of(output) : nullptr;
  if (flow && (*output.item >= flow->cut || is_cancelled(output.execution)))
    output.outgoing.clear();
  bool has_failed = false;
  try {
    if (!prepare(output) && !(has_failed = has_given_up(output))) return false;
  } catch (nb::python_error& error) {
    fail(output, error.value()), has_failed = true;
  }
  if (has_failed && !prepare(output)) return false;
  if (flow && has_failed) output.outgoing.clear();
  if (flow && !output.outgoing.empty()) {
    const int cost = cost_of_item(output.size(), memory_->arena().limit());
    for (auto& [outbox, encoded] : output.outgoing) encoded.flags |= kItem, encoded.credit = cost;
    flow->credit.spend(cost);
  }
  for (auto& [outbox, encoded] : output.outgoing) {
    if (encoded.refs) {
      const nb::int_ execution(output.execution), edge(outbox->edge());
      call(events_.attr("hold_refs"), execution, edge, encoded.refs);
    }
    if (!memory_->has_left()) outbox->publish(encoded, output.execution);
  }
  output.outgoing.clear();
  on_sent(output);
  return true;
}

bool Program::may_send(const StepOutput& output) {
  if (is_over(output.execution)) return false;
  if (is_ordered_) return output.execution == step_of(output).next_to_send;
  const Flow* flow = flow_of(output);
  if (output.item) return *output.item == flow->sent;
  return !flow || step_of(output).receipt || flow->have_inputs_ended();  // STREAM-2
}

void Program::send_or_park(Call& call) {
  for (StepOutput& output : call.outputs) send_or_park(output);
}

void Program::send_or_park(StepOutput& output) {
  const bool is_its_turn = may_send(output);
  if (is_its_turn && send(output)) return;
  if (!is_its_turn) on_handed_over(output);
  if (Flow* flow = flow_of(output); flow && !output.item)
    flow->cut = 0, tend(*output.frame, output.step_index);
  const Position position(output.execution, output.step_index, output.item.value_or(UINT64_MAX));
  parked_.emplace(position, std::move(output));
}

bool Program::flush() {
  bool has_memory = true;
  for (auto each = parked_.begin(); each != parked_.end();) {
    if (!may_send(each->second)) {
      ++each;
      continue;
    }
    // Sending may run Python, and other threads may then park or flush too.
    auto entry = parked_.extract(each);
    const Position position = entry.key();
    if (!send(entry.mapped())) parked_.insert(std::move(entry)), has_memory = false;
    each = parked_.upper_bound(position);
  }
  return has_memory;
}

}  // namespace asyncdag
