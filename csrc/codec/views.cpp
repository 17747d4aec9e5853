// The mappings of blocks that users' arrays point into.
//
// VIEW: a process may write through any view, whatever the array's flags say. So a view is shared
// only while nobody else can reach its block, and is otherwise private. A block is sent on only
// after its sender has dropped the shared view, or that view has become private.
//
// The driver's results are always private, since they can be fetched again. Views are kept for
// reuse, because building page tables costs more than a copy. If a sender keeps its shared view, or
// forks, a private mapping takes its place at the same address, and mremap sets the page tables
// aside. A private view is sent on or reused only while /proc/self/pagemap shows none of its pages
// as written.
#include "codec/memory.h"

namespace asyncdag {

namespace {

// Each takes up to five of the 65,530 mappings that Linux allows a process by default.
constexpr std::size_t kMostAliases = 4096;

std::uint64_t spare_key(BlockId block, bool is_private) {
  return std::uint64_t{block} * 2 + is_private;
}

}  // namespace

nb::object Memory::lend(std::size_t size) {
  const nb::object lease = allocate(size, Priority::kSpare);
  nb::object loan = lease ? view(Lease::of(lease), /*is_alone=*/true, /*writable=*/true) : lease;
  return loan ? loan : nb::none();
}

bool Memory::is_sole_holder(const Lease& lease) {
  return Py_REFCNT(const_cast<PyObject*>(&lease.ob_base)) == 1 &&
         arena().block(lease.block).leases.load() == 1;
}

nb::object Memory::view(const Lease& lease, bool is_alone, bool writable) {
  std::unique_ptr<Alias> alias = has_left_ ? nullptr : alias_of(lease.block, !is_alone);
  if (!alias) return {};
  arena().add_lease(lease.block);
  return new_lease(lease.block, writable, std::move(alias));
}

std::unique_ptr<Alias> Memory::alias_of(BlockId block, bool is_private) {
  if (const auto spare = spare_aliases_.find(spare_key(block, is_private));
      spare != spare_aliases_.end() && !spare->second.empty()) {
    std::unique_ptr<Alias> alias = std::move(spare.value().back());
    return spare.value().pop_back(), std::move(alias);
  }
  if (Alias::count() >= kMostAliases) {
    for (Memory* memory : all()) {
      if (!memory->spare_aliases_.empty()) memory->spare_aliases_.clear();
    }
  }
  return Alias::count() < kMostAliases ? Alias::map(arena().range_of(block), is_private) : nullptr;
}

nb::object Memory::freeze(Lease& view, std::size_t size) {
  Alias& alias = *view.alias;
  if (has_left_) return {};
  if (alias.is_private()) {
    if (!alias.is_unwritten(view.size, page_map_)) return {};
    view.stays_unwritten = Py_REFCNT(&view.ob_base) == 1;
  } else if (!is_sole_holder(view)) {
    if (size < Alias::kSmallestMoved) return {};
    alias.make_private();
    if (!alias.is_private()) return {};
  }
  arena().add_lease(view.block);
  return accept(view.block);
}

void Memory::make_views_private() {
  for (const auto& [data, view] : views_) view->alias->make_private();
}

void Memory::keep_spare(Lease& view) {
  std::unique_ptr<Alias> alias = std::move(view.alias);
  if (has_left_) return;
  if (!alias->recycle() && !view.stays_unwritten && !alias->is_unwritten(view.size, page_map_))
    return;
  const std::uint64_t key = spare_key(view.block, alias->is_private());
  spare_aliases_[key].push_back(std::move(alias));
}

}  // namespace asyncdag
