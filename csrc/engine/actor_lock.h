// Keeps an actor's graph calls and plain calls apart. Fair and re-entrant.
//
// The GIL guards its state (GIL-1), so taking it uncontended costs no atomic operation.
#pragma once

#include <pthread.h>

#include <list>

#include "codec/python.h"
#include "core/doorbell.h"

namespace asyncdag {

class ActorLock {
 public:
  // Returns false if give_up(), which is asked now and then, said so first. It must not throw.
  template <typename GiveUp>
  bool acquire(GiveUp give_up) {
    if (depth_ == 0 || is_mine()) {
      owner_ = pthread_self();
      ++depth_;
      return true;
    }
    Waiting self{pthread_self()};
    queue_.push_back(&self);
    while (!is_mine()) {
      if (give_up()) {
        // It may have run Python, and the lock may have been handed over meanwhile.
        is_mine() ? release() : void(queue_.remove(&self));
        return false;
      }
      without_gil([&] { self.bell().sleep(0, 50 * kMillisecond); });
    }
    return true;
  }

  // Hands the lock straight to the longest waiter, so that the releaser cannot take it back.
  void release() {
    if (--depth_ > 0 || queue_.empty()) return;
    Waiting* next = queue_.front();
    queue_.pop_front();
    owner_ = next->thread;
    depth_ = 1;
    next->bell().ring();
  }

  bool is_taken() const { return depth_ > 0; }
  bool is_mine() const { return depth_ > 0 && pthread_equal(owner_, pthread_self()); }

 private:
  struct Waiting {
    pthread_t thread;
    Doorbell::Word word{0};
    Doorbell bell() { return Doorbell(&word, -1); }
  };

  pthread_t owner_{};
  int depth_ = 0;
  std::list<Waiting*> queue_;
};

}  // namespace asyncdag
