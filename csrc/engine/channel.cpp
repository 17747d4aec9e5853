#include "engine/channel.h"

namespace asyncdag {

namespace {

// Past this, a new definition travels with each message that uses it.
constexpr std::size_t kMostDefinitionBytesPerEdge = 2 << 20;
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
      landing_(spec.landing) {
  for (const std::uint32_t seat : spec.readers) readers_.push_back(doorbells.of(seat));
}

bool Outbox::keep_in_place(Draft::Buffer& buffer) const {
  if (!buffer.is_leased) return false;
  Lease& lease = Lease::of(buffer.owner);
  if (!lease.alias) return true;
  const std::size_t offset = buffer.data - lease.data();
  if (buffer.size * kLargestWasteFactor < lease.size || offset % kAlignment) return false;
  nb::object frozen = memory_.freeze(lease, buffer.size);
  if (!frozen) return false;
  buffer.data = Lease::of(frozen).data() + offset;
  buffer.owner = std::move(frozen);
  return true;
}

bool Outbox::prepare(Draft& draft, Claim claim, std::uint64_t execution) {
  if (draft.is_prepared) return true;
  for (Draft::Buffer& buffer : draft.buffers) {
    if (keep_in_place(buffer)) {
      memory_.arena()
          .block(Lease::of(buffer.owner).block)
          .execution.store(execution, std::memory_order_relaxed);
      continue;
    }
    nb::object block = memory_.allocate(buffer.size, claim, execution);
    if (!block) return false;
    buffer.copy_to(Lease::of(block).data(), block);
    buffer.data = Lease::of(block).data();
    buffer.owner = std::move(block);
    buffer.is_leased = true;
  }
  const std::size_t stream_size = draft.stream.size();
  if (!draft.buffers.empty() || !draft.definitions.empty()) append_tables(draft);
  if (draft.stream.size() > Slot::kBodyBytes) {
    draft.body = memory_.allocate(draft.stream.size(), claim, execution);
    if (!draft.body) {
      draft.stream.shrink_to(stream_size);
      return false;
    }
    copy_bytes(Lease::of(draft.body).data(), draft.stream.data(), draft.stream.size());
    draft.flags |= kSpilled;
  }
  return draft.is_prepared = true;
}

void Outbox::snapshot(Draft& draft) const {
  for (Draft::Buffer& buffer : draft.buffers) {
    if (!keep_in_place(buffer)) buffer.snapshot();
  }
}

void Outbox::append_tables(Draft& draft) const {
  const Trailer trailer{draft.stream.size(), static_cast<std::uint32_t>(draft.buffers.size()),
                        static_cast<std::uint32_t>(draft.definitions.size())};
  for (const Draft::Buffer& buffer : draft.buffers) {
    const Lease& lease = Lease::of(buffer.owner);
    draft.stream.put(BufferEntry{static_cast<std::uint64_t>(buffer.data - lease.data()),
                                 buffer.size, lease.block, 0});
  }
  draft.keeps_definitions = definition_bytes_sent_ < kMostDefinitionBytesPerEdge;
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
    for (const auto& definition : draft.definitions) {
      if (definitions_sent_.insert(definition->token).second)
        definition_bytes_sent_ += definition->pickled.size();
    }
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
    take_spilled_body(Cursor(slot.body).take<BlockId>(), message);
  } else {
    message.small_body.assign(slot.body, message.envelope.size);
  }
  ring_.pop();
  if (message.envelope.flags & kHasTables) read_tables(message);
  return message;
}

// Its tables have to be read even if the process can map no more.
void Inbox::take_spilled_body(BlockId block, Received& message) {
  const nb::object lease = memory_.accept(block);
  if (memory_.arena().try_to_map(block)) {
    message.spilled_body = lease;
    return;
  }
  const Alias::Range range = memory_.arena().range_of(block);
  message.small_body.resize(Lease::of(lease).size);
  for (std::size_t done = 0; done < message.small_body.size();) {
    const ssize_t count = pread(range.file, &message.small_body[done],
                                message.small_body.size() - done, range.offset + done);
    if (count <= 0) throw_errno("cannot read the graph's memory");
    done += count;
  }
}

void Inbox::read_tables(Received& message) {
  const std::string_view body = message.body();
  const Trailer trailer = trailer_of(body);
  Cursor cursor(body.data() + trailer.tables_offset);
  message.buffers.reserve(trailer.buffers);
  for (std::uint32_t i = 0; i < trailer.buffers; ++i) {
    const auto entry = cursor.take<BufferEntry>();
    if (entry.block == kNoBlock) continue;
    message.buffers.push_back({memory_.accept(entry.block), entry.offset});
  }
  for (std::uint32_t i = 0; i < trailer.definitions; ++i) {
    const auto entry = cursor.take<DefinitionEntry>();
    const char* pickled = cursor.skip(entry.pickled_size);
    if (const auto known = definitions_.find(entry.token); known != definitions_.end()) {
      message.definitions.push_back(known->second);
      continue;
    }
    message.definitions.push_back(std::make_shared<const Definition>(
        Definition{entry.token, std::string(pickled, entry.pickled_size)}));
    if (entry.is_kept) definitions_.emplace(entry.token, message.definitions.back());
  }
}

}  // namespace asyncdag
