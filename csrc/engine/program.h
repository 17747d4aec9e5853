// Runs one actor's part of a graph.
//
// A program never waits for a channel. It says that it is stuck and its executor waits on the
// doorbell, so one thread or one event loop can serve any number of graphs. order.cpp picks the
// next call, calls.cpp makes it, and outputs.cpp sends what it returns. flows.cpp turns streams
// into such calls.
#pragma once

#include <optional>
#include <queue>

#include "core/credit.h"
#include "core/measures.h"
#include "engine/actor_lock.h"
#include "engine/channel.h"

namespace asyncdag {

// Values live in numbered registers, of which the first hold the constants.
struct StepSpec {
  struct Receive {
    std::uint32_t inbox, target;
    bool is_last_reader;
    bool stays_encoded;  // The step gets a Received, and decodes that itself.
    SPEC_FIELDS(inbox, target, is_last_reader, stays_encoded)
  };
  struct Result {
    std::uint32_t index;
    // If set, the result is None if the value's truth is this, and is otherwise skipped.
    std::optional<bool> truth;
    std::optional<std::uint32_t> target, outbox;
    SPEC_FIELDS(index, truth, target, outbox)
  };

  struct Stream {
    std::uint32_t inbox, target;
    PublisherSpec credit;
    SPEC_FIELDS(inbox, target, credit)
  };
  // For a step that reads or makes a stream. All its streams go through rings.
  struct Streams {
    std::vector<Stream> inputs;
    std::vector<std::uint32_t> credits;  // A ring from each reader of its items.
    std::optional<PublisherSpec> receipt;
    // The method is called for each item. Otherwise it is called once, and gets iterators.
    bool is_per_item;
    // While the method waits for one of its iterators, the others take all that comes.
    bool reads_ahead;
    std::uint32_t batch_size, most_calls;
    Nanos batch_wait;
    SPEC_FIELDS(inputs, credits, receipt, is_per_item, reads_ahead, batch_size, most_calls,
                batch_wait)
  };

  std::uint32_t id, num_returns;
  nb::object function, keyword_names;
  std::vector<Receive> receives;
  // All the registers that must be filled first, those that are passed, and those cleared
  // afterwards.
  std::vector<std::uint32_t> reads, arguments, last_uses;
  std::vector<Result> results;
  std::optional<std::uint32_t> leaf_outbox;
  bool reaches_driver, is_batched;
  // A step that reads what the previous one returned may keep its lock, with no gap between.
  bool takes_lock, leaves_lock_held;
  std::optional<Streams> streams;
  SPEC_FIELDS(id, num_returns, function, keyword_names, receives, reads, arguments, last_uses,
              results, leaf_outbox, reaches_driver, is_batched, takes_lock, leaves_lock_held,
              streams)
};

struct ProgramSpec {
  std::vector<StepSpec> steps;
  std::vector<nb::object> constants;
  std::uint32_t registers;
  std::vector<std::uint32_t> inboxes;
  std::vector<OutboxSpec> outboxes;
  std::vector<OutboxSpec> alarm;  // Empty for a replica, whose router raises the alarm.
  bool is_ordered, stops_on_error;
  // Tuples of the classes whose instances stand for a later result, and for a call yet to be made.
  nb::object deferred_types, pending_types;
  nb::object generator_type;  // Items, in ray_asyncdag/actor/executors/pending.py.
  SPEC_FIELDS(steps, constants, registers, inboxes, outboxes, alarm, is_ordered, stops_on_error,
              deferred_types, pending_types, generator_type)
};

struct Register {
  nb::object value;           // With kFailure, the description of the exception.
  std::uint16_t failure = 0;  // The flags that say why there is no value.
  std::uint32_t failed_step = 0;
};

// One streaming step's part in one execution.
struct Flow {
  static constexpr std::uint64_t kNoCut = UINT64_MAX;

  bool is_cut() const { return cut != kNoCut; }
  bool is_busy() const { return begun != sent; }
  bool have_inputs_ended() const {
    return std::ranges::all_of(inputs, &Intake<Received>::has_ended);
  }

  std::vector<Intake<Received>> inputs;
  Credit credit;
  nb::object generator;             // One that the executor's own thread runs.
  std::vector<nb::object> waiters;  // Each is called once, after the next change.
  // Its items are numbered. None from `cut` on is sent, and `failure` may say why.
  std::uint64_t begun = 0, sent = 0, cut = kNoCut;
  Register failure;
  bool makes_items = false, is_queued = false, owes_receipt = false;
  bool is_starved = false;  // One of its iterators waits for an item.
  Nanos queued_at = 0;
};

// What this actor holds of one execution. An ordered program uses a single one for all.
struct Frame {
  std::uint64_t execution = 0;
  std::vector<Register> registers;
  std::vector<std::optional<Received>> messages;  // By inbox.
  std::vector<std::uint32_t> missing;  // For each step, the reads that are not there yet.
  std::size_t steps_left = 0;
  std::vector<Flow> flows;
};

// All that one step sends for one execution, or for one item of it.
struct StepOutput {
  struct Outgoing {
    Outbox* outbox;
    Encoded encoded;
  };

