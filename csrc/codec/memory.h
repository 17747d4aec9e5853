// This process's hold on a graph's memory: its mapping and its leases on blocks.
#pragma once

#include <tsl/robin_map.h>

#include <map>
#include <memory>
#include <set>

#include "codec/python.h"
#include "core/copy.h"
#include "core/region.h"

namespace asyncdag {

class Memory;

// A Python object that keeps one block from being reused. With an alias it is a view: users' arrays
// point into it and keep it alive, so its reference count says who can still look. Without one it
// is the engine's own, of which a process has at most one for each block.
struct Lease {
  PyObject_HEAD
  std::shared_ptr<Memory> memory;
  std::unique_ptr<Alias> alias;
  BlockId block;
  std::size_t size;
  bool writable;
  bool stays_unwritten;  // It was when nothing pointed into it any more.

  // Raises OSError if the block cannot be mapped.
  char* data() const;

  static Lease& of(nb::handle object) { return *reinterpret_cast<Lease*>(object.ptr()); }
  static nb::object create_type();
};

class Memory : public std::enable_shared_from_this<Memory> {
 public:
  Memory(int file, int budget_file, Shape shape, std::uint32_t process);
  ~Memory();

  Region& region() { return region_; }
  Arena& arena() { return region_.arena(); }
  ProcessStatus& own_status() { return region_.status(process_); }
  std::uint32_t process() const { return process_; }

  // Returns a Lease on a new block, or a null object if the priority does not reach that far.
  nb::object allocate(std::size_t size, Priority priority, std::uint64_t execution = 0);
  // Wraps a lease that a writer took out for this process.
  nb::object accept(BlockId block);
  // The view under these bytes, or null.
  Lease* view_under(const char* data, std::size_t size) const;
  void release(Lease& lease);

  // These four are in views.cpp. A writable view of a new block, or None if memory is short.
  nb::object lend(std::size_t size);
  // Whether the one reference that the caller has is the only way to the block.
  bool is_sole_holder(const Lease& lease);
  // A null object if the bytes have to be copied instead.
  nb::object view(const Lease& lease, bool is_alone, bool writable);
  // The engine's own Lease on a block that has the view's bytes for good, or a null object. The
  // caller wants to send `size` of them, and must then drop its reference to the view.
  nb::object freeze(Lease& view, std::size_t size);

  // Stops using the graph. Leases that exist stay valid for as long as they are held.
  void leave();
  bool holds_blocks() const { return !own_leases_.empty() || !views_.empty(); }
  bool has_left() const { return has_left_; }

  // A parent holds these while its forked child lives; the child gives up all its rights.
  static nb::list prepare_for_fork();
  static void disown_all();

 private:
  static std::set<Memory*>& all();

  nb::object new_lease(BlockId block, bool writable, std::unique_ptr<Alias> alias);
  std::vector<Lease*> leases() const;
  // For when the file is about to be closed, or this process to fork.
  void stand_alone();
  std::unique_ptr<Alias> alias_of(BlockId block, bool is_private);
  void make_views_private();
  void keep_spare(Lease& view);

  Region region_;
  std::uint32_t process_;
  tsl::robin_map<BlockId, Lease*> own_leases_;
  std::map<const char*, Lease*> views_;
  // Aliases that nothing points into, kept for their page tables.
  tsl::robin_map<std::uint64_t, std::vector<std::unique_ptr<Alias>>> spare_aliases_;
  PageMap page_map_;
  bool has_left_ = false;
  bool is_disowned_ = false;
};

// Getting the GIL back from a busy thread takes milliseconds, so shorter copies keep it.
inline constexpr std::size_t kLongCopy = 1 << 20;

inline void copy_bytes(char* to, const char* from, std::size_t size) {
  if (size < kLongCopy) [[likely]]
    return copy_inline(to, from, size);
  without_gil([=] { copy_payload(to, from, size); });
}

}  // namespace asyncdag
