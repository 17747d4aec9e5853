// How a message's body lists the blocks that belong to it, so that it can be moved to another host
// without being decoded.
//
// A body is the codec's stream, then a BufferEntry for each buffer, the codec's own list of
// definitions, and a Trailer. All hosts run the same build, so numbers are in native byte order.
#pragma once

#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "core/arena.h"
#include "core/ring.h"

namespace asyncdag {

enum MessageFlag : std::uint16_t {
  kFailure = 1,    // The value describes the exception of Envelope::failed_step.
  kHasTables = 2,  // Without this, the body is only the stream.
  kSpilled = 4,    // The slot names a block that holds the body.
  kHasRefs = 8,    // The value contains ObjectRefs or ActorHandles.
  kDropped = 16,   // The reader's host had no memory for the buffers.
  // These come with kFailure and an empty body. They say why a step has no result.
  kSkipped = 32,      // Its branch was not chosen, or its execution was cancelled.
  kReplicaDied = 64,  // The replica that held it died.
  kNoReplica = 128,   // Its stage has no replica left.
  kEndsBatch = 256,   // From a router to a replica: the last execution of one call.
  kItem = 512,        // More follows. The message that ends a stream has no value of its own.
  kInStream = 1024,   // With kFailure: items of the same execution may still be on their way.
  kStop = 2048,       // With credit: this reader wants no more items.
};
inline constexpr std::uint16_t kWithoutBody = kSkipped | kReplicaDied | kNoReplica;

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

// A message in its slot, as far as it can be read without the codec. It owns one lease on each
// block.
struct RawMessage {
  RawMessage(Arena& arena, const Slot& slot) : arena(arena), envelope(slot.envelope) {
    std::memcpy(slot_body, slot.body, envelope.size);
    if (envelope.flags & kSpilled) blocks.push_back(Cursor(slot_body).take<BlockId>());
    if (!(envelope.flags & kHasTables)) return;
    const Trailer trailer = trailer_of(body());
    Cursor cursor(body().data() + trailer.tables_offset);
    for (std::uint32_t i = 0; i < trailer.buffers; ++i) {
      const auto entry = buffers.emplace_back(cursor.take<BufferEntry>());
      if (entry.block != kNoBlock) blocks.push_back(entry.block);
    }
  }
  RawMessage(const RawMessage&) = delete;
  ~RawMessage() { let_go(); }

  bool is_skipped() const { return envelope.flags & kSkipped; }
  bool has_failed() const { return envelope.flags & kFailure && !is_skipped(); }
  void let_go() {
    for (const BlockId block : std::exchange(blocks, {})) arena.release(block);
  }
  std::span<const char> body() const {
    if (!(envelope.flags & kSpilled)) return {slot_body, envelope.size};
    return {arena.data(blocks[0]), arena.block(blocks[0]).size};
  }

  Arena& arena;
  Slot::Envelope envelope;
  std::vector<BlockId> blocks;
  std::vector<BufferEntry> buffers;
  char slot_body[Slot::kBodyBytes];
};

}  // namespace asyncdag
