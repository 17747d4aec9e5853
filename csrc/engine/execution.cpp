#include "engine/driver.h"
#include "engine/driver_wait.h"
#include "engine/turn.h"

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

Execution::Execution(std::shared_ptr<Driver> driver, bool is_barrier_if_dropped,
                     std::size_t input_bytes)
    : driver_(std::move(driver)),
      input_bytes_(input_bytes),
      messages_(driver_->spec_.sinks),
      is_barrier_if_dropped_(is_barrier_if_dropped) {}

Execution::~Execution() {
  if (!index_) return;
  if (*index_ >= driver_->retired_) {
    driver_->in_flight(*index_).execution = nullptr;
    if (is_barrier_if_dropped_) driver_->barrier_ = std::max(driver_->barrier_, *index_ + 1);
  }
  if (!driver_->holders_of_refs_.empty()) driver_->holders_of_refs_.erase(*index_);
  if (!first_failure_) return;
  report_if_unseen(*first_failure_);
  if (!driver_->spec_.has_independent_outputs) return;
  for (const auto& message : messages_) {
    if (message && message->is_failure()) report_if_unseen(*message);
  }
}

void Execution::report_if_unseen(const Received& message) {
  if (std::ranges::count(failed_steps_seen_, message.envelope.failed_step)) return;
  failed_steps_seen_.push_back(message.envelope.failed_step);
  const nb::error_scope error_in_flight;
  try {
    call(driver_->events_.attr("log_unretrieved"), nb::int_(*index_), decode(message));
  } catch (nb::python_error& error) {
    error.discard_as_unraisable("logging an exception that nobody retrieved");
  }
}

const Received* Execution::message_for(std::size_t output) const {
  const auto& own = messages_[driver_->spec_.outputs.at(output)];
  if (driver_->spec_.has_independent_outputs) {
    if (own) return &*own;
    return abandoned_with_ && driver_->spec_.stops_on_error ? first_failure_.get() : nullptr;
  }
  if (first_failure_) return first_failure_.get();
  return is_complete_ ? &*own : nullptr;
}

bool Execution::is_settled(std::size_t output) const {
  return abandoned_with_ || message_for(output);
}

bool Execution::is_done(std::size_t output) {
  return is_settled(output) || (driver_->drain(), is_settled(output));
}

bool Execution::wait(std::size_t output, std::optional<double> timeout) {
  is_barrier_if_dropped_ = false;
  if (is_settled(output)) return true;
  const Timed timed(driver_->recorder_, SpanKind::kWait, index());
  return driver_->wait([&] { return is_settled(output); }, timeout);
}

nb::object Execution::get(std::size_t output, std::optional<double> timeout) {
  if (!wait(output, timeout) || is_forfeit()) return nb::borrow(no_value);
  driver_->mark_fetched(index() + 1);
  return value(output);
}

nb::object Execution::take_within_turn(std::size_t output) {
  Turn& turn = Turn::of_this_thread();
  turn.note_await();
  const Nanos began = now();
  if (turn.is_over(began)) return nb::borrow(no_value);
  while (!is_done(output)) {
    const std::shared_ptr<Driver::Connection> connection = driver_->connection_;
    const std::uint32_t seen = connection->drained_at;
    if (!turn.linger([&] { return connection->bell.count() != seen; }, began)) break;
  }
  return value(output);
}

nb::object Execution::value(std::size_t output) const {
  const Received* message = message_for(output);
  if (!message || message->is_failure()) return nb::borrow(no_value);
  const Timed timed(driver_->recorder_, SpanKind::kDecode, index());
  return decode(*message);
}

nb::object Execution::failure(std::size_t output) {
  const Received* message = message_for(output);
  if (!message) return abandoned_with_ ? abandoned_with_ : nb::none();
  if (!message->is_failure()) return nb::none();
  if (!std::ranges::count(failed_steps_seen_, message->envelope.failed_step)) {
    failed_steps_seen_.push_back(message->envelope.failed_step);
  }
  return decode(*message);
}

}  // namespace asyncdag
