// One process's view of a graph's shared file: header, statuses, marks, rings and arena.
//
// A new file is all zeroes, and that is a valid initial state for everything in it.
#pragma once

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "core/arena.h"
#include "core/doorbell.h"
#include "core/ring.h"
#include "core/spec.h"

namespace asyncdag {

enum class Activity : std::uint8_t { kAwaitingInput, kAwaitingLock, kRunning, kAwaitingMemory };

// What one process of the graph shows to the others.
struct ProcessStatus {
  alignas(128) Doorbell::Word bell;
  alignas(128) std::atomic<std::uint64_t> execution;
  std::atomic<std::uint32_t> step;
  std::atomic<Activity> activity;
  std::atomic<bool> has_left;
};

struct Shape {
  std::uint32_t processes, rings, ring_capacity;
  // The processes from this one on are replicas, which come and go.
  std::uint32_t first_replica = UINT32_MAX;
  std::vector<std::uint32_t> stream_rings = {};  // Those that have an overflow, in order.
  SPEC_FIELDS(processes, rings, ring_capacity, first_replica, stream_rings)
};

class Region {
 public:
  Region(int file, int budget_file, Shape shape)
      : shape_(shape),
        file_(file),
        control_(file, 0, control_bytes()),
        budget_(budget_file, 0, sizeof(Budget)),
        arena_(file_, header().arena, *reinterpret_cast<Budget*>(budget_.data())) {}

  Arena& arena() { return arena_; }
  ProcessStatus& status(std::uint32_t index) const {
    return reinterpret_cast<ProcessStatus*>(control_.data() + sizeof(Header))[index];
  }
  Ring ring(std::uint64_t index) const {
    auto* slots = reinterpret_cast<Slot*>(control_.data() + rings_offset());
    return Ring(slots + slots_before(index), shape_.ring_capacity,
                std::ranges::binary_search(shape_.stream_rings, index));
  }
  const Shape& shape() const { return shape_; }

  // No step of an execution from this index on may start.
  std::uint64_t run_limit() const { return ~header().inverted_run_limit.load(); }
  bool is_limited() const { return run_limit() != std::numeric_limits<std::uint64_t>::max(); }
  void limit_runs(std::uint64_t limit) const {
    auto& inverted = header().inverted_run_limit;
    for (auto old = inverted.load();
         ~limit > old && !inverted.compare_exchange_weak(old, ~limit);) {
    }
  }

  std::atomic<std::uint64_t>& oldest_execution() const { return header().oldest_execution; }

  // MARKS: in an unordered graph, the driver says here which executions are cancelled or finished.
  // No two unfinished ones have the same place. A mark only grows, so copies on other hosts can
  // take marks in any order.
  std::size_t places() const { return 2 * shape_.ring_capacity; }
  std::size_t place_of(std::uint64_t execution) const { return execution & (places() - 1); }
  static std::uint64_t cancelled_mark(std::uint64_t execution) { return 2 * execution + 2; }
  static std::uint64_t finished_mark(std::uint64_t execution) { return 2 * execution + 3; }
  std::uint64_t mark_at(std::size_t place) const { return marks()[place].load(); }
  // One thread on each host writes them. Returns whether the mark is a cancellation.
  bool add_mark(std::uint64_t mark) const {
    auto& old = marks()[place_of(mark / 2 - 1)];
    if (mark > old.load()) old.store(mark, std::memory_order_release);
    header().mark_count.store(mark_count() + 1, std::memory_order_release);
    return mark % 2 == 0 && ++header().cancellations;
  }
  bool is_cancelled(std::uint64_t execution) const {
    return cancellations() && mark_at(place_of(execution)) == cancelled_mark(execution);
  }
  bool is_finished(std::uint64_t execution) const {
    return execution < oldest_execution().load() ||
           mark_at(place_of(execution)) >= finished_mark(execution);
  }
  std::uint64_t mark_count() const { return header().mark_count.load(); }
  std::uint64_t cancellations() const { return header().cancellations.load(); }

  // Null unless the process is a replica.
  Ledger ledger_of(std::uint32_t process) {
    if (process < shape_.first_replica) return nullptr;
    constexpr std::uint64_t kBytes = Arena::kMostBlocks * sizeof *Ledger();
    Mapping& mapping = ledgers_[process];
    if (!mapping.data()) mapping.map(file_.get(), Arena::kLedgersOffset + process * kBytes, kBytes);
    return reinterpret_cast<Ledger>(mapping.data());
  }

  // LEAVE: a process marks the blocks that it keeps and then its status. Whoever notices a death
  // marks the status of the dead. Lease counts no longer matter from then on, so the leases that
  // the dead held are not lost memory.
  void mark_left(const std::vector<std::uint32_t>& indexes) {
    for (const std::uint32_t index : indexes) status(index).has_left.store(true);
    if (!everybody_left()) return;
    arena_.discard_all_but_kept();
    arena_.refund_budget();
    madvise(control_.data() + rings_offset(), control_bytes() - rings_offset(), MADV_REMOVE);
  }
  bool everybody_left() const {
    for (std::uint32_t index = 0; index < shape_.processes; ++index) {
      if (!status(index).has_left.load()) return false;
    }
    return true;
  }

  // What is mapped stays valid; nothing more can be mapped.
  void close_file() { file_.close(); }

 private:
  struct Header {
    alignas(128) std::atomic<std::uint64_t> inverted_run_limit;
    std::atomic<std::uint64_t> cancellations;
    alignas(128) std::atomic<std::uint64_t> oldest_execution;
    std::atomic<std::uint64_t> mark_count;
    alignas(128) Arena::Shared arena;
  };

  Header& header() const { return *reinterpret_cast<Header*>(control_.data()); }
  std::uint64_t marks_offset() const {
    return sizeof(Header) + sizeof(ProcessStatus) * shape_.processes;
  }
  std::atomic<std::uint64_t>* marks() const {
    return reinterpret_cast<std::atomic<std::uint64_t>*>(control_.data() + marks_offset());
  }
  std::uint64_t rings_offset() const {
    return round_up(marks_offset() + sizeof(std::uint64_t) * places(), kPageBytes);
  }
  std::uint64_t control_bytes() const {
    const std::uint64_t bytes = rings_offset() + sizeof(Slot) * slots_before(shape_.rings);
    if (bytes <= Arena::kTableOffset) return bytes;
    throw std::length_error(
        "The graph has too many streaming stages for its window. Lower _max_inflight_executions.");
  }
  std::uint64_t slots_before(std::uint64_t ring) const {
    const auto& streams = shape_.stream_rings;
    const auto overflows = std::ranges::lower_bound(streams, ring) - streams.begin();
    return (ring + overflows * Ring::kOverflowFactor) * shape_.ring_capacity;
  }

  Shape shape_;
  Descriptor file_;
  Mapping control_, budget_;
  std::map<std::uint32_t, Mapping> ledgers_;
  Arena arena_;
};

}  // namespace asyncdag
