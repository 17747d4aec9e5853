// A value on its way out (Encoded) and on its way in (Received), and the format between them.
//
// A message is a stream of tagged items. Large payloads stay out of it and are listed as buffers;
// the definitions of classes and other globals are listed too.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#include "codec/definitions.h"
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
  kCaptured,
  kSeenBefore,
};
// Set on the tag of an item that a later kSeenBefore may name.
inline constexpr std::uint8_t kRemember = 0x80;
// In place of the bytes that each character of a text takes.
inline constexpr std::uint8_t kAscii = 0;

// A smaller payload lies in the stream: copying it costs less than a block and a view.
inline constexpr std::size_t kSmallestShared = 16 << 10;
// Ray aligns large buffers so, and vector instructions and Arrow's readers rely on it.
inline constexpr std::size_t kAlignment = 64;

struct Encoded {
  struct Buffer {
    const char* data;  // Null if `owner` is an array or tensor that has to be gathered.
    std::size_t size;
    nb::object owner;  // A Lease, if `is_leased`.
    bool is_leased;

    // `lease` is the block that `destination` lies in, or None.
    void copy_to(char* destination, nb::handle lease) const;
    // Afterwards `owner` is a bytes object that nobody else has.
    void snapshot();
  };

  Stream stream;
  std::vector<Buffer> buffers;
  Definitions definitions;
  nb::object refs;
  std::uint16_t flags = 0;
  std::uint32_t failed_step = 0;
  std::uint8_t credit = 0;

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
    nb::object owner;  // A Lease, or in a Captured the bytes themselves.
    std::size_t offset;
  };

  Slot::Envelope envelope{};
  std::string small_body;
  nb::object spilled_body;
  std::vector<Buffer> buffers;
  Definitions definitions;

  bool is_failure() const { return envelope.flags & kFailure; }
  std::string_view body() const {
    if (!spilled_body) return small_body;
    return {Lease::of(spilled_body).data(), Lease::of(spilled_body).size};
  }
};

// A value as it was at one moment. Sent in any message of any graph, it arrives as that value.
struct Captured : Received {
  nb::object refs;
};

// The result keeps no reference to the value, only to the owners of its buffers. With `memory`
// null, no buffer can be sent in place.
void encode(nb::handle value, Memory* memory, nb::handle target_device, Encoded& encoded);
Captured capture(nb::handle value, nb::handle target_device);
// Makes new objects each time, so it can be repeated after an interruption, unless this is said to
// be the message's last use.
nb::object decode(const Received& message, bool is_last_use = false);

}  // namespace asyncdag
