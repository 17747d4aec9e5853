#include "engine/driver.h"

#include "engine/driver_wait.h"
#include "engine/turn.h"

namespace asyncdag {

Driver::Connection::Connection(std::shared_ptr<Memory> shared, const Eventfds& eventfds,
                               const ConnectionSpec& spec)
    : memory(std::move(shared)),
      doorbells(memory->region(), eventfds),
      bell(doorbells.of(memory->process())) {
  for (const OutboxSpec& outbox : spec.inputs) inputs.emplace_back(*memory, doorbells, outbox);
  for (const std::uint32_t ring : spec.sinks) sinks.emplace_back(*memory, ring);
  for (const std::uint32_t ring : spec.alarms) alarms.emplace_back(*memory, ring);
  for (const auto& each : spec.credits) {
    credits.emplace_back();
    if (each) credits.back().emplace(memory->region(), doorbells, each->ring, each->readers);
  }
}

Driver::Driver(DriverSpec spec, nb::object events)
    : spec_(std::move(spec)),
      events_(std::move(events)),
      window_(2 * std::bit_ceil(spec_.window)),
      changed_(window_.size()) {}

void Driver::connect(std::shared_ptr<Memory> memory, const Eventfds& eventfds,
                     const ConnectionSpec& spec) {
  auto connection = std::make_shared<Connection>(std::move(memory), eventfds, spec);
  wanted_ = std::max(wanted_, retired_);
  connection->memory->region().oldest_execution().store(retired_);
  ++progress_;
  if (const auto old = std::exchange(connection_, std::move(connection)))
    old->bell.ring_regardless();
}

void Driver::halt() {
  if (!connection_ || connection_->memory->has_left()) return;
  connection_->memory->region().limit_runs(0);
  connection_->doorbells.ring_all_regardless();
}

void Driver::abandon(std::uint64_t first, nb::handle error) {
  // A writer that was killed may have published without ringing.
  take_everything();
  for (InFlight& entry : window_) {
    if (entry.missing == 0 || entry.index < first) continue;
    if (entry.execution) entry.execution->abandoned_with_ = nb::borrow(error);
    failed_ += !std::exchange(entry.has_failed, true);
    finish(entry);
    note_change(entry.index);
  }
  retire();
  wake();
}

void Driver::wake() {
  ++progress_;
  if (connection_) connection_->bell.ring_regardless();
}

void Driver::disconnect() {
  wake();
  connection_.reset();
}

bool Driver::is_open() const {
  return connection_ && !connection_->memory->has_left() &&
         !connection_->memory->region().is_limited();
}

std::uint64_t Driver::room() const {
  if (!is_open() || pauses_) return 0;
  return spec_.window - (spec_.is_ordered ? submitted_ - retired_ : unfinished_);
}

bool Driver::takes_as_they_are(nb::tuple args, nb::dict kwargs) const {
  bool fit = args.size() >= spec_.fewest_positional && args.size() < spec_.too_many_positional &&
             (spec_.takes_other_keywords || kwargs.size() == 0);
  for (const auto& input : spec_.inputs) {
    if (nb::isinstance<nb::str>(input.selector)) fit &= kwargs.contains(input.selector);
  }
  return fit;
}

nb::object Driver::new_execution(Submission kind, std::size_t input_bytes) {
  nb::object handle = nb::inst_alloc(nb::type<Execution>());
  std::construct_at(nb::inst_ptr<Execution>(handle), shared_from_this(), kind, input_bytes);
  nb::inst_mark_ready(handle);
  return handle;
}

// An execution that takes long keeps its place, so later ones leave out the indexes of that place.
std::uint64_t Driver::next_index() {
  while (in_flight(submitted_).missing > 0) ++submitted_;
  return submitted_;
}

std::uint64_t Driver::admit(nb::handle handle, Nanos began) {
  Execution* execution = nb::inst_ptr<Execution>(handle);
  execution->index_ = next_index();
  in_flight(submitted_) = {execution, spec_.sinks, false, began, submitted_};
  ++executions_, ++unfinished_;
  return submitted_++;
}

nb::object Driver::submit_in_vain() {
  const nb::object handle = new_execution(Submission::kPlain, 0);
  if (is_open() || (spec_.is_ordered ? submitted_ - retired_ : unfinished_) == spec_.window)
    return nb::int_(0);
  return admit(handle, now()), handle;
}

void Driver::want(std::uint64_t index) {
  const bool was_behind = wanted_ < retired_;
  wanted_ = std::max(wanted_, index);
  if (was_behind) show_oldest();
}

// An execution that nobody waits for would fill the memory with a result that nobody reads yet.
void Driver::show_oldest() {
  if (!connection_ || connection_->memory->has_left()) return;
  connection_->memory->region().oldest_execution().store(std::min(retired_, wanted_),
                                                         std::memory_order_relaxed);
}

nb::object Driver::submit(nb::tuple args, nb::dict kwargs, Submission kind) {
  const nb::object selected =
      takes_as_they_are(args, kwargs) ? nb::object() : call(events_.attr("select"), args, kwargs);
  const bool is_ahead = kind == Submission::kAhead;
  if (!is_ahead) want(submitted_);
  drain();
  // Gateways take the oldest execution to be within one window of the newest.
  if (room() == 0 || (spec_.is_ordered && submitted_ >= wanted_ + spec_.window)) return nb::int_(0);

  const Nanos began = now();
  const std::shared_ptr<Connection> connection = connection_;
  std::vector<Encoded> messages(spec_.inputs.size());
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < messages.size(); ++i) {
    const DriverSpec::Input& input = spec_.inputs[i];
    const nb::object value = input.selector.is_none()                 ? input.constant
                             : PyCallable_Check(input.selector.ptr()) ? call(input.selector)
                             : selected ? nb::object(selected[input.selector])
                             : nb::isinstance<nb::str>(input.selector)
                                 ? nb::object(kwargs[input.selector])
                                 : nb::object(args[nb::cast<std::size_t>(input.selector)]);
    if (!input.truth) {
      connection->inputs[i].encode(value, messages[i]);
    } else if (static_cast<bool>(nb::bool_(value)) == *input.truth) {
      connection->inputs[i].encode(nb::none(), messages[i]);
    } else {
      messages[i].flags = kFailure | kSkipped;
    }
    bytes += messages[i].size();
  }
  for (std::size_t i = 0; i < messages.size(); ++i) {
    Outbox& outbox = connection->inputs[i];
    const Priority priority = unfinished_ == 0 && !is_ahead ? Priority::kOldest : Priority::kSpare;
    if (outbox.prepare(messages[i], priority, submitted_)) continue;
    // An unordered graph may never be idle, and this input would never fit in the spare half.
    const bool is_huge = !spec_.is_ordered && !is_ahead &&
                         4 * static_cast<std::int64_t>(bytes) > connection->memory->arena().limit();
    if (!is_huge || !outbox.prepare(messages[i], Priority::kOldest, kNewestExecution))
      return nb::int_(bytes);
  }
  const nb::object handle = new_execution(kind, bytes);

