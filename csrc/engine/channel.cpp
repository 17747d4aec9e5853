#include "engine/channel.h"

namespace asyncdag {

namespace {

// Past this, a new definition travels with each message that uses it.
constexpr std::size_t kMostDefinitionsPerEdge = 1024;
// A smaller slice is copied, or keeping it would pin far more memory than it shows.
constexpr std::size_t kLargestWasteFactor = 8;

struct DefinitionEntry {
  std::uint64_t token;
  std::uint32_t pickled_size;  // Zero if an earlier message defined it.
  std::uint32_t is_kept;
};

}  // namespace

Doorbells::Doorbells(Region& region, const std::unordered_map<std::uint32_t, int>& eventfds)
    : region_(region) {
  for (const auto& [seat, eventfd] : eventfds) eventfds_.emplace(seat, eventfd);
}

Doorbell Doorbells::of(std::uint32_t seat) const {
  return Doorbell(&region_.seat(seat).bell, eventfds_.at(seat).get());
}

void Doorbells::ring_all_regardless() const {
  for (const auto& [seat, eventfd] : eventfds_) of(seat).ring_regardless();
}

Outbox::Outbox(Memory& memory, const Doorbells& doorbells, const OutboxSpec& spec)
    : memory_(memory),
      ring_(memory.region().ring(spec.ring)),
      ring_index_(spec.ring),
      has_one_consumer_(spec.has_one_consumer),
      landing_(spec.landing) {
  for (const std::uint32_t seat : spec.readers) readers_.push_back(doorbells.of(seat));
}

bool Outbox::keep_in_place(Draft::Buffer& buffer) const {
  if (!buffer.is_leased) return false;
  Lease& lease = Lease::of(buffer.owner);
  if (buffer.size * kLargestWasteFactor < lease.size) return false;
  if (!lease.writable && !(buffer.wants_writing && has_one_consumer_)) return true;
  const bool is_sole_holder =
      Py_REFCNT(buffer.owner.ptr()) == 1 && memory_.arena().block(lease.block).leases.load() == 1;
  if (is_sole_holder && !(lease.alias && lease.alias->is_private())) return true;
  nb::object frozen = memory_.freeze(lease, buffer.data, buffer.size);
  if (!frozen) return false;
  buffer.data = Lease::of(frozen).data + (buffer.data - lease.data);
  buffer.owner = std::move(frozen);
  buffer.wants_writing = false;
  return true;
}

bool Outbox::prepare(Draft& draft, Claim claim) {
  if (draft.is_prepared) return true;
  for (Draft::Buffer& buffer : draft.buffers) {
    if (keep_in_place(buffer)) continue;
    nb::object block = memory_.allocate(buffer.size, claim);
    if (!block) return false;
    buffer.copy_to(Lease::of(block).data, block);
    buffer.data = Lease::of(block).data;
    buffer.owner = std::move(block);
    buffer.is_leased = true;
  }
  const std::size_t stream_size = draft.stream.size();
  if (!draft.buffers.empty() || !draft.definitions.empty()) append_tables(draft);
  if (draft.stream.size() > Slot::kBodyBytes) {
    draft.body = memory_.allocate(draft.stream.size(), claim);
    if (!draft.body) {
      draft.stream.shrink_to(stream_size);
      return false;
    }
    copy_bytes(Lease::of(draft.body).data, draft.stream.data(), draft.stream.size());
    draft.flags |= kSpilled;
  }
  return draft.is_prepared = true;
}

void Outbox::snapshot(Draft& draft) const {
  for (Draft::Buffer& buffer : draft.buffers) {
    if (keep_in_place(buffer)) continue;
    nb::object copy = owned(PyBytes_FromStringAndSize(nullptr, buffer.size));
    buffer.copy_to(PyBytes_AS_STRING(copy.ptr()), nb::none());
    buffer.data = PyBytes_AS_STRING(copy.ptr());
    buffer.owner = std::move(copy);
    buffer.is_leased = false;
  }
}

void Outbox::append_tables(Draft& draft) const {
  const Trailer trailer{draft.stream.size(), static_cast<std::uint32_t>(draft.buffers.size()),
                        static_cast<std::uint32_t>(draft.definitions.size())};
  for (const Draft::Buffer& buffer : draft.buffers) {
    const Lease& lease = Lease::of(buffer.owner);
    draft.stream.put(BufferEntry{static_cast<std::uint64_t>(buffer.data - lease.data), buffer.size,
                                 lease.block, buffer.wants_writing && has_one_consumer_});
  }
  draft.keeps_definitions = definitions_sent_.size() < kMostDefinitionsPerEdge;
  for (const auto& definition : draft.definitions) {
    const bool is_new = !definitions_sent_.contains(definition->token);
    const std::uint32_t size = is_new ? definition->pickled.size() : 0;
    draft.stream.put(DefinitionEntry{definition->token, size, draft.keeps_definitions});
    draft.stream.append(definition->pickled.data(), size);
  }
  draft.stream.put(trailer);
  draft.flags |= kHasTables;
}

void Outbox::publish(Draft& draft, std::uint64_t execution) {
  Slot& slot = ring_.next();
  bytes_sent_ += draft.size();
  const auto hand_over = [&](nb::object& lease) {
    memory_.arena().add_leases(Lease::of(lease).block, readers_.size());
    lease.reset();
  };
  std::size_t size = 0;
  if (draft.body) {
    std::memcpy(slot.body, &Lease::of(draft.body).block, sizeof(BlockId));
    hand_over(draft.body);
  } else {
    size = draft.stream.size();
    std::memcpy(slot.body, draft.stream.data(), size);
  }
  for (Draft::Buffer& buffer : draft.buffers) hand_over(buffer.owner);
  if (draft.keeps_definitions) {
    for (const auto& definition : draft.definitions) definitions_sent_.insert(definition->token);
  }
  slot.envelope = {execution, draft.failed_step, static_cast<std::uint16_t>(size), draft.flags};
  ring_.publish();
  for (const Doorbell& reader : readers_) reader.ring();
}

Received Inbox::take() {
  const Slot& slot = ring_.next();
  Received message;
  message.envelope = slot.envelope;
  if (message.envelope.flags & kSpilled) {
    message.spilled_body = memory_.accept(Cursor(slot.body).take<BlockId>(), false);
  } else {
    message.small_body.assign(slot.body, message.envelope.size);
  }
  ring_.pop();
  if (message.envelope.flags & kHasTables) read_tables(message);
  return message;
}

void Inbox::read_tables(Received& message) {
  const std::string_view body = message.body();
  const Trailer trailer = trailer_of(body);
  Cursor cursor(body.data() + trailer.tables_offset);
  message.buffers.reserve(trailer.buffers);
  for (std::uint32_t i = 0; i < trailer.buffers; ++i) {
    const auto entry = cursor.take<BufferEntry>();
    if (entry.block == kNoBlock) continue;
    message.buffers.push_back({memory_.accept(entry.block, entry.writable), entry.offset});
  }
  for (std::uint32_t i = 0; i < trailer.definitions; ++i) {
    const auto entry = cursor.take<DefinitionEntry>();
    const char* pickled = cursor.skip(entry.pickled_size);
    if (const auto known = definitions_.find(entry.token); known != definitions_.end()) {
      message.definitions.push_back(known->second);
      continue;
    }
    message.definitions.push_back(std::make_shared<Definition>(
        Definition{entry.token, std::string(pickled, entry.pickled_size), {}}));
    if (entry.is_kept) definitions_.emplace(entry.token, message.definitions.back());
  }
}

}  // namespace asyncdag
