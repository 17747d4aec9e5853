/* Publish, park, wake, timeout, close and peer death on a ring of two slots.
 *
 * One writer sends three messages to a consumer whose doorbell has two sleepers: a thread on the
 * futex and an event loop on the eventfd. The labels are those of csrc/core/doorbell.h and ring.h.
 * Plain stores wait in a buffer and reach memory in any order, until a release flushes them.
 * Once nothing can move, nobody may be asleep. Each BREAK_* macro removes one safeguard.
 */
#define MESSAGES 3
#define CAPACITY 2
#define ON_FUTEX 1
#define ON_EVENTFD 2

byte count, flags;                       /* the doorbell's word */
byte stamp[CAPACITY], body[CAPACITY];
byte new_stamp[CAPACITY], new_body[CAPACITY];  /* the writer's store buffer; 0 is empty */
byte taken, finished;
bool is_closed, is_dead, on_futex, has_event;

inline flush(buffer, memory) {
  if :: buffer -> memory = buffer; buffer = 0 :: else fi
}

inline release() {
  d_step {
    flush(new_body[0], body[0]); flush(new_body[1], body[1]);
    flush(new_stamp[0], stamp[0]); flush(new_stamp[1], stamp[1])
  }
}

active proctype store_buffer() {
  do
  :: d_step { new_body[0] -> flush(new_body[0], body[0]) }
  :: d_step { new_body[1] -> flush(new_body[1], body[1]) }
  :: d_step { new_stamp[0] -> flush(new_stamp[0], stamp[0]) }
  :: d_step { new_stamp[1] -> flush(new_stamp[1], stamp[1]) }
  od
}

inline wake(which) {
  on_futex = on_futex && !(which & ON_FUTEX);
  has_event = has_event || (which & ON_EVENTFD)
}

inline ring(old) {
  d_step { count++; old = flags };
  if
  :: old -> d_step { old = flags; flags = 0 }; wake(old)
  :: else
  fi
}

active proctype writer() provided (!is_dead) {
  byte sent, old;
  do
#ifdef BREAK_WINDOW
  :: sent < MESSAGES ->
#else
  :: sent < MESSAGES && sent - taken < CAPACITY ->  /* RING-1 */
#endif
     new_body[sent % CAPACITY] = sent + 1;
#ifndef BREAK_PUBLISH_ORDER
     release();                          /* PUBLISH */
#endif
     new_stamp[sent % CAPACITY] = sent + 1;
     sent++;
#ifndef BREAK_RING_ORDER
     release();                          /* WAKE-1 */
#endif
     ring(old)
  od
}

/* The graph may run to its end, be torn down, or lose its writer at any point. */
active proctype supervisor() {
  byte old;
  if
  :: goto done
  :: skip
  :: is_dead = true
  fi;
  is_closed = true;
#ifdef BREAK_CLOSE
  ring(old);
#else
  count++;
  wake(3);                               /* WAKE-4 */
#endif
done:
  skip
}

/* A timeout or signal may end one sleep early, but nothing may depend on that. */
active proctype timer() {
  if :: on_futex = false :: skip fi
}

/* READER: atomic, because the GIL is held throughout. */
inline drain() {
  d_step {
    do
    :: stamp[taken % CAPACITY] == taken + 1 -> assert(body[taken % CAPACITY] == taken + 1); taken++
    :: else -> break
    od;
    skip
  }
}

inline look(seen) {
#ifdef BREAK_COUNT_FIRST
  drain();
  seen = count
#else
  seen = count;                          /* WAKE-1 */
  drain()
#endif
}

active proctype thread() {
  byte seen, saw_count, saw_flags;
  do
  :: look(seen);
     if :: taken == MESSAGES || is_closed -> break :: else fi;
     d_step { flags = flags | ON_FUTEX; saw_count = count; saw_flags = flags };
     if
#ifndef BREAK_RECHECK
     :: saw_count != seen                /* WAKE-2 */
     :: else ->
#else
     ::
#endif
        d_step {
          on_futex = (count == saw_count && flags == saw_flags);
          seen = 0; saw_count = 0; saw_flags = 0  /* dead values only multiply states */
        };
        !on_futex
     fi
  od;
  finished++
}

active proctype event_loop() {
  byte seen, saw_count;
  do
  :: look(seen);
     if :: taken == MESSAGES || is_closed -> break :: else fi;
     d_step { flags = flags | ON_EVENTFD; saw_count = count };
     if
#ifndef BREAK_ARM_RECHECK
     :: saw_count != seen                /* WAKE-3 */
     :: else ->
#else
     ::
#endif
        atomic { has_event -> has_event = false }
     fi
  od;
  finished++
}

active proctype watchdog() {
  timeout -> assert(finished == 2)
}
