// Puts messages in a ring and wakes its readers, for a process or for the gateway.
#pragma once

#include <cstring>
#include <unordered_map>

#include "core/region.h"

namespace asyncdag {

// For each process, the eventfd of its doorbell.
using Eventfds = std::unordered_map<std::uint32_t, int>;

// The doorbells of the processes that this one writes to, and its own.
class Doorbells {
 public:
  Doorbells(Region& region, const Eventfds& eventfds) : region_(region) {
    for (const auto& [process, eventfd] : eventfds) eventfds_.emplace(process, eventfd);
  }
  Doorbell of(std::uint32_t process) const {
    return Doorbell(&region_.status(process).bell, eventfds_.at(process).get());
  }
  void ring_all() const {
    for (const auto& [process, eventfd] : eventfds_) of(process).ring();
  }
  void ring_all_regardless() const {
    for (const auto& [process, eventfd] : eventfds_) of(process).ring_regardless();
  }

 private:
  Region& region_;
  std::unordered_map<std::uint32_t, Descriptor> eventfds_;
};

struct PublisherSpec {
  std::uint32_t ring;
  // A process that reads the ring for several of its steps is listed once for each.
  std::vector<std::uint32_t> readers;
  SPEC_FIELDS(ring, readers)
};

class Publisher {
 public:
  Publisher(Region& region, const Doorbells& doorbells, std::uint32_t ring,
            const std::vector<std::uint32_t>& readers)
      : arena_(region.arena()), ring_(region.ring(ring)) {
    for (const std::uint32_t process : readers) {
      readers_.push_back(doorbells.of(process));
      if (const Ledger ledger = region.ledger_of(process)) ledgers_.push_back(ledger);
    }
  }

  // Call this for each block of a message before publishing it.
  void lease_to_readers(BlockId block) {
    arena_.add_leases_for_others(block, readers_.size());
    for (const Ledger ledger : ledgers_) ++ledger[block];
  }

  // The body of a spilled message is the id of the block that holds it.
  void publish(Slot::Envelope envelope, const void* body, std::size_t size) {
    Slot& slot = ring_.free_slot();
    slot.envelope = envelope;
    slot.envelope.size = size;
    if (size) std::memcpy(slot.body, body, size);  // An empty body may be null.
    ring_.publish(slot, readers_.size());
    for (const Doorbell& reader : readers_) reader.ring();
  }

 private:
  Arena& arena_;
  Ring ring_;
  std::vector<Doorbell> readers_;
  std::vector<Ledger> ledgers_;
};

}  // namespace asyncdag
