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

Outbox::Outbox(Memory& memory, const Doorbells& doorbells, const OutboxSpec& spec)
    : memory_(memory),
      publisher_(memory.region(), doorbells, spec.ring, spec.readers),
      edge_(spec.edge),
      target_device_(spec.target_device),
      repeats_definitions_(spec.repeats_definitions) {}

bool Outbox::keep_in_place(Encoded::Buffer& buffer) const {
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

bool Outbox::prepare(Encoded& encoded, Priority priority, std::uint64_t execution) {
  if (encoded.is_prepared) return true;
  for (Encoded::Buffer& buffer : encoded.buffers) {
    if (keep_in_place(buffer)) {
      memory_.arena()
          .block(Lease::of(buffer.owner).block)
          .execution.store(execution, std::memory_order_relaxed);
      continue;
    }
    nb::object block = memory_.allocate(buffer.size, priority, execution);
    if (!block) return false;
    buffer.copy_to(Lease::of(block).data(), block);
    buffer.data = Lease::of(block).data();
    buffer.owner = std::move(block);
    buffer.is_leased = true;
  }
  const std::size_t stream_size = encoded.stream.size();
  if (!encoded.buffers.empty() || !encoded.definitions.empty()) append_tables(encoded);
  if (encoded.stream.size() > Slot::kBodyBytes) {
    encoded.body = memory_.allocate(encoded.stream.size(), priority, execution);
    if (!encoded.body) {
      encoded.stream.shrink_to(stream_size);
      return false;
    }
    copy_bytes(Lease::of(encoded.body).data(), encoded.stream.data(), encoded.stream.size());
    encoded.flags |= kSpilled;
  }
  return encoded.is_prepared = true;
}

void Outbox::snapshot(Encoded& encoded) const {
  for (Encoded::Buffer& buffer : encoded.buffers) {
    if (!keep_in_place(buffer)) buffer.snapshot();
  }
}

void Outbox::append_tables(Encoded& encoded) const {
  const Trailer trailer{encoded.stream.size(), static_cast<std::uint32_t>(encoded.buffers.size()),
                        static_cast<std::uint32_t>(encoded.definitions.size())};
  for (const Encoded::Buffer& buffer : encoded.buffers) {
    const Lease& lease = Lease::of(buffer.owner);
    encoded.stream.put(BufferEntry{static_cast<std::uint64_t>(buffer.data - lease.data()),
                                   buffer.size, lease.block, 0});
  }
  encoded.keeps_definitions =
      !repeats_definitions_ && definition_bytes_sent_ < kMostDefinitionBytesPerEdge;
  for (const auto& definition : encoded.definitions) {
    const bool is_new = !definitions_sent_.contains(definition->token);
    const std::uint32_t size = is_new ? definition->pickled.size() : 0;
    encoded.stream.put(DefinitionEntry{definition->token, size, encoded.keeps_definitions});
    encoded.stream.append(definition->pickled.data(), size);
  }
  encoded.stream.put(trailer);
  encoded.flags |= kHasTables;
}

void Outbox::publish(Encoded& encoded, std::uint64_t execution) {
  bytes_sent_ += encoded.size();
  const auto hand_over = [&](nb::object& lease) {
    const BlockId block = Lease::of(lease).block;
    publisher_.lease_to_readers(block);
    lease.reset();
    return block;
  };
  for (Encoded::Buffer& buffer : encoded.buffers) hand_over(buffer.owner);
  if (encoded.keeps_definitions) {
    for (const auto& definition : encoded.definitions) {
      if (definitions_sent_.insert(definition->token).second)
        definition_bytes_sent_ += definition->pickled.size();
    }
  }
  const Slot::Envelope envelope{execution, encoded.failed_step, encoded.credit, 0, encoded.flags};
  if (!encoded.body)
    return publisher_.publish(envelope, encoded.stream.data(), encoded.stream.size());
  const BlockId body = hand_over(encoded.body);
  publisher_.publish(envelope, &body, sizeof body);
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
