// The blocks that hold large payloads, shared by every process of a graph on one host.
//
// A block is free once nobody leases it. Free blocks wait on lock-free stacks, so a process that
// is killed can strand a block until teardown but can never stop another process. Capacities are
// powers of two; the file is sparse, so only the pages that were written cost memory.
// An Arena object serves one thread at a time.
#pragma once

#include <atomic>

#include "core/alias.h"

namespace asyncdag {

using BlockId = std::uint32_t;
inline constexpr BlockId kNoBlock = 0;

// Shared by all graphs that draw on one memory limit.
struct Budget {
  std::int64_t limit;
  std::atomic<std::int64_t> committed;
};

enum class Claim {
  kSpare,   // Up to half of the limit, so that the oldest execution can always finish.
  kOldest,  // Up to the limit.
  kError,   // Beyond it: the report that memory ran out must get through.
};

class Arena {
 public:
  static constexpr int kSizeClasses = 41;
  static constexpr std::uint64_t kLargestBlock = std::uint64_t{1} << (kSizeClasses - 1);
  static constexpr std::uint64_t kTableOffset = std::uint64_t{1} << 40;
  static constexpr std::uint64_t kDataOffset = std::uint64_t{1} << 41;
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
    Stack warm[kSizeClasses];  // Free, with their pages.
    Stack cold[kSizeClasses];  // Free, pages given back.
  };

  struct alignas(64) Block {
    std::atomic<std::uint32_t> leases;
    std::atomic<std::uint32_t> keepers;  // Processes that hold it past the end of the graph.
    std::atomic<BlockId> next;
    std::uint32_t size_class;
    bool was_lent;  // Its writer filled it in place, and wants nobody to copy it.
    std::uint64_t position;
    std::uint64_t committed;
    std::uint64_t size;
    std::uint64_t trims;  // A GPU that has pinned its pages must do so again when this changes.
  };

  Arena(const Descriptor& file, Shared& shared, Budget& budget)
      : file_(file), shared_(shared), budget_(budget) {}

  // Returns a block with one lease, or kNoBlock if the claim does not reach that far. Ask again
  // before giving up: another process may be half way through giving pages back.
  BlockId allocate(std::uint64_t size, Claim claim);
  void add_leases(BlockId id, std::uint32_t count) {
    block(id).leases.fetch_add(count, std::memory_order_relaxed);
  }
  void release(BlockId id);

  Block& block(BlockId id) {
    return *reinterpret_cast<Block*>(table_.at(file_.get(), std::uint64_t{id} * sizeof(Block)));
  }
  char* data(BlockId id) { return data_.at(file_.get(), block(id).position); }
  // The same bytes at an address that no user sees.
  char* data_for_gpu(BlockId id) { return data_for_gpu_.at(file_.get(), block(id).position); }
  Alias::Range range_of(BlockId id) {
    return {file_.get(), kDataOffset + block(id).position,
            std::uint64_t{1} << block(id).size_class};
  }

  // Gives the pages of every free block back to the kernel.
  void trim();

  // After the graph's end, blocks are never reused, and only keepers count.
  void keep(BlockId id) { block(id).keepers.fetch_add(1); }
  bool stop_keeping(BlockId id) { return block(id).keepers.fetch_sub(1) == 1; }
  void discard(BlockId id) { madvise(data(id), block(id).committed, MADV_REMOVE); }
  void discard_all_but_kept();
  void refund_budget() { budget_.committed.fetch_sub(shared_.committed_bytes.exchange(0)); }

  void make_private() { data_.make_private(file_.get()); }

  std::int64_t limit() const { return budget_.limit; }
  std::int64_t leased_bytes() const { return shared_.leased_bytes.load(std::memory_order_relaxed); }
  std::int64_t committed_bytes() const { return shared_.committed_bytes.load(); }
  std::int64_t committed_by_other_graphs() const {
    return budget_.committed.load() - committed_bytes();
  }

 private:
  void push(Stack& stack, BlockId id);
  BlockId pop(Stack& stack);
  BlockId create(int size_class);
  bool commit(std::int64_t bytes, Claim claim);
  bool trim_one();
  void punch(std::uint64_t from, std::uint64_t to);

  const Descriptor& file_;
  Shared& shared_;
  Budget& budget_;
  GrowingMapping table_{kTableOffset};
  GrowingMapping data_{kDataOffset}, data_for_gpu_{kDataOffset};
};

}  // namespace asyncdag
