// A second mapping of one block, so that the kernel can keep a holder's writes to itself.
//
// A flag on an array cannot stop its views, torch or native code from writing. A private mapping
// can: whatever is written through it lands on a copy of the page.
#pragma once

#include <sys/syscall.h>

#include <algorithm>
#include <memory>

#include "core/mapping.h"

namespace asyncdag {

class Alias {
 public:
  // A range of the graph's file.
  struct Range {
    int file;
    std::uint64_t offset, size;
  };

  // Null if the process can map no more.
  static std::unique_ptr<Alias> map(Range range, bool is_private) {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* reserved = mmap(nullptr, reserved_bytes(range), PROT_NONE, kFlags, -1, 0);
    if (reserved == MAP_FAILED) return nullptr;
    std::unique_ptr<Alias> alias(new Alias(range, static_cast<char*>(reserved)));
    return alias->map_in_place(is_private) ? std::move(alias) : nullptr;
  }
  Alias(const Alias&) = delete;
  ~Alias() { munmap(reserved_, reserved_bytes(range_)); }

  char* data() const { return data_; }
  bool is_private() const { return is_private_; }

  // Keeps its address and contents. If the kernel refuses, it stays shared.
  void make_private() {
    if (is_private_) return;
    // The page tables are set aside, because building them again costs more than a copy.
    static const bool is_possible = can_move_shared_tables();
    has_tables_aside_ = is_possible && mremap(data_, range_.size, range_.size,
                                              kMoveTables | MREMAP_FIXED, aside_) != MAP_FAILED;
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

  // Whether these bytes of a private alias are certainly still the block's own.
  bool is_unwritten(const char* bytes, std::size_t size) const {
    // See Documentation/admin-guide/mm/pagemap.rst in Linux.
    constexpr std::uint64_t kPresentOrSwapped = 3ul << 62, kOfTheFile = 1ul << 61;
    const std::uint64_t address = reinterpret_cast<std::uintptr_t>(bytes);
    const std::uint64_t first = address / kPageBytes;
    const std::size_t count = (address + size - 1) / kPageBytes - first + 1;
    const auto pages = std::make_unique_for_overwrite<std::uint64_t[]>(count);
    const int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (pagemap < 0) return false;
    const ssize_t wanted = count * sizeof pages[0];
    const bool is_read = pread(pagemap, pages.get(), wanted, first * sizeof pages[0]) == wanted;
    close(pagemap);
    return is_read && std::none_of(pages.get(), pages.get() + count, [](std::uint64_t page) {
             return page & kPresentOrSwapped && !(page & kOfTheFile);
           });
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

  static std::uint64_t reserved_bytes(Range range) {
    return 2 * round_up(range.size, kTableSpan) + kTableSpan;
  }

  Alias(Range range, char* reserved)
      : range_(range),
        reserved_(reserved),
        data_(reinterpret_cast<char*>(
            round_up(reinterpret_cast<std::uintptr_t>(reserved), kTableSpan))),
        aside_(data_ + round_up(range.size, kTableSpan)) {}

  bool map_in_place(bool is_private) {
    const int flags = (is_private ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED | MAP_NORESERVE;
    if (mmap(data_, range_.size, PROT_READ | PROT_WRITE, flags, range_.file, range_.offset) ==
        MAP_FAILED) {
      return false;
    }
    is_private_ = is_private;
    return true;
  }

  Range range_;
  char *reserved_, *data_, *aside_;
  bool is_private_ = false, has_tables_aside_ = false;
};

}  // namespace asyncdag