  // Other threads may have run since the first look. From here to the last publish, none can.
  if (connection != connection_ || room() == 0) return nb::int_(0);
  const std::uint64_t index = admit(handle, began);
  if (!is_ahead) want(submitted_);
  if (!connection->first_submit_time) connection->first_submit_time = began;
  for (std::size_t i = 0; i < messages.size(); ++i)
    connection->inputs[i].publish(messages[i], index);
  if (recorder_.is_on()) recorder_.add({began, now(), index, 0, SpanKind::kSubmit});

  // No Python may run until all are held, since it would raise a Ctrl-C that has come meanwhile.
  bool has_refs = false;
  for (std::size_t i = 0; i < messages.size(); ++i) {
    if (!messages[i].refs) continue;
    has_refs = true;
    const std::uint32_t edge = connection->inputs[i].edge();
    call(events_.attr("held_refs").attr("append"), nb::make_tuple(index, edge, messages[i].refs));
  }
  if (has_refs) call(events_.attr("new_refs").attr("notify"));
  return handle;
}

bool Driver::drain() {
  if (!connection_ || connection_->bell.count() == connection_->drained_at) return false;
  take_everything();
  return true;
}

void Driver::take_everything() {
  if (!connection_) return;
  connection_->drained_at = connection_->bell.count();
  if (connection_->memory->has_left()) return;
  for (std::size_t sink = 0; sink < connection_->sinks.size(); ++sink) {
    for (Inbox& inbox = connection_->sinks[sink]; inbox.has_message();) deliver(inbox.take(), sink);
  }
  // After the sinks, so that an execution never retires with its alarm still in the ring.
  for (Inbox& inbox : connection_->alarms) {
    while (inbox.has_message()) deliver(inbox.take(), std::nullopt);
  }
  retire();
}

