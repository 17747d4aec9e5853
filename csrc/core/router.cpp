#include "core/router.h"

#include "core/watching.h"

namespace asyncdag {

Router::Router(int file, int budget_file, Shape shape, RouterSpec spec, const Eventfds& eventfds)
    : spec_(std::move(spec)),
      region_(file, budget_file, shape),
      doorbells_(region_, eventfds),
      bell_(doorbells_.of(spec_.process)),
      requests_(region_.places()),
      balancer_(spec_.batch_size, spec_.batch_wait) {
  for (const std::uint32_t ring : spec_.inputs) inputs_.push_back(region_.ring(ring));
  for (const auto& each : spec_.outputs)
    outputs_.emplace_back(region_, doorbells_, each.ring, each.readers);
  for (const auto& each : spec_.alarm)
    alarm_.emplace_back(region_, doorbells_, each.ring, each.readers);
  counts_.bytes.resize(outputs_.size());
  for (const std::uint32_t ring : spec_.credits) credits_.push_back(region_.ring(ring));
  if (spec_.receipt)
    receipt_.emplace(region_, doorbells_, spec_.receipt->ring, spec_.receipt->readers);
  streams_.resize(inputs_.size());
  for (const auto& [input, credit] : spec_.streams) {
    streams_[input] = credit_outputs_.size();
    credit_outputs_.emplace_back(region_, doorbells_, credit.ring, credit.readers);
  }
}

Nanos Router::route() {
  const std::lock_guard lock(mutex_);
  if (region_.run_limit() == 0) return kNever;
  for (auto& [id, replica] : replicas_) take_results(id, replica);
  take_inputs();
  if (spec_.has_streams) take_credit();
  const std::uint64_t cancellations = region_.cancellations();
  if (std::exchange(cancellations_seen_, cancellations) != cancellations) drop_cancelled();
  tend_touched();
  const Nanos due = dispatch();
  tend_touched();
  return due;
}

Router::Message Router::take(Ring& ring) {
  auto message = std::make_unique<RawMessage>(region_.arena(), ring.next());
  return ring.pop(), std::move(message);
}

void Router::take_inputs() {
  for (std::size_t input = 0; input < inputs_.size(); ++input) {
    while (inputs_[input].has_message()) {
      Message message = take(inputs_[input]);
      if (spec_.has_streams) {
        relay_input(input, std::move(message));
        continue;
      }
      Request& request = requests_[region_.place_of(message->envelope.execution)];
      request.execution = message->envelope.execution;
      request.inputs.resize(inputs_.size());
      request.inputs[input] = std::move(message);
      // ROUTE-1: even a failure waits for the other inputs, or its execution could finish while
      // one of them is still on its way.
      if (++request.arrived == inputs_.size()) on_complete(request);
    }
  }
}

void Router::on_complete(Request& request) {
  if (pass_on_failure(request)) return;
  spec_.condition.empty() ? enqueue(request) : choose_branch(request);
}

// Returns false if none of the inputs that have arrived has failed or skips the step.
bool Router::pass_on_failure(Request& request) {
  for (const Message& input : request.inputs) {
    if (input && input->has_failed()) return fail(request, *input), true;
  }
  const auto is_skipped = [&](std::uint32_t input) {
    return request.inputs[input] && request.inputs[input]->is_skipped();
  };
  // If the condition itself was skipped, the cancellation may not have reached this host yet.
  if (std::ranges::none_of(spec_.needed, is_skipped) && !region_.is_cancelled(request.execution) &&
      (spec_.condition.empty() || !std::ranges::all_of(spec_.condition, is_skipped))) {
    return false;
  }
  return publish_failure(request, kSkipped), true;
}

void Router::enqueue(Request& request) {
  request.retries_left = spec_.retries;
  request.queued_at = now();
  balancer_.push(&request, request.queued_at);
}

void Router::choose_branch(Request& request) {
  const std::size_t branch = request.inputs[spec_.condition[0]]->is_skipped();
  for (std::size_t output = 0; output < outputs_.size(); ++output) {
    send_output(output, *request.inputs[spec_.outputs[output].branches[branch]],
                output + 1 == outputs_.size());
  }
  ++counts_.requests;
  forget(request);
}

void Router::take_results(std::uint32_t id, Replica& replica) {
  // ROUTE-2: a replica may die between two outputs of one execution, so all go on or none does.
  while (std::ranges::all_of(replica.outputs, &Ring::has_message)) {
    Request& request = requests_[region_.place_of(replica.outputs[0].next().envelope.execution)];
    if (spec_.has_streams) {
      relay_result(id, replica, request);
      continue;
    }
    release(id, replica, request);
    forget(request);
    for (std::size_t output = 0; output < outputs_.size(); ++output) {
      const Message result = take(replica.outputs[output]);
      if (result->has_failed() && output == 0 && !alarm_.empty())
        pass_on(*result, alarm_[0], false);
      send_output(output, *result, true);
    }
  }
}

void Router::release(std::uint32_t id, Replica& replica, Request& request) {
  counts_.latencies.add(request.queued_at, now());
  replica.held.erase(request.execution);
  const auto call = replica.unanswered.find(request.call);
  if (--call->second == 0)
    replica.unanswered.erase(call), balancer_.set_calls(id, replica.unanswered.size());
}

void Router::drop_cancelled() {
  std::erase_if(balancer_.backlog, [&](const auto& waiting) {
    return region_.is_cancelled(waiting.request->execution) &&
           (fail(*waiting.request, kSkipped), true);
  });
  for (Request& request : spec_.has_streams ? std::span(requests_) : std::span<Request>()) {
    if (request.relay && region_.is_cancelled(request.execution)) touch(request);
  }
  // The driver cannot ring these, since they joined after it did.
  for (const auto& [id, replica] : replicas_) replica.doorbells->of(id).ring();
}

Nanos Router::dispatch() {
  while (!balancer_.backlog.empty()) {
    const auto replica = balancer_.least_busy([](std::uint32_t) { return true; });
    if (!replica && (expects_replicas_ || balancer_.has_replicas())) return kNever;
    if (replica && spec_.batch_wait && balancer_.due() > now()) return balancer_.due();
    batch_.clear();
    balancer_.peek_batch(batch_, [&](Request* request) {
      // ROUTE-3: with no replica to come, waiting would never end.
      if (replica && !region_.is_cancelled(request->execution)) return true;
      return fail(*request, replica ? kSkipped : kNoReplica), false;
    });
    if (!batch_.empty()) send_call(*replica);
  }
  return kNever;
}

void Router::send_call(std::uint32_t id) {
  Replica& replica = replicas_.at(id);
  replica.unanswered[++counts_.calls] = batch_.size();
  balancer_.set_calls(id, replica.unanswered.size());
  balancer_.pop(batch_.size());
  counts_.requests += batch_.size();
  for (Request* request : batch_) {
    request->call = counts_.calls;
    replica.held[request->execution] = request;
    if (request->relay) request->relay->replica = id, touch(*request);
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (streams_[input]) continue;
      pass_on(*request->inputs[input], replica.inputs[input], request->retries_left == 0,
              request == batch_.back() ? kEndsBatch : 0);
    }
    if (recorder_.is_on() && request->queued_at >= recorder_.started())
      recorder_.add({request->queued_at, now(), request->execution, spec_.step, SpanKind::kQueued});
  }
}

