// Runs one actor's part of a graph: its steps in order, once for each execution.
//
// A program never waits for a channel. It says that it is stuck and its executor waits on the
// doorbell, so one thread or one event loop can serve any number of graphs.
#pragma once

#include <optional>

#include "core/measures.h"
#include "engine/actor_lock.h"
#include "engine/channel.h"

namespace asyncdag {

// Values live in numbered registers; constants are loaded into theirs once.
struct StepSpec {
  struct Receive {
    std::uint32_t inbox, target;
    bool is_last_reader;
    bool stays_encoded;  // The step gets a Received, and decodes that itself.
    SPEC_FIELDS(inbox, target, is_last_reader, stays_encoded)
  };
  struct Result {
    std::optional<std::uint32_t> target, outbox;
    SPEC_FIELDS(target, outbox)
  };

  std::uint32_t id;
  nb::object function, keyword_names;
  std::vector<Receive> receives;
  std::vector<std::uint32_t> arguments;
  std::vector<std::uint32_t> last_uses;
  std::vector<Result> results;
  std::optional<std::uint32_t> leaf_outbox;
  bool reaches_driver;
  // A step that reads what the previous one returned may keep its lock, with no gap between.
  bool takes_lock, leaves_lock_held;
  SPEC_FIELDS(id, function, keyword_names, receives, arguments, last_uses, results, leaf_outbox,
              reaches_driver, takes_lock, leaves_lock_held)
};

struct ProgramSpec {
  std::vector<StepSpec> steps;
  std::vector<nb::object> registers;
  std::vector<std::uint32_t> inboxes;
  std::vector<OutboxSpec> outboxes;
  OutboxSpec alarm;
  bool stops_on_error;
  nb::object deferred_types;  // A tuple of the classes whose instances stand for a later result.
  SPEC_FIELDS(steps, registers, inboxes, outboxes, alarm, stops_on_error, deferred_types)
};

// All that one step sends for one execution.
struct StepOutput {
  struct Outgoing {
    Outbox* outbox;
    Encoded encoded;
  };

  StepOutput() = default;
  StepOutput(StepOutput&&) = default;

  std::size_t step_index = 0;
  std::uint64_t execution = 0;
  std::vector<Outgoing> outgoing;
  Nanos starving_since = 0;
};

class Program {
 public:
  enum class State { kRan, kStuck, kShortOfMemory, kSuspended, kOver };

  // `events` is a ProgramEvents (ray_asyncdag/actor/events.py). With `lock` null, steps
  // take no lock.
  Program(std::shared_ptr<Memory> memory, const Eventfds& eventfds, ProgramSpec spec,
          std::uint64_t first_execution, std::shared_ptr<ActorLock> lock, bool can_suspend,
          nb::object events);
  Program(const Program&) = delete;

  // Runs steps until one cannot run or the execution is complete.
  State advance();

  // After kSuspended: await the method's coroutine, and report how it ended.
  nb::object take_coroutine() { return std::exchange(coroutine_, nb::object()); }
  void resume(nb::object value);
  void resume_with_error(nb::handle error);

  // DEFERRAL: a deferred result, and any later one of its step, goes to `events.defer` as a
  // StepOutput. Another thread fills that if need be, and delivers each step's in order.
  void fill(StepOutput& output, nb::object value);
  void fill_with_error(StepOutput& output, nb::handle error);
  // False means that memory is short; call again.
  bool deliver(StepOutput& output);

  bool is_over() const { return is_over(output_.execution); }
  bool is_in_method() const { return phase_ == Phase::kInMethod; }
  const Doorbell& bell() const { return bell_; }

  Recorder& recorder() { return recorder_; }
  void record_finishing(const StepOutput& output, Nanos began);
  // Calls and busy time by step, and bytes by ring.
  nb::tuple counts() const;

  // Makes the executor look at its list of programs again.
  void interrupt();
  bool take_interrupt() { return std::exchange(is_interrupted_, false); }

 private:
  enum class Phase { kGathering, kInMethod, kSending, kAwaitingDeferred };
  struct Register {
    nb::object value;  // If `failed_step` is set, the description of its exception.
    std::optional<std::uint32_t> failed_step;
  };
  struct Input {
    Inbox inbox;
    std::optional<Received> message;
  };
  struct Unlock {
    void operator()(ActorLock* lock) const { lock->release(); }
  };
  using HeldLock = std::unique_ptr<ActorLock, Unlock>;

  // Running a step: program.cpp.
  const StepSpec& step() const { return step_of(output_); }
  const StepSpec& step_of(const StepOutput& output) const { return steps_[output.step_index]; }
  bool is_over(std::uint64_t execution) const;
  void show(Activity activity);
  // Ends a span where the last one ended.
  void mark(SpanKind kind) {
    if (recorder_.is_on() || span_listener_) record(kind);
  }
  void record(SpanKind kind);
  void end_call();
  bool gather();
  void switch_to_graph();
  void run_step(HeldLock& held);
  const Register* load_arguments();
  PyObject* call_method();
  void drop_arguments();
  bool is_deferred(nb::handle result) const;
  void defer(nb::handle result);
  void finish_step();

  // Sending its results: outputs.cpp.
  void pack(StepOutput& output, nb::object result);
  void store(StepOutput& output, const StepSpec::Result& where, nb::handle value);
  void fail(StepOutput& output, nb::handle error);
  void pass_on(StepOutput& output, Register failure);
  Encoded encode_failure(const Register& failure);
  bool prepare(StepOutput& output);
  void capture(StepOutput& output);
  bool has_given_up(StepOutput& output);
  bool send(StepOutput& output);

  std::shared_ptr<Memory> memory_;
  Doorbells doorbells_;
  Doorbell bell_;
  std::vector<StepSpec> steps_;
  std::vector<Register> registers_;
  std::vector<Input> inputs_;
  std::vector<Outbox> outboxes_;
  Outbox alarm_;
  std::shared_ptr<ActorLock> lock_;
  nb::object events_, coroutine_, deferred_types_;
  const bool stops_on_error_, can_suspend_;
  const std::uint64_t number_;

  // The current step's. It also says which step and execution that is.
  StepOutput output_;
  Phase phase_ = Phase::kGathering;
  std::vector<PyObject*> arguments_;
  // Values of many objects and no blocks. Freeing them takes long, so it waits until after the
  // send.
  std::vector<nb::object> freed_later_;
  std::vector<std::size_t> undelivered_;  // For each step, the outputs that were handed over.
  std::uint64_t alarms_from_ = 0;
  Nanos gave_up_at_ = 0;
  bool is_interrupted_ = false;

  std::vector<BusyTime> busy_;
  Recorder recorder_;
  nb::object span_listener_;
  Nanos call_began_ = 0, last_mark_ = 0;
};

}  // namespace asyncdag
