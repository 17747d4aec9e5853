#include "core/gateway.h"

#include "core/waiter.h"

namespace asyncdag {

namespace {

// Nobody rings when an execution retires, so while that is awaited the gateway looks this often,
// and less often the longer it takes.
constexpr Nanos kShortestRetirementCheck = kMillisecond,
                kLongestRetirementCheck = 32 * kMillisecond;

void require(bool holds) {
  if (!holds) throw std::runtime_error("a frame is malformed");
}

}  // namespace

Gateway::Blocks::~Blocks() {
  for (const BlockId id : ids) arena.release(id);
}

Gateway::Gateway(int file, int budget_file, Shape shape, const GatewaySpec& spec,
                 const Eventfds& eventfds, const std::unordered_map<std::uint32_t, int>& sockets)
    : region_(file, budget_file, shape),
      doorbells_(region_, eventfds),
      bell_(doorbells_.of(spec.process)),
      is_with_driver_(spec.is_with_driver) {
  for (const auto& each : spec.exports) {
    exports_.push_back({region_.ring(each.ring), each.ring, each.hosts});
  }
  for (const auto& each : spec.imports) {
    imports_.emplace(each.ring,
                     Import{{region_, doorbells_, each.ring, each.readers}, each.is_alarm});
  }
  for (const auto& [host, socket] : sockets) {
    Peer& peer = peers_.try_emplace(host, socket).first->second;
    peer.wire.expect(reinterpret_cast<char*>(&peer.header), sizeof(Header));
  }
  for (const auto& [host, peer] : peers_) polled_.push_back({peer.wire.socket(), POLLIN, 0});
  polled_.push_back({bell_.eventfd(), POLLIN, 0});
}

void Gateway::stop() {
  is_stopped_ = true;
  bell_.ring_regardless();
}

std::optional<Gateway::Breakage> Gateway::run() {
  try {
    for (std::uint32_t seen = bell_.count(); !is_stopped_; seen = bell_.count()) {
      export_messages();
      auto polled = polled_.begin();
      for (auto& [host, peer] : peers_) {
        current_host_ = host;
        peer.wire.flush();
        if (polled->revents & ~POLLOUT) receive(peer);
        (polled++)->events = POLLIN | (peer.wire.has_unsent() ? POLLOUT : 0);
      }
      forget_retired();
      wait(seen);
    }
  } catch (const std::exception& error) {
    if (!is_stopped_) return Breakage{current_host_, error.what()};
  }
  return std::nullopt;
}

bool Gateway::poll_sockets(Nanos timeout) {
  const int milliseconds = timeout < 0 ? -1 : timeout / kMillisecond;
  const bool is_any_ready = poll(polled_.data(), polled_.size(), milliseconds) > 0;
  eventfd_t rings;
  if (polled_.back().revents) eventfd_read(bell_.eventfd(), &rings);
  return is_any_ready;
}

void Gateway::wait(std::uint32_t seen) {
  Waiter& waiter = Waiter::of_this_thread();
  const Nanos began = now();
  const auto has_news = [&] { return poll_sockets(0) || bell_.count() != seen; };
  if (has_news() ||
      waiter.stay_awake(has_news, began, Waiter::kLongestPatience, /*may_spin=*/false))
    return;
  // Only the driver's host learns of retirements by itself, and has to pass them on.
  const bool awaits_retirement = is_with_driver_ && !imported_bytes_.empty();
  for (Nanos pause = kShortestRetirementCheck; bell_.arm() == seen;) {
    if (poll_sockets(awaits_retirement ? pause : -1)) break;
    if (!is_with_driver_) continue;
    bool has_told = false;
    for (auto& [host, peer] : peers_) {
      if (peer.oldest_told == oldest()) continue;
      send_header(peer, kNoRing, {}, 0);
      has_told = true;
    }
    if (has_told) break;
    pause = std::min(2 * pause, kLongestRetirementCheck);
  }
  waiter.slept(now() - began);
}

void Gateway::forget_retired() {
  exported_.erase(exported_.begin(), exported_.lower_bound(oldest()));
  // The driver's host goes on watching until every peer has heard.
  std::uint64_t heard = oldest();
  for (const auto& [host, peer] : peers_) {
    if (is_with_driver_) heard = std::min(heard, peer.oldest_told);
  }
  imported_bytes_.erase(imported_bytes_.begin(), imported_bytes_.lower_bound(heard));
}

void Gateway::export_messages() {
  for (Export& each : exports_) {
    for (; each.ring.has_message(); each.ring.pop()) export_message(each);
  }
}

void Gateway::send_header(Peer& peer, std::uint32_t ring, Slot::Envelope envelope,
                          std::size_t body_size) {
  const Header header{envelope, body_size, peer.oldest_told = oldest(), ring, 0};
  peer.wire.send_copy(&header, sizeof header);
}

void Gateway::export_message(Export& from) {
  Arena& arena = region_.arena();
  const Slot& slot = from.ring.next();
  const bool is_spilled = slot.envelope.flags & kSpilled;
  const auto blocks = std::make_shared<Blocks>(arena);
  std::span<const char> body(slot.body, slot.envelope.size);
  if (is_spilled) {
    const BlockId id = blocks->ids.emplace_back(Cursor(slot.body).take<BlockId>());
    body = {arena.data(id), arena.block(id).size};
  }
  std::vector<std::span<const char>> buffers;
  if (slot.envelope.flags & kHasTables) {
    const Trailer trailer = trailer_of(body);
    Cursor cursor(body.data() + trailer.tables_offset);
    for (std::uint32_t i = 0; i < trailer.buffers; ++i) {
      const auto entry = cursor.take<BufferEntry>();
      blocks->ids.push_back(entry.block);
      buffers.emplace_back(arena.data(entry.block) + entry.offset, entry.size);
    }
  }
  for (const std::uint32_t host : from.hosts) {
    Peer& peer = peers_.at(host);
    send_header(peer, from.index, slot.envelope, body.size());
    if (is_spilled) {
      peer.wire.send_in_place(body.data(), body.size(), blocks);
    } else {
      peer.wire.send_copy(body.data(), body.size());
    }
    for (const auto& buffer : buffers)
      peer.wire.send_in_place(buffer.data(), buffer.size(), blocks);
  }
  if (!blocks->ids.empty()) exported_.emplace(slot.envelope.execution, blocks);
  imported_bytes_.try_emplace(slot.envelope.execution, 0);
}

void Gateway::receive(Peer& peer) {
  for (bool may_read = true; peer.wire.fill(may_read);) {
    if (peer.expecting == Peer::Expecting::kHeader) {
      on_header(peer);
      continue;
    }
    if (peer.expecting == Peer::Expecting::kBody) on_body(peer);
    if (peer.buffers_begun < peer.buffers.size()) {
      const BufferEntry& next = peer.buffers[peer.buffers_begun++];
      peer.wire.expect(next.block ? region_.arena().data(next.block) : nullptr, next.size);
    } else {
      publish(peer);
      peer.expecting = Peer::Expecting::kHeader;
      peer.wire.expect(reinterpret_cast<char*>(&peer.header), sizeof(Header));
    }
  }
}

void Gateway::on_header(Peer& peer) {
  const Header& header = peer.header;
  if (!is_with_driver_ && header.oldest_execution > oldest()) {
    region_.oldest_execution().store(header.oldest_execution);
    forget_retired();
  }
  if (header.ring == kNoRing) {
    return peer.wire.expect(reinterpret_cast<char*>(&peer.header), sizeof(Header));
  }
  require(imports_.contains(header.ring));
  Arena& arena = region_.arena();
  peer.blocks = std::make_unique<Blocks>(arena);
  peer.body = {peer.small_body, header.body_size};
  if (header.envelope.flags & kSpilled) {
    // A body may define classes or announce a transfer, so it is never dropped.
    peer.body_block = arena.allocate(header.body_size, Priority::kError, header.envelope.execution);
    require(peer.body_block != kNoBlock);
    peer.blocks->ids.push_back(peer.body_block);
    peer.body = {arena.data(peer.body_block), header.body_size};
  } else {
    require(header.body_size <= Slot::kBodyBytes);
  }
  peer.expecting = Peer::Expecting::kBody;
  peer.wire.expect(peer.body.data(), peer.body.size());
}

void Gateway::on_body(Peer& peer) {
  peer.expecting = Peer::Expecting::kBuffers;
  peer.buffers.clear();
  peer.buffers_begun = 0;
  if (!(peer.header.envelope.flags & kHasTables)) return;
  require(peer.body.size() >= sizeof(Trailer));
  const Trailer trailer = trailer_of(peer.body);
  const std::size_t table_bytes = trailer.buffers * sizeof(BufferEntry);
  require(table_bytes <= peer.body.size() &&
          trailer.tables_offset <= peer.body.size() - table_bytes);
  if (trailer.buffers == 0) return;
  char* table = peer.body.data() + trailer.tables_offset;
  peer.buffers.resize(trailer.buffers);
  std::memcpy(peer.buffers.data(), table, table_bytes);
  allocate_buffers(peer);
  std::memcpy(table, peer.buffers.data(), table_bytes);
}

// Waiting for memory would hold up older executions behind this frame. So what is merely in
// flight may pass the limit, and a message is dropped only if what readers keep leaves no room.
void Gateway::allocate_buffers(Peer& peer) {
  Arena& arena = region_.arena();
  Slot::Envelope& envelope = peer.header.envelope;
  std::int64_t needed = 0, in_flight = 0;
  for (const BufferEntry& buffer : peer.buffers) {
    require(buffer.size > 0 && buffer.size <= Arena::kLargestBlock);
    needed += round_up(buffer.size, kPageBytes);
  }
  if (arena.leased_bytes() + needed > arena.limit()) {
    for (auto it = imported_bytes_.lower_bound(oldest()); it != imported_bytes_.end(); ++it) {
      in_flight += it->second;
    }
    for (const auto& [execution, blocks] : exported_) {
      for (const BlockId id : blocks->ids) in_flight += arena.block(id).committed;
    }
  }
  const std::int64_t kept = std::max<std::int64_t>(arena.leased_bytes() - in_flight, 0);
  const bool fits = kept + needed <= arena.limit() || envelope.flags & kFailure;
  if (!fits) envelope.flags |= kDropped;
  for (BufferEntry& buffer : peer.buffers) {
    buffer.offset = 0;
    buffer.block =
        fits ? arena.allocate(buffer.size, Priority::kOldest, envelope.execution) : kNoBlock;
    if (fits && !buffer.block) {
      buffer.block = arena.allocate(buffer.size, Priority::kError, envelope.execution);
    }
    if (buffer.block) peer.blocks->ids.push_back(buffer.block);
  }
  if (fits) imported_bytes_[envelope.execution] += needed;
}

void Gateway::publish(Peer& peer) {
  std::unique_ptr<Blocks> blocks = std::move(peer.blocks);
  const Slot::Envelope& envelope = peer.header.envelope;
  Import& import = imports_.at(peer.header.ring);
  // RING-1 does not hold for an alarm that the failure itself has overtaken.
  if (import.is_alarm && envelope.execution < oldest()) return;
  imported_bytes_.try_emplace(envelope.execution, 0);
  for (const BlockId id : blocks->ids) import.publisher.lease_to_readers(id);
  // The gateway lets go first, so that a single reader finds itself the only holder.
  blocks.reset();
  if (envelope.flags & kSpilled) {
    import.publisher.publish(envelope, &peer.body_block, sizeof(BlockId));
  } else {
    import.publisher.publish(envelope, peer.body.data(), peer.body.size());
  }
}

}  // namespace asyncdag
