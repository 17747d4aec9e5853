// How a program runs the steps that read or make streams.
//
// Each item is an output of its own, and takes the same way as any other. One more output ends the
// stream, and that is the step's one message for the execution.
#include "engine/program.h"
#include "engine/turn.h"

namespace asyncdag {

void Program::add_flow(Step& step) {
  step.flow = streaming_steps_.size();
  streaming_steps_.push_back(steps_.size() - 1);
  for (const auto& [inbox, target, credit] : step.streams->inputs) {
    step.credit_outputs.emplace_back(memory_->region(), doorbells_, credit.ring, credit.readers);
    --only_frame_.missing.back();
  }
  for (const std::uint32_t ring : step.streams->credits)
    step.credits.push_back(memory_->region().ring(ring));
  if (const auto& receipt = step.streams->receipt)
    step.receipt.emplace(memory_->region(), doorbells_, receipt->ring, receipt->readers);
  Flow& flow = only_frame_.flows.emplace_back();
  flow.inputs.resize(step.credit_outputs.size());
  flow.credit.reset(step.credits.size());
}

void Program::reset_flows(Frame& frame) {
  std::uint64_t& finished = finished_[memory_->region().place_of(frame.execution)];
  finished = std::max(finished, frame.execution + 1);
  // Assigning keeps the room that the flows had.
  frame.flows = only_frame_.flows;
}

void Program::take_stream_messages(std::size_t index) {
  Step& step = steps_[index];
  for (std::size_t input = 0; input < step.streams->inputs.size(); ++input) {
    const std::uint32_t inbox = step.streams->inputs[input].inbox;
    while (inboxes_[inbox].has_message()) {
      Received message = inboxes_[inbox].take();
      const Slot::Envelope envelope = message.envelope;
      Frame& frame = frame_of(envelope.execution);
      Intake<Received>& items = frame.flows[step.flow].inputs[input];
      if (envelope.flags & kItem) {
        items.add(std::move(message), envelope.credit);
      } else {
        items.end(), frame.messages[inbox] = std::move(message);
      }
      tend(frame, index);
    }
  }
  for (std::size_t reader = 0; reader < step.credits.size(); ++reader) {
    for (Ring& ring = step.credits[reader]; ring.has_message(); ring.pop()) {
      const Slot::Envelope& envelope = ring.next().envelope;
      // STREAM-3: credit may come after the end, and a stop may come before the beginning.
      if (finished_[memory_->region().place_of(envelope.execution)] > envelope.execution) continue;
      Frame& frame = frame_of(envelope.execution);
      frame.flows[step.flow].credit.take_back(reader, envelope);
      tend(frame, index);
    }
  }
}

// For a step that runs for each item, once its other arguments are there.
void Program::begin_items(Frame& frame, std::size_t index) {
  Step& step = steps_[index];
  Flow& flow = frame.flows[step.flow];
  ++step.unfinished;
  flow.makes_items = true;
  for (const std::uint32_t read : step.reads) {
    const auto receive = std::ranges::find(step.receives, read, &StepSpec::Receive::target);
    const bool is_stream =
        std::ranges::count(step.streams->inputs, read, &StepSpec::Stream::target);
    if (receive != step.receives.end() ? frame.messages[receive->inbox]->is_failure()
                                       : !is_stream && frame.registers[read].failure) {
      flow.cut = 0;
    }
  }
  tend(frame, index);
}

// Follows every change of a flow. It runs no Python, so any thread may call it at any point.
void Program::tend(Frame& frame, std::size_t index) {
  Step& step = steps_[index];
  Flow& flow = frame.flows[step.flow];
  const bool is_idle = flow.makes_items && !flow.is_busy();
  if (flow.cut > flow.sent && (!flow.credit.is_wanted() || is_cancelled(frame.execution))) {
    flow.cut = flow.sent;
    has_calls_to_cancel_ |= flow.is_busy();
  } else if (is_idle && !flow.generator && !flow.is_cut() &&
             (!step.streams->is_per_item ||
              std::ranges::any_of(flow.inputs, &Intake<Received>::is_exhausted))) {
    flow.cut = flow.sent;
  }
  for (std::size_t input = 0; input < flow.inputs.size(); ++input) {
    if (flow.is_cut()) flow.inputs[input].stop();
    if (flow.is_starved && step.streams->reads_ahead) flow.inputs[input].pay_ahead();
    if (!memory_->has_left())
      flow.inputs[input].return_credit(step.credit_outputs[input], frame.execution);
  }
  for (nb::object& waiter : flow.waiters) waiters_.push_back(std::move(waiter));
  flow.waiters.clear();
  if (flow.owes_receipt && flow.have_inputs_ended() && !memory_->has_left()) {
    flow.owes_receipt = false;
    step.receipt->publish({.execution = frame.execution}, nullptr, 0);
    drained_.push_back(&frame);
  }
  if (!is_idle || flow.is_queued) return;
  if (calls_possible(step, flow)) {
    flow.is_queued = true;
    if (step.streams->batch_wait) flow.queued_at = now();
    step.turns.push_back(&frame);
  } else if (flow.is_cut() && (step.receipt || flow.have_inputs_ended())) {
    flow.is_queued = true;
    ready_.emplace(frame.execution, index);
  }
}

void Program::tend_all() {
  for (const std::size_t step : streaming_steps_) {
    for (const auto& [execution, frame] : frames_) {
      if (is_cancelled(execution)) tend(*frame, step);
    }
  }
}

// What tend() leaves to the executor, since it runs Python.
void Program::follow_up() {
  for (Frame* frame : std::exchange(drained_, {})) end_step(*frame);
  if (std::exchange(has_calls_to_cancel_, false) && handed_over_)
    call(events_.attr("cancel_calls"));
  while (!waiters_.empty()) {
    for (const nb::object& waiter : std::exchange(waiters_, {})) call(waiter);
  }
}

// A generator that is cut has one call left, which closes it.
std::size_t Program::calls_possible(const Step& step, const Flow& flow) const {
  if (flow.is_cut()) return flow.generator ? 1 : 0;
  std::size_t count = std::clamp<int>(flow.credit.left(), 0, step.streams->batch_size);
  if (flow.generator) return count;
  for (const Intake<Received>& items : flow.inputs) count = std::min(count, items.size());
  return count;
}

bool Program::pick_turn() {
  due_ = kNever;
  // The last turn of a round is that of the calls in `ready_`.
  for (std::size_t tried = 0; tried <= streaming_steps_.size(); ++tried) {
    if (turn_ == streaming_steps_.size()) {
      turn_ = 0;
      if (whole_batches_ || !ready_.empty()) return false;
    } else if (pick_items(streaming_steps_[turn_++])) {
      return true;
    }
  }
  return false;
}

bool Program::pick_items(std::size_t index) {
  Step& step = steps_[index];
  const StepSpec::Streams& spec = *step.streams;
  std::size_t count = 0, flows = 0;
  while (flows < step.turns.size() && count < spec.batch_size) {
    Frame& frame = *step.turns[flows];
    if (const std::size_t calls = calls_possible(step, frame.flows[step.flow])) {
      count += calls, ++flows;
      continue;
    }
    // It was cut while it waited for its turn.
    step.turns.erase(step.turns.begin() + flows);
    frame.flows[step.flow].is_queued = false;
    tend(frame, index);
  }
  if (count == 0 || step.calls_elsewhere >= spec.most_calls) return false;
  if (count < spec.batch_size && spec.batch_wait) {
    const Nanos due = step.turns.front()->flows[step.flow].queued_at + spec.batch_wait;
    if (due > now()) return due_ = std::min(due_, due), false;
  }
  for (count = 0; flows > 0; --flows, step.turns.pop_front()) {
    Frame& frame = *step.turns.front();
    Flow& flow = frame.flows[step.flow];
    flow.is_queued = false;
    for (std::size_t calls = calls_possible(step, flow); calls && count < spec.batch_size;
         --calls) {
      count++ ? void(call_.outputs.emplace_back(index, frame)) : choose(index, frame);
      call_.outputs.back().item = flow.begun++;
    }
  }
  return true;
}

// Returns false for an item that has been cut since it was picked.
bool Program::load_streams(StepOutput& output, Flow& flow) {
  const Step& step = step_of(output);
  for (std::size_t input = 0; input < flow.inputs.size(); ++input) {
    const StepSpec::Stream& stream = step.streams->inputs[input];
    Register& target = output.frame->registers[stream.target];
    if (!step.streams->is_per_item) {
      target = {call(events_.attr("iterate"), nb::int_(output.execution),
                     nb::int_(output.step_index), nb::int_(input))};
    } else if (!output.item) {
      const std::optional<Received>& end = output.frame->messages[stream.inbox];
      target = end && end->is_failure() ? load(*end, false) : Register{nb::none()};
    } else if (flow.is_cut()) {
      return false;
    } else {
      const Received item = flow.inputs[input].take();
      if (!memory_->has_left())
        flow.inputs[input].return_credit(steps_[output.step_index].credit_outputs[input],
                                         output.execution);
      target = load(item, true);
    }
  }
  return true;
}

void Program::begin_generator(Call& call, nb::handle result) {
  StepOutput& output = call.outputs[0];
  Flow& flow = *flow_of(output);
  flow.makes_items = true;
  if (!output.item) output.item = flow.begun++;
  if (result.attr("is_handed_over").is(Py_True)) {
    call.is_generator = true;
    return hand_over(call, result);
  }
  flow.generator = result.attr("generator");
}

void Program::run_generator(Flow& flow) {
  StepOutput& output = call_.outputs[0];
  if (!call_.is_in_method) begin_method(step_of(output));
  try {
    switch_to_graph();
    nb::object item;
    if (flow.is_cut()) {
      call(flow.generator.attr("close"));
    } else {
      item = nb::steal(or_rest_at_exit([&] { return PyIter_Next(flow.generator.ptr()); }));
      if (!item && PyErr_Occurred()) throw nb::python_error();
    }
    end_method(call_);
    item ? pack(output, std::move(item)) : void(flow.generator.reset());
  } catch (nb::python_error& error) {
    flow.generator.reset();
    take_error(call_, error.value());
  }
  capture(output);
}

// Their `finally` blocks are the actor's code, so they run under its lock.
void Program::close_generators() {
  std::vector<nb::object> generators;
  for (const auto& [execution, frame] : frames_) {
    for (Flow& flow : frame->flows) {
      if (flow.generator) generators.push_back(std::move(flow.generator));
    }
  }
  if (generators.empty()) return;
  const HeldLock held(lock_ && lock_->acquire([] { return false; }) ? lock_.get() : nullptr);
  generators.clear();
}

// The call's own output stands for the item after the last, and so for the generator's end.
bool Program::send_item(Call& call, nb::object value, bool is_on_loop) {
  StepOutput& end = call.outputs[0];
  Flow& flow = *flow_of(end);
  end_span(call, true);
  StepOutput output(end.step_index, *end.frame);
  output.item = (*end.item)++, ++flow.begun;
  if (is_over()) return false;
  pack(output, std::move(value));
  capture(output);
  send_or_park(output);
  call.began = step_of(end).busy.begin();
  if (is_timed()) call.began = now();
  if (flow.sent != *end.item) return bell_.ring(), false;
  return flow.credit.left() > 0 && !flow.is_cut() &&
         !(is_on_loop && Turn::of_this_thread().is_over(now()));
}

bool Program::has_credit(Call& call, nb::object waiter) {
  if (is_over()) return true;
  take_messages();
  Flow& flow = *flow_of(call.outputs[0]);
  if (flow.is_cut() || (flow.credit.left() > 0 && flow.sent == *call.outputs[0].item)) return true;
  return flow.waiters.push_back(std::move(waiter)), false;
}

nb::object Program::next_item(std::uint64_t execution, std::size_t index, std::size_t input,
                              nb::handle waiter) {
  const auto entry = frames_.find(execution);
  if (entry == frames_.end() || is_over()) return nb::bool_(true);
  Frame& frame = *entry->second;
  Flow& flow = frame.flows[steps_[index].flow];
  Intake<Received>& items = flow.inputs[input];
  if (items.is_empty()) take_messages();
  if (flow.is_cut()) return nb::bool_(true);
  if (items.is_exhausted()) {
    const Received& end = *frame.messages[steps_[index].streams->inputs[input].inbox];
    return end.is_failure() ? nb::cast(end, nb::rv_policy::copy) : nb::none();
  }
  flow.is_starved = items.is_empty() || !flow.waiters.empty();
  if (items.is_empty()) {
    std::vector<nb::object> others = std::exchange(flow.waiters, {});
    tend(frame, index);
    (flow.waiters = std::move(others)).push_back(nb::borrow(waiter));
    return nb::bool_(false);
  }
  Received item = items.take();
  items.return_credit(steps_[index].credit_outputs[input], execution);
  return nb::cast(std::move(item));
}

}  // namespace asyncdag
