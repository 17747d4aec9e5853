// Frames over one non-blocking stream socket. Large pieces go straight from and to their blocks.
#pragma once

#include <sys/socket.h>
#include <sys/uio.h>

#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/mapping.h"

namespace asyncdag {

class Wire {
 public:
  explicit Wire(int socket) : socket_(socket), staging_(kStagingBytes) {}

  int socket() const { return socket_; }

  void send_copy(const void* data, std::size_t size) {
    if (pieces_.empty() || pieces_.back().borrowed || pieces_.back().copy.size() > kStagingBytes) {
      pieces_.emplace_back();
    }
    pieces_.back().copy.append(static_cast<const char*>(data), size);
  }
  // `owner` keeps the bytes unchanged until they are sent.
  void send_in_place(const char* data, std::size_t size, std::shared_ptr<void> owner) {
    pieces_.push_back({{}, data, size, std::move(owner)});
  }
  bool has_unsent() const { return !pieces_.empty(); }

  // Sends what the socket takes at once.
  void flush() {
    if (pieces_.empty()) return;
    iovec parts[kMostParts];
    msghdr message{};
    message.msg_iov = parts;
    for (std::size_t skipped = sent_; const Piece& piece : pieces_) {
      parts[message.msg_iovlen] = {const_cast<char*>(piece.bytes().data()) + skipped,
                                   piece.bytes().size() - skipped};
      skipped = 0;
      if (++message.msg_iovlen == kMostParts) break;
    }
    const std::size_t count = moved(sendmsg(socket_, &message, MSG_NOSIGNAL | MSG_DONTWAIT));
    for (sent_ += count; !pieces_.empty() && sent_ >= pieces_.front().bytes().size();) {
      sent_ -= pieces_.front().bytes().size();
      pieces_.pop_front();
    }
  }

  // Names where the next bytes go. Null discards them.
  void expect(char* destination, std::size_t size) { destination_ = destination, missing_ = size; }

  // Returns whether all the expected bytes have arrived. It asks the socket only if `may_read`,
  // and then clears that, so that one busy peer cannot keep the others waiting.
  bool fill(bool& may_read) {
    for (;;) {
      const std::size_t staged = std::min(missing_, staged_end_ - staged_begin_);
      if (destination_) std::memcpy(destination_, staging_.data() + staged_begin_, staged);
      staged_begin_ += staged;
      advance(staged);
      if (missing_ == 0) return true;
      if (!std::exchange(may_read, false)) return false;
      if (destination_ && missing_ >= kStagingBytes) {
        advance(receive(destination_, missing_));
      } else {
        staged_begin_ = 0;
        staged_end_ = receive(staging_.data(), staging_.size());
      }
    }
  }

 private:
  static constexpr std::size_t kStagingBytes = 1 << 15, kMostParts = 64;

  struct Piece {
    std::string copy;
    const char* borrowed = nullptr;
    std::size_t borrowed_size = 0;
    std::shared_ptr<void> owner;

    std::span<const char> bytes() const {
      return borrowed ? std::span(borrowed, borrowed_size) : std::span(copy);
    }
  };

  static std::size_t moved(ssize_t count) {
    if (count < 0 && errno != EAGAIN && errno != EINTR) throw_errno("the connection broke");
    return std::max<ssize_t>(count, 0);
  }

  std::size_t receive(char* destination, std::size_t size) {
    const ssize_t count = recv(socket_, destination, size, MSG_DONTWAIT);
    if (count == 0) throw std::runtime_error("the other end closed the connection");
    return moved(count);
  }

  void advance(std::size_t count) {
    missing_ -= count;
    if (destination_) destination_ += count;
  }

  int socket_;
  std::deque<Piece> pieces_;
  std::size_t sent_ = 0;
  std::vector<char> staging_;
  std::size_t staged_begin_ = 0, staged_end_ = 0;
  char* destination_ = nullptr;
  std::size_t missing_ = 0;
};

}  // namespace asyncdag
