// Decides which replica gets the next call, and which waiting requests make up that call.
//
// Stages and pools share this policy, and differ only in how a call reaches its replica.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <tuple>
#include <vector>

#include "core/clock.h"

namespace asyncdag {

template <typename Request>
class Balancer {
 public:
  struct Waiting {
    Request request;
    Nanos arrival;
  };

  Balancer(std::size_t batch_size, Nanos batch_wait)
      : batch_size_(batch_size), batch_wait_(batch_wait) {}

  void add(std::uint32_t replica, std::uint32_t most_calls) {
    replicas_.push_back({replica, most_calls});
  }
  void remove(std::uint32_t replica) {
    std::erase_if(replicas_, [&](const Replica& each) { return each.id == replica; });
  }
  bool has_replicas() const { return !replicas_.empty(); }

  // Of idle replicas the first wins, since it is likely to be awake. Of equally busy ones the one
  // that has moved last wins, since the other may be stuck in a long call.
  template <typename IsReady>
  std::optional<std::uint32_t> least_busy(IsReady is_ready) const {
    const Replica* best = nullptr;
    for (const Replica& each : replicas_) {
      const bool is_better = !best || each.calls < best->calls ||
                             (each.calls == best->calls && each.calls && each.moved > best->moved);
      if (each.calls < each.most_calls && is_better && is_ready(each.id)) best = &each;
    }
    return best ? std::optional(best->id) : std::nullopt;
  }
  // A replica that has been removed is ignored.
  void set_calls(std::uint32_t replica, std::uint32_t calls) {
    for (Replica& each : replicas_) {
      if (each.id == replica) each.calls = calls, each.moved = ++moves_;
    }
  }

  void push(Request request, Nanos time) { backlog.push_back({std::move(request), time}); }
  // It has waited for a batch once already.
  void push_again(Request request) { backlog.push_front({std::move(request), 0}); }
  // For a backlog that is not empty: when its next batch is due, whether or not that is full.
  Nanos due() const {
    return backlog.size() >= batch_size_ ? 0 : backlog.front().arrival + batch_wait_;
  }
  // The batch stays at the front of the backlog until pop(). Requests that `is_wanted` turns down
  // leave at once, and take no place in it.
  template <typename IsWanted>
  void peek_batch(std::vector<Request>& batch, IsWanted is_wanted) {
    while (batch.size() < std::min(batch_size_, backlog.size())) {
      const Request request = backlog[batch.size()].request;
      is_wanted(request) ? batch.push_back(request)
                         : void(backlog.erase(backlog.begin() + batch.size()));
    }
  }
  void pop(std::size_t count) { backlog.erase(backlog.begin(), backlog.begin() + count); }

  std::deque<Waiting> backlog;

 private:
  struct Replica {
    std::uint32_t id, most_calls, calls = 0;
    std::uint64_t moved = 0;
  };

  const std::size_t batch_size_;
  const Nanos batch_wait_;
  std::vector<Replica> replicas_;
  std::uint64_t moves_ = 0;
};

}  // namespace asyncdag
