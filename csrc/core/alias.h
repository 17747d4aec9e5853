// A second mapping of one block, so that the kernel can keep a holder's writes to itself.
//
// A flag on an array cannot stop its views, torch or native code from writing. A private mapping
// can: whatever is written through it lands on a copy of the page.
#pragma once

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
    std::unique_ptr<Alias> alias = reserve(range);
    return alias && alias->map_in_place(is_private) ? std::move(alias) : nullptr;
  }
  Alias(const Alias&) = delete;
  ~Alias() { munmap(reserved_, range_.size + kTableSpan); }

  char* data() const { return data_; }
  bool is_private() const { return is_private_; }

  // Keeps its address and contents. Returns a shared alias that has taken over its page tables, or
  // null: building them again would cost more than copying the block.
  std::unique_ptr<Alias> make_private_keeping_tables() {
    constexpr int kDontUnmap = 4;  // For shared memory since Linux 5.13.
    std::unique_ptr<Alias> heir = reserve(range_);
    constexpr int kFlags = MREMAP_MAYMOVE | MREMAP_FIXED | kDontUnmap;
    if (heir && mremap(data_, range_.size, range_.size, kFlags, heir->data_) == MAP_FAILED) {
      heir.reset();
    }
    make_private();
    return heir;
  }
  // If the kernel refuses, it stays shared.
  void make_private() {
    if (!is_private_ && !map_in_place(true)) map_in_place(false);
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

  Alias(Range range, char* reserved)
      : range_(range),
        reserved_(reserved),
        data_(reinterpret_cast<char*>(
            round_up(reinterpret_cast<std::uintptr_t>(reserved), kTableSpan))) {}

  static std::unique_ptr<Alias> reserve(Range range) {
    constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void* reserved = mmap(nullptr, range.size + kTableSpan, PROT_NONE, kFlags, -1, 0);
    if (reserved == MAP_FAILED) return nullptr;
    return std::unique_ptr<Alias>(new Alias(range, static_cast<char*>(reserved)));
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

  Range range_;
  char *reserved_, *data_;
  bool is_private_ = false;
};

}  // namespace asyncdag
