// A second mapping of one block, so that the kernel can keep a holder's writes to itself.
//
// A flag on an array cannot stop its views, torch or native code from writing. A private mapping
// can: whatever is written through it lands on a copy of the page.
#pragma once

#include <sys/syscall.h>

#include <atomic>
#include <memory>
#include <span>

#include "core/page_map.h"

namespace asyncdag {

class Alias {
 public:
  // A range of the graph's file.
  struct Range {
    int file;
    std::uint64_t offset, size;
  };

  // Below this, a copy costs less than making a shared alias private.
  static constexpr std::size_t kSmallestMoved = 1 << 20;

  // Null if the process can map no more.
  static std::unique_ptr<Alias> map(Range range, bool is_private) {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    const bool may_move = !is_private && range.size >= kSmallestMoved;
    const std::uint64_t size =
        may_move ? 2 * round_up(range.size, kTableSpan) + kTableSpan : range.size;
    void* reserved = mmap(nullptr, size, PROT_NONE, kFlags, -1, 0);
    if (reserved == MAP_FAILED) return nullptr;
    std::unique_ptr<Alias> alias(new Alias(range, {static_cast<char*>(reserved), size}));
    return alias->map_in_place(is_private) ? std::move(alias) : nullptr;
  }
  Alias(const Alias&) = delete;
  ~Alias() { munmap(reserved_.data(), reserved_.size()), --count_; }

  static std::size_t count() { return count_; }

  char* data() const { return data_; }
  bool is_private() const { return is_private_; }

  // Keeps its address and contents. If the kernel refuses, it stays shared.
  void make_private() {
    if (is_private_) return;
    // The page tables are set aside, because building them again costs more than a copy.
    static const bool is_possible = can_move_shared_tables();
    has_tables_aside_ =
        aside_ && is_possible &&
        mremap(data_, range_.size, range_.size, kMoveTables | MREMAP_FIXED, aside_) != MAP_FAILED;
    if (!map_in_place(true)) map_in_place(false);
  }

  // Call once nothing points into it. Returns whether it is shared again, perhaps at a new address.
  bool recycle() {
    if (is_private_ && std::exchange(has_tables_aside_, false)) {
      madvise(data_, range_.size, MADV_DONTNEED);
      std::swap(data_, aside_);
      is_private_ = false;
    }
    return !is_private_;
  }

  // Whether the first `size` bytes of a private alias are certainly still the block's own. Nothing
  // may have been able to write beyond them since the last call.
  bool is_unwritten(std::size_t size, PageMap& page_map) {
    // Counting faults costs as much as looking at this many bytes' pages.
    constexpr std::size_t kSmallestCounted = 256 << 10;
    const long faults = size >= kSmallestCounted ? PageMap::faults() : 0;
    if (faults != 0 && faults == faults_when_unwritten_) return true;
    if (!page_map.is_unwritten(data_, size)) return false;
    faults_when_unwritten_ = faults;
    return true;
  }

 private:
  // The memory under one page table. The kernel moves whole tables between aligned addresses.
  static inline const std::uint64_t kTableSpan = kPageBytes * (kPageBytes / sizeof(void*));

  static constexpr int kMoveTables = MREMAP_MAYMOVE | 4;  // MREMAP_DONTUNMAP

  // Before Linux 5.13 a move to a fixed place fails, but only after it has unmapped that place.
  static bool can_move_shared_tables() {
    void* page = mmap(nullptr, kPageBytes, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) return false;
    const long moved = syscall(SYS_mremap, page, kPageBytes, kPageBytes, kMoveTables, 0);
    munmap(page, kPageBytes);
    return moved != -1 && munmap(reinterpret_cast<void*>(moved), kPageBytes) == 0;
  }

  Alias(Range range, std::span<char> reserved)
      : range_(range), reserved_(reserved), data_(reserved.data()) {
    ++count_;
    if (reserved.size() == range.size) return;
    data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<std::uintptr_t>(data_), kTableSpan));
    aside_ = data_ + round_up(range.size, kTableSpan);
  }

  bool map_in_place(bool is_private) {
    const int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED | MAP_NORESERVE;
    if (mmap(data_, range_.size, PROT_READ | PROT_WRITE, flags, range_.file, range_.offset) ==
        MAP_FAILED) {
      return false;
    }
    is_private_ = is_private;
    return true;
  }

  static inline std::atomic<std::size_t> count_ = 0;

  Range range_;
  std::span<char> reserved_;
  char *data_, *aside_ = nullptr;
  long faults_when_unwritten_ = 0;
  bool is_private_ = false, has_tables_aside_ = false;
};

}  // namespace asyncdag
