// The blocks that hold large payloads, shared by every process of a graph on one host.
//
// A block is free once nobody leases it. Free blocks wait on lock-free stacks, so a process that
// is killed can strand a block until teardown but can never stop another process. Capacities are
// powers of two; the file is sparse, so only the pages that were written cost memory.
// All processes use the same stacks, so the warmest block is reused whoever freed it, and any
// writer can give free pages back to stay within the limit. An Arena object serves one thread at a
// time.
#pragma once

#include <atomic>

#include "core/alias.h"

namespace asyncdag {

using BlockId = std::uint32_t;
inline constexpr BlockId kNoBlock = 0;

// A count of leases for each block.
using Ledger = std::atomic<std::int32_t>*;

// Shared by all graphs that draw on one memory limit.
struct Budget {
  std::int64_t limit;
  std::atomic<std::int64_t> committed;
};

// An allocation for this execution has no later ones whose memory it could leave uncounted.
inline constexpr std::uint64_t kNewestExecution = UINT64_MAX;

enum class Priority {
  kSpare,   // Up to half of the limit.
  kOldest,  // Up to the limit, without counting what later executions hold.
  kError,   // Beyond it: the report that memory ran out must get through.
};

class Arena {
 public:
  static constexpr int kSizeClasses = 41;
  static constexpr std::uint64_t kLargestBlock = std::uint64_t{1} << (kSizeClasses - 1);
  static constexpr std::uint64_t kTableOffset = std::uint64_t{1} << 40;
  static constexpr std::uint64_t kDataOffset = std::uint64_t{1} << 41;
  static constexpr std::uint64_t kLedgersOffset = std::uint64_t{1} << 47;
  static constexpr std::uint64_t kMostBlocks = 1 << 24;
  static constexpr std::uint64_t kFileBytes = std::uint64_t{1} << 48;

  // The low half is the top block; the high half counts changes, against ABA.
  struct alignas(64) Stack {
    std::atomic<std::uint64_t> head;
  };

  struct Shared {
    alignas(64) std::atomic<std::int64_t> leased_bytes;
    alignas(64) std::atomic<std::int64_t> committed_bytes;
    std::atomic<std::uint64_t> data_end;
    std::atomic<BlockId> block_count;
    std::atomic<bool> keeps_free_pages;  // Some sandboxes cannot punch holes.
    Stack warm[kSizeClasses];            // Free, with their pages.
    Stack cold[kSizeClasses];            // Free, pages given back.
  };

  struct alignas(64) Block {
    std::atomic<std::uint32_t> leases;
    std::atomic<std::uint32_t> keepers;  // Processes that hold it past the end of the graph.
    std::atomic<BlockId> next;
    std::uint32_t size_class;
    std::atomic<std::uint64_t> execution;  // The last one that it was sent in.
    std::uint64_t position;
    std::atomic<std::uint64_t> committed;
    std::uint64_t size;
    std::uint64_t trims;  // A GPU that has pinned its pages must do so again when this changes.
  };

  Arena(const Descriptor& file, Shared& shared, Budget& budget)
      : file_(file), shared_(shared), budget_(budget) {
    // Mapping the table now lets a compile fail, and not a message that has already been taken.
    block(kNoBlock);
  }

  // Returns a block with one lease, or kNoBlock if the priority does not reach that far. Ask again
  // before giving up: another process may be half way through giving pages back.
  BlockId allocate(std::uint64_t size, Priority priority, std::uint64_t execution = 0);
  void add_leases_for_others(BlockId id, std::uint32_t count) {
    block(id).leases.fetch_add(count, std::memory_order_relaxed);
  }
  void add_lease(BlockId id) {
    add_leases_for_others(id, 1);
    if (ledger_) ++ledger_[id];
  }
  void release(BlockId id) {
    if (ledger_) --ledger_[id];
    release_for_other(id);
  }

  // LEDGER: a replica's leases are also counted for it alone, so that they can be taken back after
  // its death. A lease enters the ledger last and leaves it first, so a death between the two steps
  // strands a block and never frees one too early.
  void keep_ledger(Ledger ledger) { ledger_ = ledger; }
  void release_all_in(Ledger ledger);

  Block& block(BlockId id) {
    return *reinterpret_cast<Block*>(table_.at(file_.get(), std::uint64_t{id} * sizeof(Block)));
  }
  char* data(BlockId id) { return data_.at(file_.get(), block(id).position); }
  bool try_to_map(BlockId id) {
    try {
      return data(id);
    } catch (const std::system_error&) {
      return false;
    }
  }
  Alias::Range range_of(BlockId id) {
    return {file_.get(), kDataOffset + block(id).position,
            std::uint64_t{1} << block(id).size_class};
  }

  // Gives the pages of every free block back to the kernel.
  void trim();

  // After the graph's end, blocks are never reused, and only keepers count.
  void keep(BlockId id) { block(id).keepers.fetch_add(1); }
  bool stop_keeping(BlockId id) { return block(id).keepers.fetch_sub(1) == 1; }
  void discard(BlockId id) {
    if (try_to_map(id)) madvise(data(id), block(id).committed, MADV_REMOVE);
  }
  void discard_all_but_kept();
  void refund_budget() { budget_.committed.fetch_sub(shared_.committed_bytes.exchange(0)); }

  bool keeps_free_pages() const { return shared_.keeps_free_pages.load(); }
  std::int64_t limit() const { return budget_.limit; }
  std::int64_t leased_bytes() const { return shared_.leased_bytes.load(std::memory_order_relaxed); }
  std::int64_t committed_bytes() const { return shared_.committed_bytes.load(); }
  std::int64_t committed_by_other_graphs() const {
    return budget_.committed.load() - committed_bytes();
  }
  // What the values of some executions hold.
  template <typename IsCounted>
  std::int64_t leased_by(IsCounted is_counted) {
    std::int64_t bytes = 0;
    for (BlockId id = shared_.block_count.load(); id != kNoBlock; --id) {
      const Block& each = block(id);
      if (each.leases.load() && is_counted(each.execution.load())) bytes += each.committed;
    }
    return bytes;
  }
  std::int64_t leased_after(std::uint64_t execution) {
    return leased_by([&](std::uint64_t each) { return each > execution; });
  }

 private:
  void release_for_other(BlockId id);
  void push(Stack& stack, BlockId id);
  BlockId pop(Stack& stack);
  BlockId create(int size_class);
  BlockId pop_larger(int size_class, std::uint64_t paged);
  bool commit(std::int64_t bytes, Priority priority, std::uint64_t execution);
  bool trim_one();
  bool punch(std::uint64_t from, std::uint64_t to);

  const Descriptor& file_;
  Shared& shared_;
  Budget& budget_;
  Ledger ledger_ = nullptr;
  GrowingMapping table_{kTableOffset};
  GrowingMapping data_{kDataOffset};
};

}  // namespace asyncdag
