// Blocks that a process may write to as its own and yet send without a copy.
//
// LOAN: a block is shared only once no writable mapping in use can reach its pages. Either its
// sender has dropped it, or the sender's mapping has become private.
#include "codec/memory.h"

namespace asyncdag {

namespace {

// Below this, a copy costs less than changing a mapping.
constexpr std::size_t kSmallestFrozen = 1 << 20;
// From here on malloc always gives fresh pages, so a copy costs as much as writing to a view.
constexpr std::size_t kSmallestViewOfAnyBlock = 32 << 20;
// Each takes up to five of the 65,530 mappings that Linux allows a process by default.
constexpr std::size_t kMostAliases = 4096, kMostSpareAliases = 64;

}  // namespace

nb::object Memory::lend(std::size_t size) {
  if (has_left_ || aliases_in_use_ >= kMostAliases) return nb::none();
  const BlockId block = arena().allocate(size, Claim::kSpare);
  if (!block) return nb::none();
  arena().block(block).was_lent = size >= kSmallestFrozen;
  auto spare = spare_aliases_.extract(block);
  auto alias = spare ? std::move(spare.mapped()) : Alias::map(arena().range_of(block), false);
  if (!alias) return arena().release(block), nb::none();
  return new_lease(block, true, std::move(alias));
}

nb::object Memory::private_view(const Lease& lease) {
  const bool is_worth_it =
      arena().block(lease.block).was_lent || lease.size >= kSmallestViewOfAnyBlock;
  if (has_left_ || !is_worth_it || aliases_in_use_ >= kMostAliases) return nb::none();
  std::unique_ptr<Alias> alias = Alias::map(arena().range_of(lease.block), true);
  if (!alias) return nb::none();
  arena().add_leases(lease.block, 1);
  return new_lease(lease.block, true, std::move(alias));
}

nb::object Memory::freeze(Lease& lease, const char* data, std::size_t size) {
  Alias* alias = lease.alias.get();
  if (!alias || has_left_ || size < kSmallestFrozen) return {};
  if (alias->is_private()) {
    if (!alias->is_unwritten(data, size)) return {};
  } else {
    alias->make_private();
    if (!alias->is_private()) return {};
  }
  arena().add_leases(lease.block, 1);
  return accept(lease.block, false);
}

void Memory::end_loans() {
  for (const auto& [data, lease] : leases_) {
    if (lease->alias) lease->alias->make_private();
  }
}

void Memory::keep_spare(BlockId block, std::unique_ptr<Alias> alias) {
  if (has_left_ || !alias->recycle()) return;
  if (spare_aliases_.size() == kMostSpareAliases) spare_aliases_.erase(spare_aliases_.begin());
  spare_aliases_[block] = std::move(alias);
}

}  // namespace asyncdag