void Router::pass_on(RawMessage& message, Publisher& to, bool is_last_use,
                     std::uint16_t more_flags) {
  for (const BlockId block : message.blocks) to.lease_to_readers(block);
  // The router lets go first, so that a single reader finds itself the only holder.
  if (is_last_use) message.let_go();
  Slot::Envelope envelope = message.envelope;
  envelope.flags |= more_flags;
  to.publish(envelope, message.slot_body, envelope.size);
}

void Router::send_output(std::size_t output, RawMessage& message, bool is_last_use) {
  counts_.bytes[output] += message.body().size();
  for (const BufferEntry& buffer : message.buffers) counts_.bytes[output] += buffer.size;
  pass_on(message, outputs_[output], is_last_use);
}

void Router::fail(Request& request, RawMessage& failure) {
  for (Publisher& output : outputs_) pass_on(failure, output, false);
  forget(request);
}

void Router::fail(Request& request, MessageFlag reason) {
  if (!request.relay) return publish_failure(request, reason);
  request.relay->reason = reason == kSkipped ? reason : reason | kInStream;
  request.relay->phase = Relay::Phase::kEnding;
  touch(request);
}

void Router::publish_failure(Request& request, std::uint16_t reason) {
  const Slot::Envelope envelope{request.execution, spec_.step, 0, 0,
                                static_cast<std::uint16_t>(kFailure | reason)};
  if (reason != kSkipped && !alarm_.empty()) alarm_[0].publish(envelope, "", 0);
  for (Publisher& output : outputs_) output.publish(envelope, "", 0);
  counts_.skips += reason == kSkipped;
  if (reason == kSkipped && recorder_.is_on())
    recorder_.add({now(), now(), request.execution, spec_.step, SpanKind::kSkip});
  forget(request);
}

