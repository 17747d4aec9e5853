// Runs one actor's share of a graph: its steps in order, once for each execution.
//
// A program never waits for a channel. It says that it is stuck and its host waits on the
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
  };
  struct Result {
    std::optional<std::uint32_t> target, outbox;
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
};

struct ProgramSpec {
  std::vector<StepSpec> steps;
  std::vector<nb::object> registers;
  std::vector<std::uint32_t> inboxes;
  std::vector<OutboxSpec> outboxes;
  OutboxSpec alarm;
  bool stops_on_error;
  nb::object deferred_types;  // A tuple of the classes whose instances stand for a later result.
};

// All that one step sends for one execution.
struct Parcel {
  struct Outgoing {
    Outbox* outbox;
    Draft draft;
  };

  Parcel() = default;
  Parcel(Parcel&&) = default;

  std::size_t step_index = 0;
  std::uint64_t execution = 0;
  std::vector<Outgoing> outgoing;
  Nanos starving_since = 0;
};

class Program {
 public:
  enum class State { kRan, kStuck, kShortOfMemory, kSuspended, kOver };

  // `events` is a ProgramEvents (ray_asyncdag/runtime/actor/events.py). With `lock` null, steps
  // take no lock.
  Program(std::shared_ptr<Memory> memory, const std::unordered_map<std::uint32_t, int>& eventfds,
          ProgramSpec spec, std::uint64_t first_execution, std::shared_ptr<ActorLock> lock,
          bool can_suspend, nb::object events);
  Program(const Program&) = delete;

  // Runs steps until one cannot run or the execution is complete.
  State advance();

  // After kSuspended: await the method's coroutine, and report how it ended.
  nb::object take_coroutine() { return std::exchange(coroutine_, nb::object()); }
  void resume(nb::object value);
  void resume_with_error(nb::handle error);

  // DEFERRAL: a deferred result, and any later one of its step, goes to `events.defer` as a
  // parcel. Another thread fills the parcel if need be, and delivers each step's in order.
  void fill(Parcel& parcel, nb::object value);
  void fill_with_error(Parcel& parcel, nb::handle error);
  // False means that memory is short; call again.
  bool deliver(Parcel& parcel);

  bool is_over() const { return is_over(parcel_.execution); }
  bool is_in_method() const { return phase_ == Phase::kInMethod; }
  const Doorbell& bell() const { return bell_; }

  Recorder& recorder() { return recorder_; }
  void record_finishing(const Parcel& parcel, Nanos began);
  // Calls and busy time by step, and bytes by ring.
  nb::tuple counts() const;

  // Makes the host look at its list of programs again.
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
  const StepSpec& step() const { return step_of(parcel_); }
  const StepSpec& step_of(const Parcel& parcel) const { return steps_[parcel.step_index]; }
  bool is_over(std::uint64_t execution) const;
  void show(Activity activity);
  // Ends a span where the last one ended.
  void mark(SpanKind kind) {
    if (recorder_.is_on() || span_listener_) record(kind);
  }
  void record(SpanKind kind);
  void end_call();
  bool gather();
  void take_over();
  void run_step(HeldLock& held);
  const Register* load_arguments();
  PyObject* call_method();
  void drop_arguments();
  bool is_deferred(nb::handle result) const;
  void defer(nb::handle result);
  void finish_step();

  // Sending its results: parcels.cpp.
  void pack(Parcel& parcel, nb::object result);
  void store(Parcel& parcel, const StepSpec::Result& where, nb::handle value);
  void fail(Parcel& parcel, nb::handle error);
  void pass_on(Parcel& parcel, Register failure);
  Draft draft_of(const Register& failure);
  bool prepare(Parcel& parcel);
  void capture(Parcel& parcel);
  bool has_given_up(Parcel& parcel);
  bool send(Parcel& parcel);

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
  Parcel parcel_;
  Phase phase_ = Phase::kGathering;
  std::vector<PyObject*> arguments_;
  // Values of many objects and no blocks. Freeing them takes long, so it waits until after the
  // send.
  std::vector<nb::object> litter_;
  std::vector<std::size_t> undelivered_;  // For each step, the parcels that were handed over.
  std::uint64_t alarms_from_ = 0;
  Nanos gave_up_at_ = 0;
  bool is_interrupted_ = false;

  std::vector<BusyTime> busy_;
  Recorder recorder_;
  nb::object span_listener_;
  Nanos call_began_ = 0, last_mark_ = 0;
};

}  // namespace asyncdag
