// The two ends of one stream's back-pressure, for programs, routers and the driver alike.
//
// A writer may have items worth kCredit unread. Each reader gives credit back on a ring of its own,
// as an ordinary message. tests/native/streams.pml checks the labels STREAM-1 to STREAM-3.
//
// driver/supervision/unread_refs.py relies on this bound to let go of the ObjectRefs in old items,
// so it has to know of every reader that pays ahead.
#pragma once

#include <deque>

#include "core/format.h"
#include "core/publisher.h"

namespace asyncdag {

// Large items cost more, so that a thousand unread streams fit in the graph's memory.
inline int cost_of_item(std::size_t bytes, std::int64_t max_memory) {
  const std::size_t unit = std::clamp<std::int64_t>(max_memory / (1024 * kCredit), 4096, 256 << 10);
  return bytes < unit ? 1 : std::min<std::size_t>(1 + bytes / unit, kCredit);
}

// STREAM-2: a step ends its own stream at once, since its readers may be holding up its inputs.
// Items may then still be on their way to it, so it sends the driver a receipt once its inputs have
// ended. A replica sends none, and waits for its router to end its inputs.

// The writer's end.
class Credit {
 public:
  void reset(std::size_t readers) { readers_.assign(readers, {}); }

  int left() const {
    int owed = 0;
    for (const Reader& reader : readers_) owed = std::max(owed, reader.owed);
    return kCredit - owed;
  }
  // A stream that nobody reads runs for its side effects.
  bool is_wanted() const {
    return readers_.empty() || !std::ranges::all_of(readers_, &Reader::has_stopped);
  }
  void spend(int cost) {
    for (Reader& reader : readers_) reader.owed += cost;
  }
  void take_back(std::size_t reader, const Slot::Envelope& envelope) {
    readers_[reader].owed -= envelope.credit;
    readers_[reader].has_stopped |= (envelope.flags & kStop) != 0;
  }

 private:
  struct Reader {
    int owed = 0;
    bool has_stopped = false;
  };
  std::vector<Reader> readers_;
};

// A reader's end: the items that have arrived and have not been used.
template <typename Message>
class Intake {
 public:
  void reset() { items_.clear(), unreturned_ = 0, has_ended_ = is_stopped_ = has_told_ = false; }

  // STREAM-1: a reader that has stopped still gives credit, since others may want the rest.
  void add(Message item, int cost) {
    is_stopped_ ? void(unreturned_ += cost) : void(items_.emplace_back(std::move(item), cost));
  }
  void end() { has_ended_ = true; }
  void stop() { is_stopped_ = true, pay_ahead(), items_.clear(); }

  std::size_t size() const { return items_.size(); }
  bool is_empty() const { return items_.empty(); }
  bool has_ended() const { return has_ended_; }
  bool is_exhausted() const { return has_ended_ && items_.empty(); }
  const Message& operator[](std::size_t position) const { return items_[position].first; }

  Message take() {
    Message item = std::move(items_.front().first);
    unreturned_ += items_.front().second;
    items_.pop_front();
    return item;
  }
  void put_back(Message item) {
    if (!is_stopped_) items_.emplace_front(std::move(item), 0);
  }
  // Counts the items as used, although they stay.
  void pay_ahead() {
    for (auto each = items_.rbegin(); each != items_.rend() && each->second; ++each)
      unreturned_ += std::exchange(each->second, 0);
  }
  // The items that are left came from another writer than the next ones.
  void change_writer() { pay_ahead(), unreturned_ = 0, has_ended_ = has_told_ = false; }

  // Waiting for half of the credit is safe, since the writer waits only when it has none.
  void return_credit(Publisher& writer, std::uint64_t execution) {
    if (has_ended_ || (unreturned_ < kCredit / 2 && has_told_ == is_stopped_)) return;
    has_told_ = is_stopped_;
    const auto credit = static_cast<std::uint8_t>(std::exchange(unreturned_, 0));
    writer.publish(
        {.execution = execution, .credit = credit, .flags = std::uint16_t(has_told_ ? kStop : 0)},
        nullptr, 0);
  }

 private:
  std::deque<std::pair<Message, int>> items_;
  int unreturned_ = 0;
  bool has_ended_ = false, is_stopped_ = false, has_told_ = false;
};

}  // namespace asyncdag
