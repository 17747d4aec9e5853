// This process's share of a graph's memory: its mapping and its leases on blocks.
#pragma once

#include <map>
#include <memory>

#include "codec/python.h"
#include "core/copy.h"
#include "core/region.h"

namespace asyncdag {

class Memory;

// A Python object that exports one block as a buffer. A process has at most one for each mapping
// of a block, and every array over the block keeps it alive, so its reference count says who can
// still look.
struct Lease {
  PyObject_HEAD
  std::shared_ptr<Memory> memory;
  std::unique_ptr<Alias> alias;  // Null if `data` lies in the arena's own mapping.
  BlockId block;
  char* data;
  std::size_t size;
  bool writable;

  static Lease& of(nb::handle object) { return *reinterpret_cast<Lease*>(object.ptr()); }
  static nb::object create_type();
};

class Memory : public std::enable_shared_from_this<Memory> {
 public:
  Memory(int file, int budget_file, Shape shape, std::uint32_t seat);
  ~Memory();

  Region& region() { return region_; }
  Arena& arena() { return region_.arena(); }
  Seat& own_seat() { return region_.seat(seat_); }
  std::uint32_t seat() const { return seat_; }

  // Returns a Lease on a new block, or a null object if the claim does not reach that far.
  nb::object allocate(std::size_t size, Claim claim);
  // Wraps a lease that a writer took out for this process.
  nb::object accept(BlockId block, bool writable);
  // The Lease under these bytes, or null.
  Lease* lease_under(const char* data, std::size_t size) const;
  void release(Lease& lease);

  // These three are in loans.cpp. A writable Lease on a new block, or None if memory is short.
  nb::object lend(std::size_t size);
  // A writable Lease on a block that others read, or None if a copy would serve better.
  nb::object private_view(const Lease& lease);
  // A read-only Lease whose block holds these bytes of a writable one for good, or a null object.
  nb::object freeze(Lease& lease, const char* data, std::size_t size);

  // Stops using the graph. Leases that exist stay valid for as long as they are held.
  void leave();
  bool has_left() const { return has_left_; }

  // A parent holds these while its forked child lives; the child gives up all its rights.
  static nb::list prepare_for_fork();
  static void disown_all();

 private:
  nb::object new_lease(BlockId block, bool writable, std::unique_ptr<Alias> alias);
  // Their arrays become ordinary memory, which a forked child gets its own copy of.
  void end_loans();
  void keep_spare(BlockId block, std::unique_ptr<Alias> alias);

  static inline std::size_t aliases_in_use_ = 0;

  Region region_;
  std::uint32_t seat_;
  std::map<const char*, Lease*> leases_;
  // Shared aliases that nothing points into, kept for their page tables.
  std::map<BlockId, std::unique_ptr<Alias>> spare_aliases_;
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
