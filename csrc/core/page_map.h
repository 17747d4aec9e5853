// Asks the kernel whether this process has written to a private mapping of a file.
#pragma once

#include <sys/resource.h>

#include <algorithm>
#include <memory>

#include "core/mapping.h"

namespace asyncdag {

class PageMap {
 public:
  PageMap() = default;
  PageMap(const PageMap&) = delete;
  ~PageMap() { close(); }

  void close() {
    if (file_ >= 0) ::close(std::exchange(file_, -1));
  }

  // False if any of these pages is a copy, or if the kernel does not say.
  bool is_unwritten(const char* start, std::size_t size) {
    // See Documentation/admin-guide/mm/pagemap.rst in Linux.
    constexpr std::uint64_t kPresentOrSwapped = 3ul << 62, kOfTheFile = 1ul << 61;
    if (file_ < 0) file_ = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    const std::size_t count = round_up(size, kPageBytes) / kPageBytes;
    const auto pages = std::make_unique_for_overwrite<std::uint64_t[]>(count);
    const ssize_t wanted = count * sizeof pages[0];
    const off_t position = reinterpret_cast<std::uintptr_t>(start) / kPageBytes * sizeof pages[0];
    return pread(file_, pages.get(), wanted, position) == wanted &&
           std::none_of(pages.get(), pages.get() + count, [](std::uint64_t page) {
             return page & kPresentOrSwapped && !(page & kOfTheFile);
           });
  }

  // The first write to a page is a fault, so nothing was written while this count stays the same.
  // It is zero in sandboxes that do not count.
  static long faults() {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
  }

 private:
  int file_ = -1;
};

}  // namespace asyncdag
