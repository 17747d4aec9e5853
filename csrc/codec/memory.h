// This process's share of a graph's memory: its mapping and its leases on blocks.
#pragma once

#include <map>
#include <memory>

#include "codec/python.h"
#include "core/region.h"

namespace asyncdag {

class Memory;

// A Python object that exports one block as a buffer. A process has at most one for each block,
// and every array over the block keeps it alive, so its reference count says who can still look.
struct Lease {
  PyObject_HEAD
  std::shared_ptr<Memory> memory;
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

  // Stops using the graph. Leases that exist stay valid for as long as they are held.
  void leave();
  bool has_left() const { return has_left_; }

  // A parent holds these while its forked child lives; the child gives up all its rights.
  static nb::list leases_in_process();
  static void disown_all();

 private:
  Region region_;
  std::uint32_t seat_;
  std::map<const char*, Lease*> leases_;
  bool has_left_ = false;
  bool is_disowned_ = false;
};

// memcpy that lets other threads run meanwhile, if it is long enough to matter.
void copy_bytes(char* to, const char* from, std::size_t size);

}  // namespace asyncdag
