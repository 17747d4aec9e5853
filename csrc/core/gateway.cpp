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
      tells_marks_(spec.tells_marks) {
  region_.arena().keep_ledger(region_.ledger_of(spec.process));
  marks_told_.resize(region_.places());
  for (const auto& each : spec.exports) {
    exports_.push_back({region_.ring(each.ring), each.ring, each.hosts});
  }
  for (const auto& each : spec.imports) {
    imports_.emplace(each.ring,
                     Import{{region_, doorbells_, each.ring, each.readers}, each.may_be_late});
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
  std::optional<Breakage> breakage;
  try {
    for (std::uint32_t seen = bell_.count(); !is_stopped_; seen = bell_.count()) {
      export_messages();
      if (tells_marks_) tell_marks();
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
    if (!is_stopped_) breakage = {current_host_, error.what()};
  }
  // From here on it holds no lease, so that a ledger of its leases can be settled.
  exported_.clear(), peers_.clear();
  return breakage;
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
  const bool awaits_retirement = tells_marks_ && !imported_bytes_.empty();
  for (Nanos pause = kShortestRetirementCheck; bell_.arm() == seen;) {
    if (poll_sockets(awaits_retirement ? pause : -1)) break;
    if (!tells_marks_) continue;
    bool has_told = region_.mark_count() != mark_count_told_;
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

void Gateway::tell_marks() {
  const std::uint64_t count = region_.mark_count();
  if (std::exchange(mark_count_told_, count) == count) return;
  for (std::size_t place = 0; place < marks_told_.size(); ++place) {
    const std::uint64_t mark = region_.mark_at(place);
    if (std::exchange(marks_told_[place], mark) == mark) continue;
    for (auto& [host, peer] : peers_) send_header(peer, kMarkRing, {.execution = mark}, 0);
  }
}

void Gateway::forget_retired() {
  if (const std::uint64_t count = tells_marks_ ? mark_count_told_ : region_.mark_count();
      std::exchange(mark_count_applied_, count) != count) {
    const auto is_finished = [&](const auto& entry) {
      const std::size_t place = region_.place_of(entry.first);
      return (tells_marks_ ? marks_told_[place] : region_.mark_at(place)) >=
             Region::finished_mark(entry.first);
    };
    std::erase_if(exported_, is_finished), std::erase_if(imported_bytes_, is_finished);
  }
  exported_.erase(exported_.begin(), exported_.lower_bound(oldest()));
  // The driver's host goes on watching until every peer has heard.
  std::uint64_t heard = oldest();
  for (const auto& [host, peer] : peers_) {
    if (tells_marks_) heard = std::min(heard, peer.oldest_told);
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
  const auto message = std::make_shared<RawMessage>(region_.arena(), from.ring.next());
  const std::span<const char> body = message->body();
  const std::uint64_t execution = message->envelope.execution;
  for (const std::uint32_t host : from.hosts) {
    Peer& peer = peers_.at(host);
    send_header(peer, from.index, message->envelope, body.size());
    if (message->envelope.flags & kSpilled) {
      peer.wire.send_in_place(body.data(), body.size(), message);
    } else if (!body.empty()) {
      peer.wire.send_copy(body.data(), body.size());
    }
    for (const BufferEntry& buffer : message->buffers) {
      const char* data =
          buffer.block ? region_.arena().data(buffer.block) + buffer.offset : nullptr;
      if (data) peer.wire.send_in_place(data, buffer.size, message);
    }
  }
  if (!message->blocks.empty() && !(message->envelope.flags & kItem))
    exported_.emplace(execution, message);
  imported_bytes_.try_emplace(execution, 0);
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
  if (!tells_marks_ && header.oldest_execution > oldest()) {
    region_.oldest_execution().store(header.oldest_execution);
    forget_retired();
  }
  if (header.ring == kMarkRing && region_.add_mark(header.envelope.execution))
    doorbells_.ring_all();
  if (header.ring >= kMarkRing) {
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
  // A router may pass on a message whose buffers an earlier gateway has dropped.
  if ((peer.header.envelope.flags & (kHasTables | kDropped)) != kHasTables) return;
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
    for (const auto& [execution, message] : exported_) {
      for (const BlockId id : message->blocks) in_flight += arena.block(id).committed;
    }
    // The gateways of a stage's other replicas have values in flight too.
    const auto is_unfinished = [&](std::uint64_t each) { return !region_.is_finished(each); };
    in_flight = std::max(in_flight, arena.leased_by(is_unfinished));
  }
  const std::int64_t kept = std::max<std::int64_t>(arena.leased_bytes() - in_flight, 0);
  // A reader may keep any number of one execution's items, and they would all seem to be in flight.
  const bool is_hoarded =
      envelope.flags & kItem && arena.leased_bytes() + needed > 2 * arena.limit();
  const bool fits = (kept + needed <= arena.limit() && !is_hoarded) || envelope.flags & kFailure;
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
  // RING-1 does not hold for such a message.
  if (import.may_be_late && region_.is_finished(envelope.execution)) return;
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
