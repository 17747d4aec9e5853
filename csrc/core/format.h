// How a message's body lists the blocks that belong to it, so that it can be moved to another host
// without being decoded.
//
// A body is the codec's stream, then a BufferEntry for each buffer, the codec's own list of
// definitions, and a Trailer. All hosts run the same build, so numbers are in native byte order.
#pragma once

#include <cstring>
#include <span>
#include <utility>

#include "core/arena.h"

namespace asyncdag {

enum MessageFlag : std::uint16_t {
  kFailure = 1,    // The value describes the exception of Envelope::failed_step.
  kHasTables = 2,  // Without this, the body is only the stream.
  kSpilled = 4,    // The slot names a block that holds the body.
  kHasRefs = 8,    // The value contains ObjectRefs or ActorHandles.
  kDropped = 16,   // The reader's host had no memory for the buffers.
};

struct BufferEntry {
  std::uint64_t offset, size;
  BlockId block;
  std::uint32_t unused;
};

struct Trailer {
  std::uint64_t tables_offset;
  std::uint32_t buffers, definitions;
};

class Cursor {
 public:
  explicit Cursor(const char* position) : position_(position) {}

  const char* skip(std::size_t size) { return std::exchange(position_, position_ + size); }
  template <typename Number>
  Number take() {
    Number number;
    std::memcpy(&number, skip(sizeof number), sizeof number);
    return number;
  }

 private:
  const char* position_;
};

inline Trailer trailer_of(std::span<const char> body) {
  return Cursor(body.data() + body.size() - sizeof(Trailer)).take<Trailer>();
}

}  // namespace asyncdag
