// The two ends of an edge in shared memory.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "codec/message.h"

namespace asyncdag {

// The doorbells of the seats that this process writes to, and its own.
class Doorbells {
 public:
  Doorbells(Region& region, const std::unordered_map<std::uint32_t, int>& eventfds);
  Doorbell of(std::uint32_t seat) const;
  void ring_all_regardless() const;

 private:
  Region& region_;
  std::unordered_map<std::uint32_t, Descriptor> eventfds_;
};

struct OutboxSpec {
  std::uint32_t ring;
  std::vector<std::uint32_t> readers;
  nb::object landing;  // The device that `with_tensor_transport` names, or None.
};

class Outbox {
 public:
  Outbox(Memory& memory, const Doorbells& doorbells, const OutboxSpec& spec);

  std::uint32_t ring_index() const { return ring_index_; }

  std::uint64_t bytes_sent() const { return bytes_sent_; }

  void encode(nb::handle value, Draft& draft) const {
    asyncdag::encode(value, &memory_, landing_, draft);
  }
  // Moves the draft's payloads into the arena. False means that memory is short; call again.
  // Drop the value first: a view that nothing else refers to is sent without a copy.
  bool prepare(Draft& draft, Claim claim, std::uint64_t execution);
  // Copies what prepare() has not, so that the value may change while the draft waits.
  void snapshot(Draft& draft) const;
  // Atomic (GIL-1), and cannot fail.
  void publish(Draft& draft, std::uint64_t execution);

 private:
  // Whether the buffer can go without a copy. If so, nothing can change it from here on.
  bool keep_in_place(Draft::Buffer& buffer) const;
  void append_tables(Draft& draft) const;

  Memory& memory_;
  Ring ring_;
  std::uint32_t ring_index_;
  std::vector<Doorbell> readers_;
  nb::object landing_;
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