void Driver::deliver(Received message, std::optional<std::size_t> sink) {
  const std::uint64_t index = message.envelope.execution;
  if (is_finished(index)) return;
  InFlight& entry = in_flight(index);
  Execution* execution = entry.execution;
  if (message.envelope.flags & kItem) return deliver_item(std::move(message), *sink, execution);
  note_change(index);
  if (message.is_failure() && !(message.envelope.flags & kSkipped) &&
      !std::exchange(entry.has_failed, true)) {
    ++progress_;
    ++failed_;
    if (spec_.stops_on_error && !first_failure_) first_failure_ = message;
    if (execution) {
      execution->first_failure_ = std::make_unique<Received>(message);
    } else {
      unread_failures_.push_back(message);
    }
  }
  if (!sink) return;
  if (--entry.missing == 0) {
    finish(entry);
    const Nanos time = now();
    latencies_.add(entry.submit_time, time);
    if (connection_) connection_->last_result_time = time;
    if (recorder_.is_on()) recorder_.add({time, time + 1, index, 0, SpanKind::kResult});
  }
  if (spec_.has_independent_outputs || (execution && execution->is_stream_)) ++progress_;
  if (!execution) return;
  if (message.envelope.flags & kHasRefs) holders_of_refs_[index] = execution;
  execution->messages_[*sink] = std::move(message);
  execution->is_complete_ = entry.missing == 0;
}

nb::object Driver::changed_since(std::uint64_t seen) const {
  if (changes_ - seen > changed_.size()) return nb::none();
  // Making the list may run the garbage collector, and so other threads.
  std::vector<std::uint64_t> indexes;
  for (; seen < changes_; ++seen) indexes.push_back(changed_[seen & (changed_.size() - 1)]);
  nb::list list;
  for (const std::uint64_t index : indexes) list.append(index);
  return list;
}

void Driver::finish(InFlight& entry) {
  entry.missing = 0;
  --unfinished_;
  if (spec_.is_ordered) return;
  ++progress_;
  if (is_open()) connection_->memory->region().add_mark(Region::finished_mark(entry.index));
}

nb::object Driver::describe(const Received& failure) const {
  const Slot::Envelope& envelope = failure.envelope;
  if (!(envelope.flags & kWithoutBody)) return decode(failure);
  return call(events_.attr("describe_loss"), nb::int_(envelope.failed_step),
              nb::bool_(envelope.flags & kReplicaDied));
}

void Driver::retire() {
  const std::uint64_t before = retired_;
  if (submitted_ - retired_ > window_.size() && is_finished(retired_)) {
    // Any number of executions may have overtaken the one that has just finished.
    retired_ = submitted_;
    for (const InFlight& entry : window_) {
      if (entry.missing > 0) retired_ = std::min(retired_, entry.index);
    }
  }
  while (retired_ < submitted_ && is_finished(retired_)) ++retired_;
  if (retired_ == before) return;
  ++progress_;
  show_oldest();
}

bool Driver::wait_for_progress(std::uint64_t seen, std::optional<double> timeout) {
  return wait([&] { return progress_ != seen; }, timeout);
}

bool Driver::linger_or_arm(std::uint64_t seen, const std::vector<Driver*>& others,
                           bool is_on_loop) {
  std::vector<std::pair<std::shared_ptr<Connection>, std::uint32_t>> elsewhere;
  for (const Driver* other : others) {
    if (other->connection_)
      elsewhere.emplace_back(other->connection_, other->connection_->drained_at);
  }
  const auto has_rung_elsewhere = [&] {
    return std::ranges::any_of(
        elsewhere, [](const auto& each) { return each.first->bell.count() != each.second; });
  };
  const Nanos began = is_on_loop ? Turn::of_this_thread().start_of_wait() : now();
  while (drain(), progress_ == seen && !has_rung_elsewhere()) {
    if (!connection_) return false;
    const std::shared_ptr<Connection> connection = connection_;
    const std::uint32_t rings = connection->drained_at;
    const auto has_rung = [&] { return connection->bell.count() != rings || has_rung_elsewhere(); };
    if (!Turn::of_this_thread().linger(has_rung, began)) return connection->bell.arm() != rings;
  }
  return true;
}

bool Driver::await_expected() {
  const std::shared_ptr<Connection> connection = connection_;
  if (!connection) return false;
  const std::uint32_t seen = connection->drained_at;
  return Turn::of_this_thread().await_expected([&] { return connection->bell.count() != seen; });
}

nb::dict Driver::bytes_sent() const {
  nb::dict edges;
  if (const std::shared_ptr<Connection> connection = connection_) {
    for (const Outbox& outbox : connection->inputs)
      edges[nb::int_(outbox.edge())] = outbox.bytes_sent();
  }
  return edges;
}

void Driver::keep_with(std::uint64_t index, nb::handle refs) {
  if (const auto holder = holders_of_refs_.find(index); holder != holders_of_refs_.end()) {
    holder->second->kept_refs_.push_back(nb::borrow(refs));
  }
}

void Driver::report_unread_failures() {
  for (const Received& message : std::exchange(unread_failures_, {})) {
    call(events_.attr("log_unretrieved"), nb::int_(message.envelope.execution), describe(message));
  }
}

}  // namespace asyncdag
