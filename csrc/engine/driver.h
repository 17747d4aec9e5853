// The compiling process's end of a graph: it submits executions and collects their outputs.
//
// READER: drain() is the graph's only reader. It is atomic (GIL-1), so the GIL is the reader's
// lock: whichever thread calls it empties every ring into the executions that the messages belong
// to. Values are decoded later, by whoever asks for them.
#pragma once

#include <optional>

#include "core/credit.h"
#include "core/latencies.h"
#include "core/measures.h"
#include "engine/channel.h"

namespace asyncdag {

struct DriverSpec {
  struct Input {
    nb::object selector;  // The key of an Argument, a function to call, or None for `constant`.
    nb::object constant;
    std::optional<bool> truth;  // As in StepSpec::Result.
    SPEC_FIELDS(selector, constant, truth)
  };

  std::vector<Input> inputs;
  // Any other number of positional arguments goes to `events.select`.
  std::size_t fewest_positional, too_many_positional;
  bool takes_other_keywords;
  std::size_t sinks;                   // How many outputs and leaves report to the driver.
  std::vector<std::uint32_t> outputs;  // For each output, its place among the sinks.
  std::uint32_t window;
  bool is_ordered, has_independent_outputs, stops_on_error;
  std::vector<std::uint32_t> streams;  // The sinks whose value is the list of their items.
  SPEC_FIELDS(inputs, fewest_positional, too_many_positional, takes_other_keywords, sinks, outputs,
              window, is_ordered, has_independent_outputs, stops_on_error, streams)
};

enum class Submission {
  kPlain,
  kBarrierIfDropped,
  // Nobody waits for it yet, so it takes only spare memory until want() says otherwise.
  kAhead,
  // Its items are read one by one, and earn their credit only then.
  kStream,
};

struct ConnectionSpec {
  std::vector<OutboxSpec> inputs;
  std::vector<std::uint32_t> sinks, alarms;
  std::vector<std::optional<PublisherSpec>> credits;  // For each sink.
  SPEC_FIELDS(inputs, sinks, alarms, credits)
};

class Execution;

class Driver : public std::enable_shared_from_this<Driver> {
 public:
  // `events` is a DriverEvents (ray_asyncdag/driver/live/events.py).
  Driver(DriverSpec spec, nb::object events);

  void connect(std::shared_ptr<Memory> memory, const Eventfds& eventfds,
               const ConnectionSpec& spec);
  // These three are for the Lifecycle (ray_asyncdag/driver/live/lifecycle.py) alone to call.
  // Lets no further step start, and wakes every process.
  void halt();
  // Ends the unfinished executions from `first` on with `error`.
  void abandon(std::uint64_t first, nb::handle error);
  void disconnect();
  // Counts as progress, and so ends every wait for that.
  void wake();

  // Returns an Execution, or else an int: the bytes that did not fit, or 0 if there is no room.
  // It happens wholly or not at all.
  nb::object submit(nb::tuple args, nb::dict kwargs, Submission kind);
  // For a halted graph: an Execution that never starts and waits to be abandoned, or 0.
  nb::object submit_in_vain();
  // Somebody waits for this execution, and so for all earlier ones.
  void want(std::uint64_t index);

  // While there is any pause, there is no room.
  void add_pauses(int count) { pauses_ += count, wake(); }

  // Returns whether there was news.
  bool drain();
  // Waits until progress() differs from `seen`, and returns whether it does.
  bool wait_for_progress(std::uint64_t seen, std::optional<double> timeout);
  // For event loops: waits briefly for progress() to differ from `seen`. After false, the next
  // message makes the eventfd readable. News for one of `others` ends the wait too.
  bool linger_or_arm(std::uint64_t seen, const std::vector<Driver*>& others, bool is_on_loop);
  // For an event loop that its alarm has woken. Returns whether a message came.
  bool await_expected();

