// How the driver takes the items of an output that is a stream.
#include "engine/driver.h"
#include "engine/driver_wait.h"

namespace asyncdag {
namespace {

struct Counted {
  explicit Counted(int& count) : count(++count) {}
  ~Counted() { --count; }
  int& count;
};

}  // namespace

void Driver::deliver_item(Received message, std::size_t sink, Execution* execution) {
  const Slot::Envelope envelope = message.envelope;
  ++items_;
  if (!execution) {
    return connection_->credits[sink]->publish(
        {.execution = envelope.execution, .credit = envelope.credit}, nullptr, 0);
  }
  if (envelope.flags & kHasRefs) holders_of_refs_[envelope.execution] = execution;
  if (execution->items_.empty()) execution->items_.resize(spec_.sinks);
  Intake<Received>& items = execution->items_[sink];
  items.add(std::move(message), envelope.credit);
  if (!execution->is_stream_) return items.pay_ahead(), execution->return_credit(sink);
  if (items.size() == 1) ++progress_, note_change(envelope.execution);
}

bool Driver::has_decoded_taken_items(std::uint64_t index) const {
  const auto holder = holders_of_refs_.find(index);
  return holder == holders_of_refs_.end() ||
         (holder->second->is_stream_ && holder->second->decoding_threads_ == 0);
}

void Execution::return_credit(std::size_t sink) {
  if (!driver_->is_finished(index()) && !messages_[sink] && driver_->is_open())
    items_[sink].return_credit(*driver_->connection_->credits[sink], index());
}

nb::object Execution::value_of(int output) const {
  const std::uint32_t sink = driver_->spec_.outputs[output];
  if (!std::ranges::count(driver_->spec_.streams, sink)) return decode(*message_for(output));
  nb::list values;
  for (std::size_t i = 0; !items_.empty() && i < items_[sink].size(); ++i)
    values.append(decode(items_[sink][i]));
  return values;
}

bool Execution::has_item() const {
  const auto is_empty = [&](std::uint32_t sink) { return items_[sink].is_empty(); };
  return !items_.empty() && std::ranges::none_of(driver_->spec_.outputs, is_empty);
}

// For a stream that has no item. A failure in a stream counts only once it has come this far.
bool Execution::has_ended() const {
  if (abandoned_with_ || is_complete_) return true;
  if (!first_failure_ || driver_->spec_.has_independent_outputs) return false;
  return !(first_failure_->envelope.flags & kInStream) ||
         std::ranges::any_of(driver_->spec_.outputs, [&](std::uint32_t sink) {
           return messages_[sink] && (items_.empty() || items_[sink].is_empty());
         });
}

bool Execution::has_item_or_end() {
  return has_item() || (driver_->drain(), has_item() || has_ended());
}

nb::object Execution::take_item(int output) {
  if (!has_item()) return nb::borrow(no_value);
  const auto& outputs = driver_->spec_.outputs;
  // The sinks of the outputs come first. All are taken before any Python runs.
  std::vector<Received> others;
  Received first = items_[0].take();
  const std::size_t sinks = output == kAllOutputs ? std::ranges::max(outputs) + 1 : 1;
  for (std::size_t sink = 1; sink < sinks; ++sink) others.push_back(items_[sink].take());
  const Counted decoding(decoding_threads_);
  for (std::size_t sink = 0; sink < sinks; ++sink) return_credit(sink);
  try {
    if (output != kAllOutputs) return decode(first);
    nb::list values;
    for (const std::uint32_t sink : outputs) values.append(decode(sink ? others[sink - 1] : first));
    return values;
  } catch (nb::python_error& error) {
    if (error.matches(PyExc_Exception)) throw;
    // Ctrl-C loses no item.
    items_[0].put_back(std::move(first));
    for (std::size_t sink = 1; sink < sinks; ++sink) items_[sink].put_back(others[sink - 1]);
    throw;
  }
}

nb::object Execution::next_item(int output, std::optional<double> timeout) {
  if (!has_item()) driver_->wait([&] { return has_item() || has_ended(); }, timeout);
  return take_item(output);
}

// Items that have arrived need no turn, since the credit bounds them.
nb::object Execution::next_item_within_turn(int output) {
  if (!has_item()) linger_until([&] { return has_item_or_end(); });
  return take_item(output);
}

void Execution::close(nb::handle error) {
  for (Intake<Received>& items : items_) items.stop();
  if (!is_cancelled_ && !driver_->is_finished(index()) && driver_->is_open()) mark_cancelled(error);
}

}  // namespace asyncdag
