// Runs one `stage` or `when` node, by passing messages on without decoding them.
//
// To its neighbours a router is one more process, so they need not know of replicas, and a replica
// can come or go without them. It moves leases and never payloads. It takes no GIL, since it shares
// a process with methods or with the driver's own code. tests/native/requests.pml checks the labels
// ROUTE-1 to ROUTE-4. relay.cpp has what a router does for streams.
#pragma once

#include <memory>
#include <mutex>

#include "core/balancer.h"
#include "core/credit.h"
#include "core/latencies.h"
#include "core/measures.h"
#include "core/publisher.h"

namespace asyncdag {

struct RouterSpec {
  struct Output {
    std::uint32_t ring;
    std::vector<std::uint32_t> readers;
    // For a `when`, the inputs that it takes if the condition is true and if it is false.
    std::vector<std::uint32_t> branches;
    SPEC_FIELDS(ring, readers, branches)
  };

  struct Stream {
    std::uint32_t input;
    PublisherSpec credit;
    SPEC_FIELDS(input, credit)
  };

  std::uint32_t process, step;
  std::vector<std::uint32_t> inputs;  // Their rings.
  std::vector<Output> outputs;
  std::vector<Output> alarm;  // Empty if an output goes to the driver anyway.
  // The inputs that skip the step if they are skipped.
  std::vector<std::uint32_t> needed;
  // For a `when`, the inputs that are not skipped if the condition is true and if it is false.
  std::vector<std::uint32_t> condition;
  std::uint32_t batch_size, retries;
  Nanos batch_wait;
  std::vector<Stream> streams;         // The inputs that are streams.
  std::vector<std::uint32_t> credits;  // A ring from each reader of the outputs' items.
  std::optional<PublisherSpec> receipt;
  // For a `when` that makes a stream: the inputs that stand for no item, if they are chosen.
  std::vector<std::uint32_t> empty_branches;
  bool has_streams, makes_items, answers_each_item;
  SPEC_FIELDS(process, step, inputs, outputs, alarm, needed, condition, batch_size, retries,
              batch_wait, streams, credits, receipt, empty_branches, has_streams, makes_items,
              answers_each_item)
};

class Router {
 public:
  struct Counts {
    std::uint64_t calls = 0, requests = 0, skips = 0, retries = 0, lost_replicas = 0, queued = 0;
    std::vector<std::uint64_t> bytes;  // For each output.
    Latencies latencies;               // From joining the queue until a replica has answered.
  };

  Router(int file, int budget_file, Shape shape, RouterSpec spec, const Eventfds& eventfds);
  Router(const Router&) = delete;

  // Does all that can be done now. Returns when it has to run again at the latest.
  Nanos route();
  const Doorbell& bell() const { return bell_; }

  // Any thread may call the rest. A replica's rings begin at `first_ring`. It reads one for each
  // input and one with credit for its items, and writes one for each output and each stream's
  // credit.
  void add(std::uint32_t replica, int eventfd, std::uint32_t first_ring, std::uint32_t most_calls);
  // Sends it nothing more, and returns how many executions it still holds.
  std::size_t drain(std::uint32_t replica);
  // Passes on the results that it has sent, and fails or retries its other executions.
  void drop(std::uint32_t replica, bool has_died);
  // Once it and its gateway can no longer run: frees its leases and its rings for the next one.
  void reclaim(std::uint32_t replica, std::uint32_t first_ring);
  // Whether executions should wait while there is no replica.
  void expect_replicas(bool is_expected);

  Counts counts();
  std::size_t held_by(std::uint32_t replica);
  void start_recording(std::size_t spans);
  std::pair<std::vector<Span>, std::uint64_t> stop_recording();

 private:
  using Message = std::unique_ptr<RawMessage>;
  // What a request needs besides, if the step reads or makes a stream.
  struct Relay {
    struct Input {
      Intake<Message> items;
      Credit replicas_credit;
      std::deque<Message> unanswered;  // Kept for a retry.
      bool has_passed_end;
    };
    enum class Phase { kGathering, kStarted, kEnding, kDraining, kOver };

    Relay(std::size_t streams, std::size_t outputs) : inputs(streams), results(outputs) {}

    std::vector<Input> inputs;
    std::vector<Intake<Message>> results;  // By output. The first stands for all in their credit.
    Credit credit;
    Phase phase;
    std::optional<std::uint32_t> replica;
    // How it ends: with the replica's last messages, with this reason, or else as its inputs do.
    std::vector<Message> ends;
    std::uint16_t reason;
    bool has_passed_items, is_touched = false;
  };
  // One execution, from its first input until its outputs have been sent.
  struct Request {
    std::uint64_t execution = 0;
    std::unique_ptr<Relay> relay;
    std::vector<Message> inputs;
    std::size_t arrived = 0;
    std::uint32_t retries_left;
    std::uint64_t call;  // The number of the call that it is a part of.
    Nanos queued_at;
  };
  struct Replica {
    std::unique_ptr<Doorbells> doorbells;
    std::vector<Publisher> inputs;
    std::vector<Ring> outputs, credits;
    std::optional<Publisher> credit;
    std::map<std::uint64_t, Request*> held;
    std::map<std::uint64_t, std::size_t> unanswered;  // For each call, how many of its executions.
  };

  Message take(Ring& ring);
  void take_inputs();
  void on_complete(Request& request);
  bool pass_on_failure(Request& request);
  void enqueue(Request& request);
  void choose_branch(Request& request);
  void release(std::uint32_t id, Replica& replica, Request& request);
  void take_results(std::uint32_t id, Replica& replica);
  void drop_cancelled();
  Nanos dispatch();
  void send_call(std::uint32_t id);
  void pass_on(RawMessage& message, Publisher& to, bool is_last_use, std::uint16_t more_flags = 0);
  void send_output(std::size_t output, RawMessage& message, bool is_last_use);
  void fail(Request& request, RawMessage& failure);
  void fail(Request& request, MessageFlag reason);
  void publish_failure(Request& request, std::uint16_t reason);
  void forget(Request& request);

  // relay.cpp
  Request* relayed(std::uint64_t execution);
  void touch(Request& request);
  void relay_input(std::size_t input, Message message);
  void take_credit();
  void relay_result(std::uint32_t id, Replica& replica, Request& request);
  bool prepare_retry(Request& request);
  void tend_touched();
  void tend(Request& request);
  void start(Request& request);
  void feed_replica(Request& request, Replica& replica);
  void choose_items(Request& request);
  void end(Request& request);

  const RouterSpec spec_;
  Region region_;
  Doorbells doorbells_;
  Doorbell bell_;
  std::vector<Ring> inputs_, credits_;
  std::vector<Publisher> outputs_, alarm_, credit_outputs_;
  std::optional<Publisher> receipt_;
  std::vector<std::optional<std::size_t>> streams_;  // For each input, its place among the streams.

  std::mutex mutex_;
  std::vector<Request> requests_;  // By the place of their execution.
  std::map<std::uint32_t, Replica> replicas_;
  Balancer<Request*> balancer_;
  std::vector<Request*> batch_, touched_;
  bool expects_replicas_ = true;
  std::uint64_t cancellations_seen_ = 0;
  Counts counts_;
  Recorder recorder_;
};

// Serves all the routers of one graph on one host, until `is_stopped` is set and a doorbell rung.
void serve_routers(const std::vector<Router*>& routers, const std::atomic<bool>& is_stopped);

}  // namespace asyncdag
