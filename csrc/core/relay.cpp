// How a router passes streams on. It has credit of its own with each neighbour and each replica, so
// a replica's death leaves no neighbour waiting.
#include "core/router.h"

namespace asyncdag {

// Null for credit that has outlasted its execution.
Router::Request* Router::relayed(std::uint64_t execution) {
  Request& request = requests_[region_.place_of(execution)];
  if (request.relay && request.execution >= execution) {
    const bool is_over =
        request.execution > execution || request.relay->phase == Relay::Phase::kOver;
    return is_over ? nullptr : (touch(request), &request);
  }
  if (!request.relay)
    request.relay = std::make_unique<Relay>(spec_.streams.size(), outputs_.size());
  Relay& relay = *request.relay;
  request.execution = execution;
  request.inputs.resize(inputs_.size());
  for (Relay::Input& input : relay.inputs)
    input.items.reset(), input.replicas_credit.reset(1), input.has_passed_end = false;
  for (Intake<Message>& results : relay.results) results.reset();
  relay.credit.reset(credits_.size());
  relay.phase = Relay::Phase::kGathering;
  relay.reason = 0, relay.has_passed_items = false;
  return touch(request), &request;
}

void Router::touch(Request& request) {
  if (!std::exchange(request.relay->is_touched, true)) touched_.push_back(&request);
}

void Router::relay_input(std::size_t input, Message message) {
  const Slot::Envelope envelope = message->envelope;
  Request& request = *relayed(envelope.execution);
  Intake<Message>* items =
      streams_[input] ? &request.relay->inputs[*streams_[input]].items : nullptr;
  if (envelope.flags & kItem) return items->add(std::move(message), envelope.credit);
  if (items) items->end();
  request.inputs[input] = std::move(message);
  ++request.arrived;
}

void Router::take_credit() {
  for (std::size_t reader = 0; reader < credits_.size(); ++reader) {
    for (Ring& ring = credits_[reader]; ring.has_message(); ring.pop()) {
      const Slot::Envelope& envelope = ring.next().envelope;
      if (Request* request = relayed(envelope.execution))
        request->relay->credit.take_back(reader, envelope);
    }
  }
  for (auto& [id, replica] : replicas_) {
    for (std::size_t stream = 0; stream < replica.credits.size(); ++stream) {
      for (Ring& ring = replica.credits[stream]; ring.has_message(); ring.pop()) {
        const Slot::Envelope& envelope = ring.next().envelope;
        if (!replica.held.contains(envelope.execution)) continue;
        relayed(envelope.execution)->relay->inputs[stream].replicas_credit.take_back(0, envelope);
      }
    }
  }
}

void Router::relay_result(std::uint32_t id, Replica& replica, Request& request) {
  Relay& relay = *request.relay;
  touch(request);
  const Slot::Envelope envelope = replica.outputs[0].next().envelope;
  if (!(envelope.flags & kItem)) {
    release(id, replica, request);
    relay.replica.reset(), relay.phase = Relay::Phase::kEnding;
    for (Ring& output : replica.outputs) relay.ends.push_back(take(output));
    return;
  }
  relay.has_passed_items = true;
  for (std::size_t output = 0; output < outputs_.size(); ++output)
    relay.results[output].add(take(replica.outputs[output]), output ? 0 : envelope.credit);
  for (Relay::Input& input : relay.inputs) {
    if (!input.unanswered.empty()) input.unanswered.pop_front();
  }
}

// Another replica would start a generator again, and repeat or contradict its items.
bool Router::prepare_retry(Request& request) {
  Relay& relay = *request.relay;
  if (relay.has_passed_items && !spec_.answers_each_item) return false;
  for (Relay::Input& input : relay.inputs) {
    for (; !input.unanswered.empty(); input.unanswered.pop_back())
      input.items.put_back(std::move(input.unanswered.back()));
    input.replicas_credit.reset(1), input.has_passed_end = false;
  }
  relay.results[0].change_writer();
  return true;
}

void Router::tend_touched() {
  for (Request* request : touched_) {
    if (request->relay->phase != Relay::Phase::kOver) tend(*request);
    request->relay->is_touched = false;
  }
  touched_.clear();
}

void Router::tend(Request& request) {
  Relay& relay = *request.relay;
  const bool is_wanted = relay.credit.is_wanted() && !region_.is_cancelled(request.execution);
  if (relay.phase == Relay::Phase::kGathering) start(request);
  if (relay.phase == Relay::Phase::kStarted && !spec_.condition.empty()) {
    is_wanted ? choose_items(request) : void(relay.phase = Relay::Phase::kEnding);
  }
  for (Intake<Message>& results : relay.results) {
    if (!is_wanted) results.stop();
  }
  while (!relay.results[0].is_empty() && relay.credit.left() > 0) {
    relay.credit.spend(relay.results[0][0]->envelope.credit);
    for (std::size_t output = 0; output < outputs_.size(); ++output)
      send_output(output, *relay.results[output].take(), true);
  }
  if (relay.replica) feed_replica(request, replicas_.at(*relay.replica));
  for (std::size_t stream = 0; stream < relay.inputs.size(); ++stream) {
    Intake<Message>& items = relay.inputs[stream].items;
    if (!is_wanted || relay.phase >= Relay::Phase::kEnding) items.stop();
    items.return_credit(credit_outputs_[stream], request.execution);
  }
  if (relay.phase == Relay::Phase::kEnding && relay.results[0].is_empty()) end(request);
  if (relay.phase != Relay::Phase::kDraining || request.arrived < inputs_.size()) return;
  if (receipt_) receipt_->publish({.execution = request.execution}, "", 0);  // STREAM-2
  relay.phase = Relay::Phase::kOver;
  forget(request);
}

// Once the inputs that are no streams have arrived.
void Router::start(Request& request) {
  bool can_run = !region_.is_cancelled(request.execution);
  for (std::uint32_t input = 0; input < inputs_.size(); ++input) {
    if (streams_[input]) continue;
    const Message& message = request.inputs[input];
    if (!message) return;
    can_run &= !message->has_failed() &&
               !(message->is_skipped() && std::ranges::count(spec_.needed, input));
  }
  request.relay->phase = can_run ? Relay::Phase::kStarted : Relay::Phase::kEnding;
  if (can_run) spec_.condition.empty() ? enqueue(request) : void(++counts_.requests);
}

void Router::feed_replica(Request& request, Replica& replica) {
  Relay& relay = *request.relay;
  const bool keeps_items = request.retries_left && spec_.answers_each_item;
  for (std::size_t stream = 0; stream < relay.inputs.size(); ++stream) {
    Relay::Input& input = relay.inputs[stream];
    const std::uint32_t index = spec_.streams[stream].input;
    if (!input.replicas_credit.is_wanted()) input.items.stop(), request.retries_left = 0;
    while (!input.items.is_empty() && input.replicas_credit.left() > 0) {
      Message item = input.items.take();
      input.replicas_credit.spend(item->envelope.credit);
      pass_on(*item, replica.inputs[index], !keeps_items);
      if (keeps_items) input.unanswered.push_back(std::move(item));
      relay.has_passed_items = true;
    }
    const bool is_over = input.items.is_exhausted() || !input.replicas_credit.is_wanted();
    if (!is_over || std::exchange(input.has_passed_end, true)) continue;
    request.inputs[index] ? pass_on(*request.inputs[index], replica.inputs[index], false)
                          : replica.inputs[index].publish({.execution = request.execution}, "", 0);
  }
  if (replica.credit) relay.results[0].return_credit(*replica.credit, request.execution);
}

// If the condition is a stream, each item has its own branch. Otherwise all have the same.
void Router::choose_items(Request& request) {
  Relay& relay = *request.relay;
  const auto items_of = [&](std::uint32_t input) { return &relay.inputs[*streams_[input]].items; };
  const auto current = [&](std::uint32_t input) -> RawMessage& {
    return streams_[input] ? *(*items_of(input))[0] : *request.inputs[input];
  };
  const auto is_skipped = [&](std::uint32_t input) { return current(input).is_skipped(); };
  const bool is_fixed = !streams_[spec_.condition[0]];
  std::vector<Intake<Message>*> used;
  for (const auto& stream : spec_.streams) {
    const auto is_chosen = [&](const RouterSpec::Output& output) {
      return output.branches[is_skipped(spec_.condition[0])] == stream.input;
    };
    const bool is_used = !is_fixed || std::ranges::count(spec_.needed, stream.input) ||
                         std::ranges::any_of(spec_.outputs, is_chosen);
    is_used ? used.push_back(items_of(stream.input)) : items_of(stream.input)->stop();
  }
  while (relay.credit.left() > 0 && std::ranges::none_of(used, &Intake<Message>::is_empty)) {
    const bool has_no_branch = std::ranges::any_of(spec_.needed, is_skipped) ||
                               std::ranges::all_of(spec_.condition, is_skipped);
    const std::size_t branch = is_skipped(spec_.condition[0]);
    if (used.empty()) {
      // A branch that is no stream stands for one item.
      relay.phase = Relay::Phase::kEnding;
      if (has_no_branch ||
          std::ranges::count(spec_.empty_branches, spec_.outputs[0].branches[branch]))
        return;
    }
    std::uint8_t cost = 1;
    for (Intake<Message>* items : used) cost = std::max<int>(cost, (*items)[0]->envelope.credit);
    relay.credit.spend(cost);
    for (std::size_t output = 0; output < outputs_.size(); ++output) {
      if (has_no_branch) {
        outputs_[output].publish({request.execution, 0, cost, 0, kItem | kFailure | kSkipped}, "",
                                 0);
        continue;
      }
      RawMessage& item = current(spec_.outputs[output].branches[branch]);
      item.envelope.flags |= kItem, item.envelope.credit = cost;
      send_output(output, item, false);
    }
    if (used.empty()) return;
    for (Intake<Message>* items : used) items->take();
  }
  if (std::ranges::any_of(used, &Intake<Message>::is_exhausted))
    relay.phase = Relay::Phase::kEnding;
}

void Router::end(Request& request) {
  Relay& relay = *request.relay;
  relay.phase = Relay::Phase::kDraining;
  for (Relay::Input& input : relay.inputs) input.unanswered.clear();
  if (relay.reason) return publish_failure(request, relay.reason);
  if (relay.ends.empty() && pass_on_failure(request)) return;
  for (std::size_t output = 0; output < outputs_.size(); ++output) {
    relay.ends.empty() ? outputs_[output].publish({.execution = request.execution}, "", 0)
                       : send_output(output, *relay.ends[output], true);
  }
  relay.ends.clear();
}

}  // namespace asyncdag
