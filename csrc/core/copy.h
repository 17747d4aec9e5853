// Copying payloads at the speed of memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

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

inline void copy_payload(char* to, const char* from, std::size_t size) {
#if defined(__x86_64__)
  // Beyond the cache, stores that bypass it save reading the destination first. glibc sets its
  // own threshold from the whole socket's cache, which is far too high on servers.
  constexpr std::size_t kBeyondCache = 16 << 20;
  if (size >= kBeyondCache && reinterpret_cast<std::uintptr_t>(to) % 64 == 0) {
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

}  // namespace asyncdag