  StepOutput(std::size_t step, Frame& frame)
      : step_index(step), execution(frame.execution), frame(&frame) {}
  StepOutput(StepOutput&&) = default;
  StepOutput& operator=(StepOutput&&) = default;

  std::size_t size() const {
    std::size_t bytes = 0;
    for (const Outgoing& each : outgoing) bytes += each.encoded.size();
    return bytes;
  }

  std::size_t step_index;
  std::uint64_t execution;
  Frame* frame;
  std::optional<std::uint64_t> item;
  std::vector<Outgoing> outgoing;
  bool needs_call = true;  // False once an input has failed or been skipped.
  Nanos starving_since = 0;
};

// One call of a method, for one execution or for a batch.
struct Call {
  Call() = default;
  Call(Call&&) = default;

  std::vector<std::uint64_t> executions() const {
    std::vector<std::uint64_t> indexes;
    for (const StepOutput& output : outputs) {
      if (output.needs_call) indexes.push_back(output.execution);
    }
    return indexes;
  }

  std::vector<StepOutput> outputs;
  bool is_in_method = false, is_generator = false;
  Nanos began = 0;
};

class Program {
 public:
  enum class State { kRan, kStuck, kShortOfMemory, kSuspended, kOver };

  // `events` is a ProgramEvents (ray_asyncdag/actor/events.py). With `lock` null, steps take no
  // lock.
  Program(std::shared_ptr<Memory> memory, const Eventfds& eventfds, ProgramSpec spec,
          std::uint64_t first_execution, std::shared_ptr<ActorLock> lock, nb::object events);
  Program(const Program&) = delete;

  // Runs until nothing can run, or until other programs should have a turn. After kSuspended, only
  // the end of a call that was handed over can help.
  State advance();

  // HAND-OVER: a coroutine, a call for another thread and a deferred result all go to
  // `events.finish` with their Call. Any thread may then end it. False from begin() means that it
  // need not run.
  bool begin(Call& call);
  void finish(Call& call, nb::object value);
  void finish_with_error(Call& call, nb::handle error);
  bool is_cancelled(const Call& call) const;
  // Sends the outputs that had to wait. False means that memory is still short; call again.
  bool flush();

  // For a generator that was handed over. After false, ask has_credit() before the next item.
  bool send_item(Call& call, nb::object value, bool is_on_loop);
  // Also true once the call is cancelled. After false, the executor calls `waiter` later.
  bool has_credit(Call& call, nb::object waiter);
  // For `iterate`: a Received, None at the end, or True if the call has been given up. After False,
  // the executor calls `waiter` later.
  nb::object next_item(std::uint64_t execution, std::size_t step, std::size_t input,
                       nb::handle waiter);
  // When advance() has work even if no message comes.
  Nanos due() const { return due_; }

  // Ends the program, although the graph goes on.
  void stop() { is_stopped_ = true, interrupt(); }
  bool is_over() const { return is_over(next_execution_); }
  bool is_in_method() const { return call_.is_in_method; }
  // Those of the executor's own call, while it is in its method.
  std::vector<std::uint64_t> running_executions() const { return call_.executions(); }
  bool has_calls_elsewhere() const { return methods_elsewhere_ > 0; }
  const Doorbell& bell() const { return bell_; }

  Recorder& recorder() { return recorder_; }
  // By step: calls, busy time, skips, and the executions that are ready or running. By edge: bytes.
  nb::tuple counts() const;

  // Makes the executor look at its list of programs again.
  void interrupt();
  bool take_interrupt() { return std::exchange(is_interrupted_, false); }

 private:
  struct Step : StepSpec {
    BusyTime busy;
    std::uint64_t skips = 0, unfinished = 0;
    std::uint64_t next_to_send = 0;  // Only in an ordered program.
    Nanos last_finish = 0;
    bool is_read_here = false;
    std::uint32_t calls_elsewhere = 0;
    // With `streams`: its place among a frame's flows, its rings, and the flows that can go on.
    std::size_t flow = 0;
    std::vector<Publisher> credit_outputs;
    std::optional<Publisher> receipt;
    std::vector<Ring> credits;
    std::deque<Frame*> turns;
  };
  // An execution and a step.
  using Job = std::pair<std::uint64_t, std::size_t>;
  // The same, and an item. What ends a stream comes after all its items.
  using Position = std::tuple<std::uint64_t, std::size_t, std::uint64_t>;
  struct Unlock {
    void operator()(ActorLock* lock) const { lock->release(); }
  };
  using HeldLock = std::unique_ptr<ActorLock, Unlock>;

  // program.cpp
  bool is_over(std::uint64_t execution) const;
  bool is_cancelled(std::uint64_t execution) const {
    return memory_->region().is_cancelled(execution);
  }
  Step& step_of(const StepOutput& output) { return steps_[output.step_index]; }
  void show(Activity activity);
  // Ends a span of the executor's own work where the last one ended.
  void mark(SpanKind kind) {
    if (is_timed()) record(kind);
  }
  bool is_timed() const { return recorder_.is_on() || span_listener_; }
  void record(SpanKind kind);
  void record(const StepOutput& output, SpanKind kind, Nanos begin, Nanos end);

