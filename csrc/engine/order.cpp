// The two policies by which a program picks its next call.
#include "engine/program.h"

namespace asyncdag {

void Program::choose(std::size_t step, Frame& frame) {
  // Reusing the output keeps the room that its messages had.
  if (call_.outputs.size() != 1) call_.outputs.clear(), call_.outputs.emplace_back(step, frame);
  StepOutput& output = call_.outputs[0];
  output.step_index = step, output.execution = frame.execution, output.frame = &frame;
  output.needs_call = true, output.item.reset();
}

// Each ring is in execution order here, so a step takes its messages only when it needs them.
bool Program::pick_in_order() {
  if (is_next_under_way_) return false;
  for (const StepSpec::Receive& receive : steps_[next_step_].receives) {
    std::optional<Received>& message = only_frame_.messages[receive.inbox];
    if (message) continue;
    if (!inboxes_[receive.inbox].has_message()) return false;
    message = inboxes_[receive.inbox].take();
  }
  choose(next_step_, only_frame_);
  return is_next_under_way_ = true;
}

void Program::move_on() {
  is_next_under_way_ = false;
  if (++next_step_ < steps_.size()) return;
  next_step_ = 0;
  only_frame_.execution = ++next_execution_;
}

void Program::take_messages() {
  for (std::size_t inbox = 0; inbox < inboxes_.size(); ++inbox) {
    while (inbox_targets_[inbox] && inboxes_[inbox].has_message()) {
      Received message = inboxes_[inbox].take();
      Frame& frame = frame_of(message.envelope.execution);
      frame.messages[inbox] = std::move(message);
      on_filled(frame, *inbox_targets_[inbox]);
    }
  }
  for (const std::size_t step : streaming_steps_) take_stream_messages(step);
  const std::uint64_t cancellations = memory_->region().cancellations();
  if (std::exchange(cancellations_seen_, cancellations) == cancellations) return;
  has_calls_to_cancel_ = true;
  tend_all();
}

bool Program::pick_ready() {
  if (!streaming_steps_.empty() && pick_turn()) return true;
  if (whole_batches_) {
    --whole_batches_;
    call_.outputs.clear();
    for (bool is_last = false; !is_last; batched_.pop_front()) {
      is_last = batched_.front()->messages[0]->envelope.flags & kEndsBatch;
      call_.outputs.emplace_back(0, *batched_.front());
    }
    return true;
  }
  if (ready_.empty()) return false;
  const auto [execution, step] = ready_.top();
  ready_.pop();
  choose(step, *frames_.at(execution));
  return true;
}

Frame& Program::frame_of(std::uint64_t execution) {
  std::unique_ptr<Frame>& frame = frames_[execution];
  if (frame) return *frame;
  if (spare_frames_.empty()) spare_frames_.push_back(std::make_unique<Frame>(only_frame_));
  frame = std::move(spare_frames_.back());
  spare_frames_.pop_back();
  frame->execution = execution;
  frame->missing = only_frame_.missing;
  frame->steps_left = steps_.size();
  for (const std::size_t step : streaming_steps_) {
    if (frame->missing[step] == 0) begin_items(*frame, step);
  }
  return *frame;
}

void Program::on_filled(Frame& frame, std::uint32_t target) {
  for (const std::size_t step : readers_[target]) {
    if (--frame.missing[step] > 0) continue;
    if (steps_[step].streams && steps_[step].streams->is_per_item) {
      begin_items(frame, step);
      continue;
    }
    ++steps_[step].unfinished;
    if (steps_[step].is_batched) {
      batched_.push_back(&frame);
      whole_batches_ += (frame.messages[0]->envelope.flags & kEndsBatch) != 0;
    } else {
      ready_.emplace(frame.execution, step);
    }
  }
}

// The output follows later, and an ordered program goes on meanwhile unless it needs the value.
void Program::on_handed_over(const StepOutput& output) {
  const bool is_current = is_next_under_way_ && Job(output.execution, output.step_index) ==
                                                    Job(next_execution_, next_step_);
  if (is_current && !step_of(output).is_read_here) move_on();
}

void Program::on_sent(const StepOutput& output) {
  Step& step = step_of(output);
  if (is_ordered_) {
    ++step.next_to_send;
    if (is_next_under_way_ && output.execution == next_execution_ &&
        output.step_index == next_step_)
      move_on();
    return;
  }
  Frame& frame = *output.frame;
  if (output.item) return ++flow_of(output)->sent, tend(frame, output.step_index);
  --step.unfinished;
  for (const StepSpec::Result& where : step.results) {
    if (where.target) on_filled(frame, *where.target);
  }
  if (!step.receipt) return end_step(frame);
  Flow& flow = *flow_of(output);
  flow.cut = 0, flow.owes_receipt = true;
  tend(frame, output.step_index);
}

void Program::end_step(Frame& frame) {
  if (--frame.steps_left > 0) return;
  // Dropping a value may run Python, so the frame is out of everybody's reach by then.
  const auto entry = frames_.find(frame.execution);
  std::unique_ptr<Frame> finished = std::move(entry.value());
  frames_.erase_fast(entry);
  if (!frame.flows.empty()) reset_flows(frame);
  for (std::size_t index = constants_; index < frame.registers.size(); ++index)
    frame.registers[index] = {};
  for (std::optional<Received>& message : frame.messages) message.reset();
  spare_frames_.push_back(std::move(finished));
}

}  // namespace asyncdag
