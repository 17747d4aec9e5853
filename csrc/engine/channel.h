// The two ends of an edge in shared memory.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "codec/message.h"
#include "core/publisher.h"

namespace asyncdag {

struct OutboxSpec {
  std::uint32_t edge, ring;
  std::vector<std::uint32_t> readers;
  nb::object target_device;  // The device that `with_tensor_transport` names, or None.
  // A router sends each message another way, so no message can rely on an earlier one.
  bool repeats_definitions;
  SPEC_FIELDS(edge, ring, readers, target_device, repeats_definitions)
};

class Outbox {
 public:
  Outbox(Memory& memory, const Doorbells& doorbells, const OutboxSpec& spec);

  std::uint32_t edge() const { return edge_; }

  std::uint64_t bytes_sent() const { return bytes_sent_; }

  void encode(nb::handle value, Encoded& encoded) const {
    asyncdag::encode(value, &memory_, target_device_, encoded);
  }
  // Moves the message's payloads into the arena. False means that memory is short; call again.
  // Drop the value first: a view that nothing else refers to is sent without a copy.
  bool prepare(Encoded& encoded, Priority priority, std::uint64_t execution);
  // Copies what prepare() has not, so that the value may change while the message waits.
  void snapshot(Encoded& encoded) const;
  // Atomic (GIL-1), and cannot fail.
  void publish(Encoded& encoded, std::uint64_t execution);

 private:
  // Whether the buffer can go without a copy. If so, nothing can change it from here on.
  bool keep_in_place(Encoded::Buffer& buffer) const;
  void append_tables(Encoded& encoded) const;

  Memory& memory_;
  Publisher publisher_;
  std::uint32_t edge_;
  nb::object target_device_;
  bool repeats_definitions_;
  std::uint64_t bytes_sent_ = 0;
  std::unordered_set<std::uint64_t> definitions_sent_;
  std::size_t definition_bytes_sent_ = 0;
};

class Inbox {
 public:
  Inbox(Memory& memory, std::uint32_t ring) : memory_(memory), ring_(memory.region().ring(ring)) {}

  bool has_message() const { return ring_.has_message(); }
  // Atomic (GIL-1). Every message must be taken, since it may define classes for later ones.
  Received take();

 private:
  void take_spilled_body(BlockId block, Received& message);
  void read_tables(Received& message);

  Memory& memory_;
  Ring ring_;
  std::unordered_map<std::uint64_t, std::shared_ptr<const Definition>> definitions_;
};

}  // namespace asyncdag
