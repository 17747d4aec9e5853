// A value on its way out (Draft) and on its way in (Received), and the format between them.
//
// A message is a stream of tagged items. Large payloads stay out of it and are listed as buffers;
// the definitions of classes and other globals are listed too.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "codec/classes.h"
#include "codec/memory.h"
#include "codec/stream.h"
#include "core/format.h"

namespace asyncdag {

enum class Tag : std::uint8_t {
  kNone,
  kTrue,
  kFalse,
  kSmallInt,
  kInt,
  kHugeInt,
  kFloat,
  kScalar,
  kBytes,
  kByteArray,
  kStr,
  kName,
  kArray,
  kTensor,
  kBuffer,
  kList,
  kTuple,
  kDict,
  kSet,
  kDefined,
  kInstance,
  kEnum,
  kNamedTuple,
  kReduced,
  kPickled,
  kSeenBefore,
};
// Set on the tag of an item that a later kSeenBefore may name.
inline constexpr std::uint8_t kRemember = 0x80;
// In place of the bytes that each character of a text takes.
inline constexpr std::uint8_t kAscii = 0;

// A block is whole pages, so a smaller array lies in the stream.
inline constexpr std::size_t kSmallestSharedArray = 1 << 10;
// Bytes and text are copied out anyway; a block of their own only saves one pass.
inline constexpr std::size_t kSmallestSharedText = 16 << 10;

struct Draft {
  struct Buffer {
    const char* data;  // Null if `owner` is an array or tensor that has to be gathered.
    std::size_t size;
    nb::object owner;  // The Lease, if `is_leased`.
    bool is_leased;
    bool wants_writing;

    // `lease` is the block that `destination` lies in, or None.
    void copy_to(char* destination, nb::handle lease) const;
  };

  Stream stream;
  std::vector<Buffer> buffers;
  std::vector<std::shared_ptr<Definition>> definitions;
  nb::object refs;
  std::uint16_t flags = 0;
  std::uint32_t failed_step = 0;

  // Filled by Outbox::prepare().
  bool is_prepared = false;
  bool keeps_definitions = false;
  nb::object body;

  std::size_t size() const {
    std::size_t total = stream.size();
    for (const Buffer& buffer : buffers) total += buffer.size;
    return total;
  }
};

struct Received {
  struct Buffer {
    nb::object lease;
    std::size_t offset;
  };

  Slot::Envelope envelope{};
  std::string small_body;
  nb::object spilled_body;
  std::vector<Buffer> buffers;
  std::vector<std::shared_ptr<Definition>> definitions;

  bool is_failure() const { return envelope.flags & kFailure; }
  std::string_view body() const {
    if (!spilled_body) return small_body;
    return {Lease::of(spilled_body).data, Lease::of(spilled_body).size};
  }
};

// The draft keeps no reference to the value, only to the owners of its buffers.
void encode(nb::handle value, Memory& memory, nb::handle landing, Draft& draft);
// Makes new objects each time, so it can be repeated after an interruption.
nb::object decode(const Received& message);

}  // namespace asyncdag
