// Copying payloads at the speed of memory.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace asyncdag {

// For sizes that are mostly so small that calling memcpy would be the larger part.
inline void copy_inline(char* to, const char* from, std::size_t size) {
  const auto both_ends = [&](std::size_t part) {
    std::memcpy(to, from, part);
    std::memcpy(to + size - part, from + size - part, part);
  };
  if (size < 4 || size > 16) {
    std::copy_n(from, size, to);
  } else {
    size < 8 ? both_ends(4) : both_ends(8);
  }
}

inline void copy_past_cache(char* to, const char* from, std::size_t size) {
#if defined(__x86_64__)
  if (reinterpret_cast<std::uintptr_t>(to) % 64 == 0) {
    for (; size >= 64; size -= 64, to += 64, from += 64) {
      for (int i = 0; i < 4; ++i) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to) + i,
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from) + i));
      }
    }
    // PUBLISH does not order streaming stores by itself.
    _mm_sfence();
  }
#endif
  std::memcpy(to, from, size);
}

// Threads take pieces as they get to run, so the caller never waits for one that has not started.
class SharedCopy {
 public:
  static constexpr std::size_t kBytesForEachThread = 4 << 20;

  static void run(char* to, const char* from, std::size_t size) {
    const std::shared_ptr<SharedCopy> copy(new SharedCopy(to, from, size));
    cpu_set_t cores;
    const std::size_t usable = sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
    try {
      for (auto threads = std::min({usable, size / kBytesForEachThread, kMostThreads}); threads > 1;
           --threads)
        std::thread([copy] { copy->take_pieces(); }).detach();
    } catch (const std::system_error&) {
      // The caller can copy it all by itself.
    }
    copy->take_pieces();
    for (std::uint32_t left; (left = copy->pieces_left_.load()) > 0;) copy->pieces_left_.wait(left);
  }

 private:
  // Beyond the cache, stores that bypass it save reading the destination first. glibc sets its
  // own threshold from the whole socket's cache, which is far too high on servers.
  static constexpr std::size_t kBeyondCache = 16 << 20;
  static constexpr std::size_t kPiece = 512 << 10, kMostThreads = 4;

  SharedCopy(char* to, const char* from, std::size_t size)
      : to_(to), from_(from), size_(size), pieces_left_((size + kPiece - 1) / kPiece) {}

  void take_pieces() {
    for (std::size_t at; (at = taken_.fetch_add(kPiece)) < size_;) {
      const std::size_t size = std::min(kPiece, size_ - at);
      if (size_ >= kBeyondCache) {
        copy_past_cache(to_ + at, from_ + at, size);
      } else {
        std::memcpy(to_ + at, from_ + at, size);
      }
      if (--pieces_left_ == 0) pieces_left_.notify_one();
    }
  }

  char* const to_;
  const char* const from_;
  const std::size_t size_;
  std::atomic<std::size_t> taken_ = 0;
  std::atomic<std::uint32_t> pieces_left_;
};

inline void copy_payload(char* to, const char* from, std::size_t size) {
  if (size >= 2 * SharedCopy::kBytesForEachThread) return SharedCopy::run(to, from, size);
  std::memcpy(to, from, size);
}

}  // namespace asyncdag
