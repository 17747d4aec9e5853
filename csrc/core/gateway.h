// Carries a graph's edges between this host's rings and other hosts'.
//
// To local processes it is one more reader and writer, so they need not know about the network,
// and a value for several readers crosses once. It never takes the GIL: it shares a process with
// an actor, whose methods would otherwise hold up the whole host's traffic.
//
// It uses the kernel's sockets directly, and receives straight into the arena. ZeroMQ has no TLS,
// and its I/O threads cost more: a loopback echo between two Python processes takes 87 µs with
// pyzmq and 26 µs with a plain socket, or 454 and 190 µs at 700 kB.
#pragma once

#include <poll.h>

#include <map>
#include <optional>
#include <unordered_map>

#include "core/format.h"
#include "core/publisher.h"
#include "core/wire.h"

namespace asyncdag {

struct GatewaySpec {
  struct Export {
    std::uint32_t ring;
    std::vector<std::uint32_t> hosts;
    SPEC_FIELDS(ring, hosts)
  };
  struct Import {
    std::uint32_t ring;
    std::vector<std::uint32_t> readers;
    bool may_be_late;  // Nobody waits for an alarm or for credit, so it can outlast its execution.
    SPEC_FIELDS(ring, readers, may_be_late)
  };

  std::uint32_t process;
  // Whether it tells its peers which executions have finished, or hears that from one of them.
  bool tells_marks;
  std::vector<Export> exports;
  std::vector<Import> imports;
  SPEC_FIELDS(process, tells_marks, exports, imports)
};

class Gateway {
 public:
  struct Breakage {
    std::uint32_t host;
    std::string reason;
  };

  // `sockets` are by host, already authenticated, and must stay open until run() has returned.
  Gateway(int file, int budget_file, Shape shape, const GatewaySpec& spec, const Eventfds& eventfds,
          const std::unordered_map<std::uint32_t, int>& sockets);
  Gateway(const Gateway&) = delete;

  // Returns after stop(), which any thread may call, or when a connection breaks.
  std::optional<Breakage> run();
  void stop();

 private:
  static constexpr std::uint32_t kNoRing = UINT32_MAX, kMarkRing = kNoRing - 1;

  struct Header {
    Slot::Envelope envelope;
    std::uint64_t body_size, oldest_execution;
    std::uint32_t ring, unused;
  };
  // The leases of a message that is arriving.
  struct Blocks {
    explicit Blocks(Arena& arena) : arena(arena) {}
    ~Blocks();
    Arena& arena;
    std::vector<BlockId> ids;
  };
  struct Export {
    Ring ring;
    std::uint32_t index;
    std::vector<std::uint32_t> hosts;
  };
  struct Import {
    Publisher publisher;
    bool may_be_late;
  };
  struct Peer {
    enum class Expecting { kHeader, kBody, kBuffers };

    explicit Peer(int socket) : wire(socket) {}
    Wire wire;
    std::uint64_t oldest_told = 0;
    Expecting expecting = Expecting::kHeader;
    Header header;
    char small_body[Slot::kBodyBytes];
    std::span<char> body;
    BlockId body_block;
    std::unique_ptr<Blocks> blocks;
    std::vector<BufferEntry> buffers;
    std::size_t buffers_begun;
  };

  void export_messages();
  void export_message(Export& from);
  void send_header(Peer& peer, std::uint32_t ring, Slot::Envelope envelope, std::size_t body_size);
  void receive(Peer& peer);
  void on_header(Peer& peer);
  void on_body(Peer& peer);
  void allocate_buffers(Peer& peer);
  void publish(Peer& peer);
  void tell_marks();
  void forget_retired();
  bool poll_sockets(Nanos timeout);
  void wait(std::uint32_t seen);
  std::uint64_t oldest() const { return region_.oldest_execution().load(); }

  Region region_;
  Doorbells doorbells_;
  Doorbell bell_;
  const bool tells_marks_;
  std::vector<Export> exports_;
  std::unordered_map<std::uint32_t, Import> imports_;
  std::map<std::uint32_t, Peer> peers_;
  std::vector<pollfd> polled_;
  std::uint32_t current_host_ = 0;
  // BACK-PRESSURE: a message's blocks stay leased here until its execution has retired, so a
  // writer cannot fill other hosts any faster than it could fill its own. Items have credit for
  // that.
  std::multimap<std::uint64_t, std::shared_ptr<RawMessage>> exported_;
  // Has an entry for each execution that has passed through, until it is known to have retired.
  std::map<std::uint64_t, std::int64_t> imported_bytes_;
  std::vector<std::uint64_t> marks_told_;
  std::uint64_t mark_count_told_ = 0, mark_count_applied_ = 0;
  std::atomic<bool> is_stopped_ = false;
};

}  // namespace asyncdag
