// What a graph counts all the time, and what it records while a timeline is on.
#pragma once

#include <utility>
#include <vector>

#include "core/clock.h"

namespace asyncdag {

enum class SpanKind : std::uint32_t {
  kWait,
  kDecode,
  kLock,
  kCall,
  kSend,
  kFinish,
  kSubmit,
  kResult,
  kQueued,
  kSkip,
};

struct Span {
  Nanos begin, end;
  std::uint64_t execution;
  std::uint32_t step;
  SpanKind kind;

  // The same layout, for Python's `struct`.
  static constexpr const char* kFormat = "qqQII";
};

// Keeps the first spans, and counts those that no longer fit.
class Recorder {
 public:
  bool is_on() const { return capacity_ > 0; }
  void start(std::size_t capacity) {
    capacity_ = capacity;
    started_ = now();
    dropped_ = 0;
    spans_.clear();
    spans_.reserve(capacity);
  }
  Nanos started() const { return started_; }
  void add(const Span& span) {
    if (spans_.size() < capacity_) {
      spans_.push_back(span);
    } else {
      ++dropped_;
    }
  }
  std::pair<std::vector<Span>, std::uint64_t> stop() {
    capacity_ = 0;
    return {std::exchange(spans_, {}), dropped_};
  }

 private:
  std::vector<Span> spans_;
  std::size_t capacity_ = 0;
  std::uint64_t dropped_ = 0;
  Nanos started_ = 0;
};

// The time spent in one method. Reading the clock would be a large part of a call that is always
// very short, so of those only one in kSampleEvery is timed.
class BusyTime {
 public:
  // Returns what to pass to end().
  Nanos begin() { return ++calls_ % kSampleEvery == 0 || !is_sampling() ? now() : 0; }
  void end(Nanos began) {
    if (!began) return;
    const Nanos took = now() - began;
    total_ += took < kShortCall && is_sampling() ? took * kSampleEvery : took;
    short_calls_ = took < kShortCall ? short_calls_ + 1 : 0;
  }
  std::uint64_t calls() const { return calls_; }
  Nanos total() const { return total_; }

 private:
  static constexpr Nanos kSampleEvery = 16, kShortCall = 2 * kMicrosecond;

  bool is_sampling() const { return short_calls_ >= 1000; }

  std::uint64_t calls_ = 0, short_calls_ = 0;
  Nanos total_ = 0;
};

}  // namespace asyncdag