void Router::forget(Request& request) {
  if (request.relay && request.relay->phase != Relay::Phase::kOver) return;
  request.inputs.clear();
  request.arrived = 0;
}

void Router::add(std::uint32_t id, int eventfd, std::uint32_t ring, std::uint32_t most_calls) {
  const std::lock_guard lock(mutex_);
  Replica replica{std::make_unique<Doorbells>(region_, Eventfds{{id, eventfd}})};
  while (replica.inputs.size() < inputs_.size())
    replica.inputs.push_back({region_, *replica.doorbells, ring++, {id}});
  if (spec_.makes_items)
    replica.credit.emplace(region_, *replica.doorbells, ring++, std::vector{id});
  while (replica.outputs.size() < outputs_.size()) replica.outputs.push_back(region_.ring(ring++));
  while (replica.credits.size() < spec_.streams.size())
    replica.credits.push_back(region_.ring(ring++));
  replicas_.emplace(id, std::move(replica));
  balancer_.add(id, most_calls);
  bell_.ring();
}

std::size_t Router::drain(std::uint32_t id) {
  {
    const std::lock_guard lock(mutex_);
    balancer_.remove(id);
  }
  bell_.ring();
  return held_by(id);
}

void Router::drop(std::uint32_t id, bool has_died) {
  const std::lock_guard lock(mutex_);
  auto entry = replicas_.extract(id);
  if (!entry) return;
  Replica& replica = entry.mapped();
  balancer_.remove(id);
  counts_.lost_replicas += has_died;
  take_results(id, replica);
  for (Ring& output : replica.outputs) {
    while (output.has_message()) take(output);
  }
  // ROUTE-4: nobody else knows of these executions, and they would never finish.
  for (auto held = replica.held.rbegin(); held != replica.held.rend(); ++held) {
    Request& request = *held->second;
    if (request.relay) request.relay->replica.reset();
    if (request.retries_left == 0 || (request.relay && !prepare_retry(request))) {
      fail(request, kReplicaDied);
    } else {
      --request.retries_left, ++counts_.retries;
      balancer_.push_again(&request);
    }
  }
  // A writer that was killed may have left this thread asleep (WAKE-4).
  bell_.ring_regardless();
}

void Router::reclaim(std::uint32_t id, std::uint32_t ring) {
  const std::lock_guard lock(mutex_);
  region_.arena().release_all_in(region_.ledger_of(id));
  const std::size_t credits = spec_.makes_items + spec_.streams.size();
  for (std::size_t i = 0; i < inputs_.size() + outputs_.size() + credits; ++i)
    region_.ring(ring + i).empty();
  region_.status(id).has_left.store(true);
}

void Router::expect_replicas(bool is_expected) {
  const std::lock_guard lock(mutex_);
  expects_replicas_ = is_expected;
  bell_.ring();
}

Router::Counts Router::counts() {
  const std::lock_guard lock(mutex_);
  counts_.queued = balancer_.backlog.size();
  return counts_;
}

std::size_t Router::held_by(std::uint32_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = replicas_.find(id);
  return found == replicas_.end() ? 0 : found->second.held.size();
}

void Router::start_recording(std::size_t spans) {
  const std::lock_guard lock(mutex_);
  recorder_.start(spans);
}

std::pair<std::vector<Span>, std::uint64_t> Router::stop_recording() {
  const std::lock_guard lock(mutex_);
  return recorder_.stop();
}

void serve_routers(const std::vector<Router*>& routers, const std::atomic<bool>& is_stopped) {
  std::vector<Watched> watched(routers.size());
  for (;;) {
    for (std::size_t i = 0; i < routers.size(); ++i)
      watched[i] = {routers[i]->bell(), routers[i]->bell().count()};
    if (is_stopped) return;
    Nanos due = kNever;
    for (Router* router : routers) due = std::min(due, router->route());
    wait_for_ring(watched,
                  due == kNever ? kLongestSleep : std::clamp<Nanos>(due - now(), 0, kLongestSleep));
  }
}

}  // namespace asyncdag