  // Changes whenever an output settles, room opens or the connection changes.
  std::uint64_t progress() const { return progress_; }
  // The executions that have had news since changes() was `seen`, or None if any may have.
  nb::object changed_since(std::uint64_t seen) const;
  std::uint64_t changes() const { return changes_; }
  std::uint64_t items() const { return items_; }
  // The next execution's index is at least this. An unordered graph leaves some indexes out.
  std::uint64_t submitted() const { return submitted_; }
  std::uint64_t executions() const { return executions_; }
  std::uint64_t unfinished() const { return unfinished_; }
  std::uint64_t cancelled() const { return cancelled_; }
  bool is_finished(std::uint64_t index) {
    return in_flight(index).index != index || in_flight(index).missing == 0;
  }
  // Executions below this index have left every ring.
  std::uint64_t retired() const { return retired_; }
  std::uint64_t room() const;
  bool is_open() const;
  // One more than the last execution whose refs were all dropped unread while it ran.
  std::uint64_t barrier() const { return barrier_; }
  // The executions below this index count as read.
  std::uint64_t fetched() const { return fetched_; }
  void mark_fetched(std::uint64_t count) { fetched_ = std::max(fetched_, count); }

  // Keeps `refs` alive for as long as that execution's outputs can be decoded.
  void keep_with(std::uint64_t index, nb::handle refs);
  // False if items with refs may be undecoded although their credit has gone back.
  bool has_decoded_taken_items(std::uint64_t index) const;
  void report_unread_failures();
  // With `stops_on_error`, the description of the first exception that arrived, or None.
  nb::object first_failure() const {
    return first_failure_ ? describe(*first_failure_) : nb::none();
  }

  Recorder& recorder() { return recorder_; }
  std::uint64_t failed() const { return failed_; }
  bool is_failed_or_over(std::uint64_t index) {
    return is_finished(index) || in_flight(index).has_failed;
  }
  const Latencies& latencies() const { return latencies_; }
  // From the session's first submit to its last result, or to now while an execution is in flight.
  Nanos time_in_use() const {
    if (!connection_ || !connection_->first_submit_time) return 0;
    const bool is_idle = unfinished_ == 0 && connection_->last_result_time;
    return (is_idle ? connection_->last_result_time : now()) - connection_->first_submit_time;
  }
  nb::dict bytes_sent() const;

 private:
  friend class Execution;

  struct Connection {
    Connection(std::shared_ptr<Memory> memory, const Eventfds&, const ConnectionSpec&);
    std::shared_ptr<Memory> memory;
    Doorbells doorbells;
    Doorbell bell;
    std::vector<Outbox> inputs;
    std::vector<Inbox> sinks, alarms;
    std::vector<std::optional<Publisher>> credits;
    std::uint32_t drained_at = 0;
    Nanos first_submit_time = 0, last_result_time = 0;
  };
  struct InFlight {
    Execution* execution;  // Null once nobody can ask for it.
    std::size_t missing;
    bool has_failed;
    Nanos submit_time = 0;
    std::uint64_t index = UINT64_MAX;
  };

  InFlight& in_flight(std::uint64_t index) { return window_[index & (window_.size() - 1)]; }
  bool takes_as_they_are(nb::tuple args, nb::dict kwargs) const;
  nb::object new_execution(Submission kind, std::size_t input_bytes);
  std::uint64_t admit(nb::handle execution, Nanos began);
  std::uint64_t next_index();
  void finish(InFlight& entry);
  nb::object describe(const Received& failure) const;
  void show_oldest();
  void take_everything();
  void deliver(Received message, std::optional<std::size_t> sink);
  void deliver_item(Received message, std::size_t sink, Execution* execution);
  void note_change(std::uint64_t index) { changed_[changes_++ & (changed_.size() - 1)] = index; }
  void retire();
  template <typename Done>
  bool wait(Done done, std::optional<double> timeout);

