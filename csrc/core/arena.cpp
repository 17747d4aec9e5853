#include "core/arena.h"

#include <algorithm>
#include <vector>

namespace asyncdag {

namespace {

std::uint64_t replacing(std::uint64_t head, BlockId top) { return ((head >> 32) + 1) << 32 | top; }

}  // namespace

// REUSE: the release here pairs with the acquire in pop(). With the one in release(), it puts
// every read of a block before the next write to it.
void Arena::push(Stack& stack, BlockId id) {
  std::uint64_t head = stack.head.load(std::memory_order_relaxed);
  do {
    block(id).next.store(static_cast<BlockId>(head), std::memory_order_relaxed);
  } while (!stack.head.compare_exchange_weak(head, replacing(head, id), std::memory_order_release,
                                             std::memory_order_relaxed));
}

BlockId Arena::pop(Stack& stack) {
  std::uint64_t head = stack.head.load(std::memory_order_acquire);
  while (const auto id = static_cast<BlockId>(head)) {
    const BlockId next = block(id).next.load(std::memory_order_relaxed);
    if (stack.head.compare_exchange_weak(head, replacing(head, next), std::memory_order_acquire)) {
      return id;
    }
  }
  return kNoBlock;
}

BlockId Arena::create(int size_class) {
  const std::uint64_t capacity = std::uint64_t{1} << size_class;
  std::uint64_t end = shared_.data_end.load(), position;
  do {
    position = GrowingMapping::fit(end, capacity);
  } while (!shared_.data_end.compare_exchange_weak(end, position + capacity));
  const BlockId id = shared_.block_count.fetch_add(1) + 1;
  block(id).size_class = size_class;
  block(id).position = position;
  return id;
}

// Later executions cannot end before the oldest does, so it must not wait for their memory.
bool Arena::commit(std::int64_t bytes, Priority priority, std::uint64_t execution) {
  std::int64_t limit = budget_.limit;
  bool may_overdraw = priority == Priority::kOldest;
  while (budget_.committed.fetch_add(bytes) + bytes > limit && priority != Priority::kError) {
    budget_.committed.fetch_sub(bytes);
    if (trim_one()) continue;
    if (!std::exchange(may_overdraw, false)) return false;
    limit += std::min(leased_after(execution), limit / 2);
  }
  shared_.committed_bytes.fetch_add(bytes);
  return true;
}

// A free block that has enough pages already.
BlockId Arena::pop_larger(int size_class, std::uint64_t paged) {
  while (++size_class < kSizeClasses) {
    if (const BlockId id = pop(shared_.warm[size_class])) {
      if (block(id).committed >= paged) return id;
      push(shared_.warm[size_class], id);
    }
  }
  return kNoBlock;
}

BlockId Arena::allocate(std::uint64_t size, Priority priority, std::uint64_t execution) {
  if (size > kLargestBlock) return kNoBlock;
  const std::int64_t paged = round_up(size, kPageBytes);
  if (priority == Priority::kSpare &&
      2 * (leased_bytes() + paged) > budget_.limit - committed_by_other_graphs()) {
    return kNoBlock;
  }
  const int size_class = std::bit_width<std::uint64_t>(paged - 1);
  // A fresh page costs many times more than copying into a warm one.
  BlockId id = pop(shared_.warm[size_class]);
  if (!id) id = pop(shared_.cold[size_class]);
  if (!id && shared_.block_count.load() >= kMostBlocks / 2) return kNoBlock;
  if (!id) id = create(size_class);
  if (const std::int64_t growth = paged - block(id).committed; growth > 0) {
    if (commit(growth, priority, execution)) {
      block(id).committed = paged;
    } else {
      push((block(id).committed ? shared_.warm : shared_.cold)[size_class], id);
      id = keeps_free_pages() ? pop_larger(size_class, paged) : kNoBlock;
      if (!id) return kNoBlock;
    }
  }
  Block& chosen = block(id);
  chosen.size = size;
  chosen.execution.store(execution, std::memory_order_relaxed);
  chosen.leases.store(1, std::memory_order_relaxed);
  shared_.leased_bytes.fetch_add(chosen.committed, std::memory_order_relaxed);
  if (ledger_) ++ledger_[id];
  return id;
}

void Arena::release_all_in(Ledger ledger) {
  for (BlockId id = shared_.block_count.load(); id != kNoBlock; --id) {
    while (ledger[id].load() > 0) --ledger[id], release_for_other(id);
  }
}

void Arena::release_for_other(BlockId id) {
  Block& released = block(id);
  if (released.leases.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
  shared_.leased_bytes.fetch_sub(released.committed, std::memory_order_relaxed);
  push(shared_.warm[released.size_class], id);
}

bool Arena::trim_one() {
  for (int size_class = kSizeClasses - 1; size_class >= 0; --size_class) {
    const BlockId id = pop(shared_.warm[size_class]);
    if (!id) continue;
    const std::uint64_t position = block(id).position;
    if (!punch(position, position + block(id).committed)) {
      shared_.keeps_free_pages.store(true);
      return push(shared_.warm[size_class], id), false;
    }
    const std::uint64_t committed = block(id).committed.exchange(0);
    ++block(id).trims;
    shared_.committed_bytes.fetch_sub(committed);
    budget_.committed.fetch_sub(committed);
    push(shared_.cold[size_class], id);
    return true;
  }
  return false;
}

void Arena::trim() {
  // Bounded, because busy peers keep freeing blocks.
  for (BlockId left = shared_.block_count.load(); left > 0 && trim_one();) --left;
}

void Arena::discard_all_but_kept() {
  std::vector<std::pair<std::uint64_t, std::uint64_t>> kept;
  for (BlockId id = shared_.block_count.load(); id != kNoBlock; --id) {
    const Block& candidate = block(id);
    if (candidate.keepers.load()) kept.emplace_back(candidate.position, candidate.committed);
  }
  std::sort(kept.begin(), kept.end());
  std::uint64_t from = 0;
  for (const auto& [position, size] : kept) {
    punch(from, position);
    from = position + size;
  }
  punch(from, shared_.data_end.load());
}

bool Arena::punch(std::uint64_t from, std::uint64_t to) {
  constexpr int kMode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  return from >= to || fallocate(file_.get(), kMode, kDataOffset + from, to - from) == 0;
}

}  // namespace asyncdag
