// The growing run of bytes that a message is written into.
//
// Unlike std::string it appends inline, which halves the time for a list of numbers.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <utility>

#include "core/copy.h"

namespace asyncdag {

class Stream {
 public:
  char* data() const { return bytes_.get(); }
  std::size_t size() const { return size_; }
  void shrink_to(std::size_t size) { size_ = size; }

  // Returns the new bytes, which the caller must fill.
  char* extend(std::size_t count) {
    if (count > capacity_ - size_) [[unlikely]]
      grow(count);
    return data() + std::exchange(size_, size_ + count);
  }
  void append(const char* bytes, std::size_t count) { copy_inline(extend(count), bytes, count); }
  template <typename... Numbers>
  void put(Numbers... numbers) {
    char* to = extend((sizeof numbers + ...));
    ((std::memcpy(to, &numbers, sizeof numbers), to += sizeof numbers), ...);
  }

 private:
  static constexpr std::size_t kSmallest = 512;

  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  [[gnu::noinline]] void grow(std::size_t count) {
    const std::size_t capacity = std::max({kSmallest, 2 * capacity_, size_ + count});
    void* grown = std::realloc(data(), capacity);
    if (!grown) throw std::bad_alloc();
    bytes_.release();
    bytes_.reset(static_cast<char*>(grown));
    capacity_ = capacity;
  }

  std::unique_ptr<char, Free> bytes_;
  std::size_t size_ = 0, capacity_ = 0;
};

}  // namespace asyncdag