  const DriverSpec spec_;
  nb::object events_;
  std::shared_ptr<Connection> connection_;
  std::vector<InFlight> window_;
  std::uint64_t submitted_ = 0, retired_ = 0, fetched_ = 0, barrier_ = 0, progress_ = 0;
  std::vector<std::uint64_t> changed_;  // A circle.
  std::uint64_t wanted_ = 0, changes_ = 0, items_ = 0;
  std::uint64_t executions_ = 0, unfinished_ = 0, failed_ = 0, cancelled_ = 0;
  int pauses_ = 0;
  Latencies latencies_;
  Recorder recorder_;
  std::unordered_map<std::uint64_t, Execution*> holders_of_refs_;
  std::vector<Received> unread_failures_;
  std::optional<Received> first_failure_;
};

// Holds new executions back until it is ended or dropped, so that Ctrl-C cannot leave it in place.
class Pause {
 public:
  explicit Pause(std::shared_ptr<Driver> driver) : driver_(std::move(driver)) {
    driver_->add_pauses(1);
  }
  Pause(const Pause&) = delete;
  ~Pause() { end(); }
  void end() {
    if (const auto driver = std::exchange(driver_, nullptr)) driver->add_pauses(-1);
  }

 private:
  std::shared_ptr<Driver> driver_;
};

// One run of the graph, shared by the refs or futures of its outputs.
class Execution {
 public:
  // What get() and take_within_turn() return in place of a value.
  static nb::handle no_value;
  // In place of an output's position, this stands for the list of them all.
  static constexpr int kAllOutputs = -1;

  Execution(std::shared_ptr<Driver> driver, Submission kind, std::size_t input_bytes);
  Execution(const Execution&) = delete;
  ~Execution();

  std::uint64_t index() const { return *index_; }
  std::size_t input_bytes() const { return input_bytes_; }

  // Drains first if need be.
  bool is_done(int output);
  bool wait(int output, std::optional<double> timeout);
  // No value means that it timed out or failed.
  nb::object get(int output, std::optional<double> timeout);
  // Blocks an event loop's thread only for as long as the turn allows.
  bool is_done_within_turn(int output);
  // No value means that the coroutine has to suspend, or that the output failed.
  nb::object take_within_turn(int output);

  // In an unordered graph, ends it with `error` and skips its calls. False if it is too late.
  bool cancel(nb::handle error);
  bool is_cancelled() const { return is_cancelled_; }
  bool has_failed() const { return first_failure_ || (abandoned_with_ && !is_cancelled_); }
  // Says that nobody wants one more of its outputs, and returns whether that was the last.
  bool give_up_output();

  // For an output that is done. No value means that it failed.
  nb::object value(int output) const;
  // These are for Submission::kStream. With several outputs, an item is the list of theirs.
  // Whether there is an item, or none will come. Drains first if need be.
  bool has_item_or_end();
  // No value means the end, a failure or a timeout.
  nb::object next_item(int output, std::optional<double> timeout);
  // No value may also mean that the coroutine has to suspend.
  nb::object next_item_within_turn(int output);
  bool has_run_out() const { return !has_item() && has_ended(); }
  bool has_had_items() const { return !items_.empty(); }
  // Like cancel(), but also drops the items, and ends what still runs after a failure.
  void close(nb::handle error);

  // The exception that abandoned it, the description of a method's exception, or None.
  nb::object failure(int output);

 private:
  friend class Driver;

  bool is_settled(int output) const;
  const Received* message_for(int output) const;
  // For kAllOutputs, the first output that has no value, or else the last.
  int deciding(int output) const;
  void report_if_unseen(const Received& message);
  template <typename Done>
  bool linger_until(Done done);
  nb::object value_of(int output) const;
  void mark_cancelled(nb::handle error);
  bool has_item() const;
  bool has_ended() const;
  nb::object take_item(int output);
  void return_credit(std::size_t sink);

  std::shared_ptr<Driver> driver_;
  std::optional<std::uint64_t> index_;
  std::size_t input_bytes_;
  std::vector<std::optional<Received>> messages_;
  std::vector<Intake<Received>> items_;  // By sink, from the first item on.
  std::unique_ptr<Received> first_failure_;
  nb::object abandoned_with_;
  std::vector<nb::object> kept_refs_;
  std::vector<std::uint32_t> failed_steps_seen_;
  std::size_t outputs_given_up_ = 0;
  int decoding_threads_ = 0;
  bool is_complete_ = false, is_cancelled_ = false;
  bool is_barrier_if_dropped_, is_stream_;
};

}  // namespace asyncdag
