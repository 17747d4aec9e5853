// How a program turns a step's result or failure into messages, and gets them sent.
#include "engine/program.h"

namespace asyncdag {

namespace {

// How long the oldest execution waits for others to let go of memory before it fails. The
// executions queued behind one that failed wait less, since they will probably fail too.
constexpr Nanos kMemoryGrace = 500 * kMillisecond, kRepeatedMemoryGrace = 100 * kMillisecond;

}  // namespace

void Program::pack(Parcel& parcel, nb::object result) {
  const StepSpec& step = step_of(parcel);
  try {
    if (step.results.size() == 1) {
      store(parcel, step.results[0], result);
    } else {
      if (!PyTuple_CheckExact(result.ptr()) || nb::len(result) != step.results.size()) {
        result = call(events_.attr("split_returns"), nb::int_(step.id), result);
      }
      for (std::size_t i = 0; i < step.results.size(); ++i) {
        store(parcel, step.results[i], PyTuple_GET_ITEM(result.ptr(), i));
      }
    }
    if (step.leaf_outbox) store(parcel, {std::nullopt, step.leaf_outbox}, nb::none());
  } catch (nb::python_error& error) {
    fail(parcel, error.value());
  }
}

void Program::store(Parcel& parcel, const StepSpec::Result& where, nb::handle value) {
  if (where.target) registers_[*where.target] = {nb::borrow(value), std::nullopt};
  if (!where.outbox) return;
  Parcel::Outgoing& outgoing =
      parcel.outgoing.emplace_back(Parcel::Outgoing{&outboxes_[*where.outbox], {}});
  Draft& draft = outgoing.draft;
  static const PyTypeObject* draft_type = reinterpret_cast<PyTypeObject*>(nb::type<Draft>().ptr());
  if (Py_TYPE(value.ptr()) == draft_type) {
    // The step has encoded the value itself.
    draft = std::move(*nb::inst_ptr<Draft>(value));
    return;
  }
  outgoing.outbox->encode(value, draft);
  if (&parcel == &parcel_ && draft.stream.size() > Slot::kBodyBytes && draft.buffers.empty()) {
    litter_.push_back(nb::borrow(value));
  }
}

void Program::fail(Parcel& parcel, nb::handle error) {
  const StepSpec& step = step_of(parcel);
  parcel.outgoing.clear();
  const Register failure{call(events_.attr("describe"), nb::int_(step.id), error), step.id};
  if (is_over(parcel.execution)) return;
  if (stops_on_error_) memory_->region().limit_runs(parcel.execution);
  // The alarm lets the driver fail the execution without waiting for its slow branches. One for
  // each execution is all that its ring has room for.
  if (stops_on_error_ || (!step.reaches_driver && parcel.execution >= alarms_from_)) {
    alarms_from_ = parcel.execution + 1;
    Draft draft = draft_of(failure);
    if (alarm_.prepare(draft, Claim::kError, parcel.execution))
      alarm_.publish(draft, parcel.execution);
  }
  if (stops_on_error_) {
    call(events_.attr("stopped"), nb::int_(parcel.execution));
  } else {
    pass_on(parcel, failure);
  }
}

void Program::pass_on(Parcel& parcel, Register failure) {
  const StepSpec& step = step_of(parcel);
  const auto send_to = [&](std::optional<std::uint32_t> outbox) {
    if (outbox) parcel.outgoing.push_back({&outboxes_[*outbox], draft_of(failure)});
  };
  for (const StepSpec::Result& where : step.results) {
    if (where.target) registers_[*where.target] = failure;
    send_to(where.outbox);
  }
  send_to(step.leaf_outbox);
}

Draft Program::draft_of(const Register& failure) {
  Draft draft;
  alarm_.encode(failure.value, draft);
  draft.flags |= kFailure;
  draft.failed_step = *failure.failed_step;
  return draft;
}

bool Program::prepare(Parcel& parcel) {
  for (auto& [outbox, draft] : parcel.outgoing) {
    const Claim claim = draft.flags & kFailure ? Claim::kError : Claim::kSpare;
    if (outbox->prepare(draft, claim, parcel.execution)) continue;
    const bool is_oldest = parcel.execution <= memory_->region().oldest_execution().load();
    if (!is_oldest || !outbox->prepare(draft, Claim::kOldest, parcel.execution)) return false;
  }
  return true;
}

// Afterwards the parcel no longer depends on the value, whether or not there was memory for it.
void Program::capture(Parcel& parcel) {
  parcel.starving_since = 0;
  try {
    if (is_over(parcel.execution) || prepare(parcel) || has_given_up(parcel)) return;
    for (auto& [outbox, draft] : parcel.outgoing) {
      if (!draft.is_prepared) outbox->snapshot(draft);
    }
  } catch (nb::python_error& error) {
    // Copying from a GPU is where its earlier errors show.
    return fail(parcel, error.value());
  }
  if (&parcel == &parcel_) show(Activity::kAwaitingMemory);
  call(events_.attr("short_of_memory"));
}

// Fails the step if waiting cannot help.
bool Program::has_given_up(Parcel& parcel) {
  std::int64_t needed = 0;
  for (const Parcel::Outgoing& outgoing : parcel.outgoing) needed += outgoing.draft.size();
  if (needed <= memory_->arena().limit()) {
    if (parcel.execution > memory_->region().oldest_execution().load()) return false;
    if (!parcel.starving_since) parcel.starving_since = now();
    const bool is_repeated = parcel.starving_since - gave_up_at_ < kRepeatedMemoryGrace;
    const Nanos grace = is_repeated ? kRepeatedMemoryGrace : kMemoryGrace;
    if (now() - parcel.starving_since < grace) return false;
    gave_up_at_ = now();
  }
  fail(parcel, call(events_.attr("out_of_memory"), nb::int_(step_of(parcel).id), nb::int_(needed)));
  return true;
}

bool Program::send(Parcel& parcel) {
  bool has_failed = false;
  try {
    if (!prepare(parcel) && !(has_failed = has_given_up(parcel))) return false;
  } catch (nb::python_error& error) {
    fail(parcel, error.value()), has_failed = true;
  }
  if (has_failed && !prepare(parcel)) return false;
  for (auto& [outbox, draft] : parcel.outgoing) {
    if (draft.refs) {
      const nb::int_ execution(parcel.execution), edge(outbox->ring_index());
      call(events_.attr("hold_refs"), execution, edge, draft.refs);
    }
    if (!memory_->has_left()) outbox->publish(draft, parcel.execution);
  }
  parcel.outgoing.clear();
  return true;
}

}  // namespace asyncdag
