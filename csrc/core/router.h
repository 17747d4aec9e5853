// Runs one `stage` or `when` node, by passing messages on without decoding them.
//
// To its neighbours a router is one more process, so they need not know of replicas, and a replica
// can come or go without them. It moves leases and never payloads. It takes no GIL, since it shares
// a process with methods or with the driver's own code. tests/native/requests.pml checks the labels
// ROUTE-1 to ROUTE-4.
#pragma once

#include <memory>
#include <mutex>

#include "core/balancer.h"
#include "core/format.h"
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
  SPEC_FIELDS(process, step, inputs, outputs, alarm, needed, condition, batch_size, retries,
              batch_wait)
};

class Router {
 public:
  struct Counts {
    std::uint64_t calls = 0, requests = 0, skips = 0, retries = 0, lost_replicas = 0, queued = 0;
    std::vector<std::uint64_t> bytes;  // For each output.
  };

  Router(int file, int budget_file, Shape shape, RouterSpec spec, const Eventfds& eventfds);
  Router(const Router&) = delete;

  // Does all that can be done now. Returns when it has to run again at the latest.
  Nanos route();
  const Doorbell& bell() const { return bell_; }

  // Any thread may call the rest. A replica's rings are one for each input and then one for each
  // output, from `first_ring` on.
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
  // One execution, from its first input until its outputs have been sent.
  struct Request {
    std::uint64_t execution;
    std::vector<Message> inputs;
    std::size_t arrived = 0;
    std::uint32_t retries_left;
    std::uint64_t call;  // The number of the call that it is a part of.
    Nanos queued_at;
  };
  struct Replica {
    std::unique_ptr<Doorbells> doorbells;
    std::vector<Publisher> inputs;
    std::vector<Ring> outputs;
    std::map<std::uint64_t, Request*> held;
    std::map<std::uint64_t, std::size_t> unanswered;  // For each call, how many of its executions.
  };

  Message take(Ring& ring);
  void take_inputs();
  void on_complete(Request& request);
  void choose_branch(Request& request);
  void take_results(std::uint32_t id, Replica& replica);
  void drop_cancelled();
  Nanos dispatch();
  void send_call(std::uint32_t id);
  void pass_on(RawMessage& message, Publisher& to, bool is_last_use, std::uint16_t more_flags = 0);
  void send_output(std::size_t output, RawMessage& message, bool is_last_use);
  void fail(Request& request, RawMessage& failure);
  void fail(Request& request, MessageFlag reason);
  void forget(Request& request);

  const RouterSpec spec_;
  Region region_;
  Doorbells doorbells_;
  Doorbell bell_;
  std::vector<Ring> inputs_;
  std::vector<Publisher> outputs_, alarm_;

  std::mutex mutex_;
  std::vector<Request> requests_;  // By the place of their execution.
  std::map<std::uint32_t, Replica> replicas_;
  Balancer<Request*> balancer_;
  std::vector<Request*> batch_;
  bool expects_replicas_ = true;
  std::uint64_t cancellations_seen_ = 0;
  Counts counts_;
  Recorder recorder_;
};

// Serves all the routers of one graph on one host, until `is_stopped` is set and a doorbell rung.
void serve_routers(const std::vector<Router*>& routers, const std::atomic<bool>& is_stopped);

}  // namespace asyncdag