  // order.cpp
  bool pick_in_order();
  void take_messages();
  bool pick_ready();
  void choose(std::size_t step, Frame& frame);
  Frame& frame_of(std::uint64_t execution);
  void on_filled(Frame& frame, std::uint32_t target);
  void on_handed_over(const StepOutput& output);
  void on_sent(const StepOutput& output);
  void end_step(Frame& frame);
  void move_on();

  // calls.cpp
  void make_call(HeldLock& held);
  void switch_to_graph();
  void load_arguments(StepOutput& output);
  Register load(const Received& message, bool is_last_use);
  void add_to_columns(const StepOutput& output, std::vector<nb::list>& columns);
  void begin_method(Step& step);
  nb::object call_method(Step& step, const std::vector<nb::list>& columns);
  void drop_arguments(const StepOutput& output);
  void end_method(Call& call);
  void end_span(Call& call, bool was_in_method);
  bool take_result(Call& call, nb::object result);
  void take_error(Call& call, nb::handle error);
  void hand_over(Call& call, nb::handle result);

  // flows.cpp
  Flow* flow_of(const StepOutput& output) const {
    const Step& step = steps_[output.step_index];
    return step.streams ? &output.frame->flows[step.flow] : nullptr;
  }
  void add_flow(Step& step);
  void reset_flows(Frame& frame);
  void take_stream_messages(std::size_t step);
  void begin_items(Frame& frame, std::size_t step);
  void tend(Frame& frame, std::size_t step);
  void tend_all();
  void follow_up();
  std::size_t calls_possible(const Step& step, const Flow& flow) const;
  bool pick_turn();
  bool pick_items(std::size_t step);
  bool load_streams(StepOutput& output, Flow& flow);
  void begin_generator(Call& call, nb::handle result);
  void run_generator(Flow& flow);
  void close_generators();

  // outputs.cpp
  void pack_batch(Call& call, nb::object result);
  void pack(StepOutput& output, nb::object result);
  void store(StepOutput& output, const StepSpec::Result& where, Register value);
  void fail(StepOutput& output, nb::handle error);
  void pass_on(StepOutput& output, Register failure);
  void skip(StepOutput& output);
  bool prepare(StepOutput& output);
  void capture(StepOutput& output);
  bool has_given_up(StepOutput& output);
  bool may_send(const StepOutput& output);
  bool send(StepOutput& output);
  void send_or_park(Call& call);
  void send_or_park(StepOutput& output);

  std::shared_ptr<Memory> memory_;
  Doorbells doorbells_;
  Doorbell bell_;
  std::vector<Step> steps_;
  std::vector<Inbox> inboxes_;
  std::vector<Outbox> outboxes_, alarm_;
  std::shared_ptr<ActorLock> lock_;
  nb::object events_, deferred_types_, pending_types_, generator_type_;
  const bool is_ordered_, stops_on_error_;
  const std::size_t constants_;
  const std::uint64_t number_;

  // The ordered policy runs this step of this execution next, in this frame.
  std::uint64_t next_execution_;
  std::size_t next_step_ = 0;
  bool is_next_under_way_ = false;
  Frame only_frame_;

  // The unordered policy runs the oldest of what is ready. `only_frame_` is the pattern for others.
  tsl::robin_map<std::uint64_t, std::unique_ptr<Frame>> frames_;
  std::vector<std::unique_ptr<Frame>> spare_frames_;
  std::vector<std::optional<std::uint32_t>> inbox_targets_;  // Not for streams.
  std::vector<std::vector<std::size_t>> readers_;  // For each register, the steps that read it.
  std::priority_queue<Job, std::vector<Job>, std::greater<>> ready_;
  // A router has chosen each batch, and its executions become ready one after another.
  std::deque<Frame*> batched_;
  std::size_t whole_batches_ = 0;
  std::uint64_t cancellations_seen_ = 0;
  bool has_calls_to_cancel_ = false;

  // Streams take turns with each other, and with the calls in `ready_`.
  std::vector<std::size_t> streaming_steps_;
  std::size_t turn_ = 0;
  std::vector<std::uint64_t> finished_;  // By place, one more than the execution.
  std::vector<Frame*> drained_;          // Once for each of their steps that has sent its receipt.
  std::vector<nb::object> waiters_;
  Nanos due_ = kNever;

  Call call_;  // The executor's own.
  std::vector<PyObject*> arguments_;
  // Values of many objects and no blocks. Freeing them takes long, so it waits until after the
  // send.
  std::vector<nb::object> freed_later_;
  // Outputs that wait for memory, or in an ordered program for their step's earlier ones.
  std::map<Position, StepOutput> parked_;
  std::size_t handed_over_ = 0, methods_elsewhere_ = 0;
  std::vector<std::uint64_t> alarmed_;  // By place, one more than the execution.
  Nanos gave_up_at_ = 0;
  bool is_interrupted_ = false, is_stopped_ = false;

  Recorder recorder_;
  nb::object span_listener_;
  Nanos last_mark_ = 0;
};

}  // namespace asyncdag
