#include "engine/driver.h"
#include "engine/driver_wait.h"

namespace asyncdag {

namespace {

class Timed {
 public:
  Timed(Recorder& recorder, SpanKind kind, std::uint64_t execution)
      : recorder_(recorder), span_{recorder.is_on() ? now() : 0, 0, execution, 0, kind} {}
  ~Timed() {
    if (!span_.begin || !recorder_.is_on()) return;
    span_.end = now();
    recorder_.add(span_);
  }

 private:
  Recorder& recorder_;
  Span span_;
};

}  // namespace

nb::handle Execution::no_value;

Execution::Execution(std::shared_ptr<Driver> driver, Submission kind, std::size_t input_bytes)
    : driver_(std::move(driver)),
      input_bytes_(input_bytes),
      messages_(driver_->spec_.sinks),
      is_barrier_if_dropped_(kind == Submission::kBarrierIfDropped),
      is_stream_(kind == Submission::kStream) {}

Execution::~Execution() {
  if (!index_) return;
  // Nobody could give its producers credit any more.
  if (is_stream_) close(nb::none());
  if (!driver_->is_finished(*index_)) {
    driver_->in_flight(*index_).execution = nullptr;
    if (is_barrier_if_dropped_) driver_->barrier_ = std::max(driver_->barrier_, *index_ + 1);
  }
  if (!driver_->holders_of_refs_.empty()) driver_->holders_of_refs_.erase(*index_);
  if (!first_failure_) return;
  report_if_unseen(*first_failure_);
  if (!driver_->spec_.has_independent_outputs) return;
  for (const auto& message : messages_) {
    if (message && message->is_failure() && !(message->envelope.flags & kSkipped))
      report_if_unseen(*message);
  }
}

void Execution::report_if_unseen(const Received& message) {
  if (std::ranges::count(failed_steps_seen_, message.envelope.failed_step)) return;
  failed_steps_seen_.push_back(message.envelope.failed_step);
  const nb::error_scope error_in_flight;
  try {
    call(driver_->events_.attr("log_unretrieved"), nb::int_(*index_), driver_->describe(message));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("logging an exception that nobody retrieved");
  }
}

const Received* Execution::message_for(int output) const {
  const auto& own = messages_[driver_->spec_.outputs.at(output)];
  if (driver_->spec_.has_independent_outputs) {
    if (own) return &*own;
    return abandoned_with_ && driver_->spec_.stops_on_error ? first_failure_.get() : nullptr;
  }
  if (first_failure_) return first_failure_.get();
  return is_complete_ ? &*own : nullptr;
}

bool Execution::is_settled(int output) const {
  if (abandoned_with_ || is_complete_) return true;
  if (output != kAllOutputs) return message_for(output);
  for (std::size_t each = 0; each < driver_->spec_.outputs.size(); ++each) {
    if (!message_for(each)) return false;
  }
  return true;
}

int Execution::deciding(int output) const {
  if (output != kAllOutputs) return output;
  const int last = driver_->spec_.outputs.size() - 1;
  for (output = 0; output < last && message_for(output) && !message_for(output)->is_failure();)
    ++output;
  return output;
}

bool Execution::is_done(int output) {
  return is_settled(output) || (driver_->drain(), is_settled(output));
}

bool Execution::wait(int output, std::optional<double> timeout) {
  is_barrier_if_dropped_ = false;
  if (is_settled(output)) return true;
  const Timed timed(driver_->recorder_, SpanKind::kWait, index());
  return driver_->wait([&] { return is_settled(output); }, timeout);
}

nb::object Execution::get(int output, std::optional<double> timeout) {
  if (!wait(output, timeout)) return nb::borrow(no_value);
  driver_->mark_fetched(index() + 1);
  return value(output);
}

bool Execution::is_done_within_turn(int output) {
  return linger_until([&] { return is_done(output); });
}

nb::object Execution::take_within_turn(int output) {
  return is_done_within_turn(output) ? value(output) : nb::borrow(no_value);
}

bool Execution::cancel(nb::handle error) {
  if (driver_->spec_.is_ordered || is_done(kAllOutputs) || !driver_->is_open()) return false;
  return mark_cancelled(error), true;
}

void Execution::mark_cancelled(nb::handle error) {
  abandoned_with_ = nb::borrow(error);
  is_barrier_if_dropped_ = false, is_cancelled_ = true;
  Driver::InFlight& entry = driver_->in_flight(index());
  entry.execution = nullptr, entry.has_failed = true;
  ++driver_->cancelled_, ++driver_->progress_;
  driver_->connection_->memory->region().add_mark(Region::cancelled_mark(index()));
  driver_->connection_->doorbells.ring_all();
  driver_->note_change(index());
}

bool Execution::give_up_output() {
  std::size_t settled = 0;
  for (std::size_t each = 0; each < driver_->spec_.outputs.size(); ++each)
    settled += is_settled(each);
  return ++outputs_given_up_ + settled >= driver_->spec_.outputs.size();
}

nb::object Execution::value(int output) const {
  const Received* message = message_for(deciding(output));
  if (!message || message->is_failure()) return nb::borrow(no_value);
  const Timed timed(driver_->recorder_, SpanKind::kDecode, index());
  if (output != kAllOutputs) return value_of(output);
  nb::list values;
  for (std::size_t each = 0; each < driver_->spec_.outputs.size(); ++each)
    values.append(value_of(each));
  return values;
}

nb::object Execution::failure(int output) {
  const Received* message = message_for(deciding(output));
  if (!message) return abandoned_with_ ? abandoned_with_ : nb::none();
  if (!message->is_failure()) return nb::none();
  if (!std::ranges::count(failed_steps_seen_, message->envelope.failed_step)) {
    failed_steps_seen_.push_back(message->envelope.failed_step);
  }
  return driver_->describe(*message);
}

}  // namespace asyncdag
