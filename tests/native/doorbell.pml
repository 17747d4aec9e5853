/* Publish, park, wake, timeout, close and peer death on a ring of two slots.
 *
 * One writer sends three messages to a consumer whose doorbell has two sleepers: a thread on the
 * futex and an event loop on the eventfd. The labels are those of csrc/core/doorbell.h and ring.h.
 * Plain stores wait in a buffer and reach memory in any order, until a release flushes them.
 * A lost wake-up shows as an invalid end state. Each BREAK_* macro removes one safeguard.
 */
#define MESSAGES 3
#define CAPACITY 2
#define ON_FUTEX 1
#define ON_EVENTFD 2

byte count, flags;                       /* the doorbell's word */
byte stamp[CAPACITY], body[CAPACITY];
byte new_stamp[CAPACITY], new_body[CAPACITY];  /* the writer's store buffer; 0 is empty */
byte taken;
bool is_closed, is_dead, on_futex, has_event;

inline flush(buffer, memory, i) {
  if :: buffer[i] -> memory[i] = buffer[i]; buffer[i] = 0 :: else fi
}

inline release() {
  d_step {
    flush(new_body, body, 0); flush(new_body, body, 1);
    flush(new_stamp, stamp, 0); flush(new_stamp, stamp, 1)
  }
}

active proctype store_buffer() {
end:
  do
  :: d_step { new_body[0] -> flush(new_body, body, 0) }
  :: d_step { new_body[1] -> flush(new_body, body, 1) }
  :: d_step { new_stamp[0] -> flush(new_stamp, stamp, 0) }
  :: d_step { new_stamp[1] -> flush(new_stamp, stamp, 1) }
  od
}

inline wake(which) {
  if :: which & ON_FUTEX -> on_futex = false :: else fi;
  if :: which & ON_EVENTFD -> has_event = true :: else fi
}

inline ring(old) {
  atomic { count++; old = flags };
  if
  :: old -> atomic { old = flags; flags = 0 }; wake(old)
  :: else
  fi
}

active proctype writer() provided (!is_dead) {
  byte sent, old;
end:
  do
  :: sent < MESSAGES
#ifndef BREAK_WINDOW
     && sent - taken < CAPACITY          /* RING-1 */
#endif
     ->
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
  atomic {
    do
    :: stamp[taken % CAPACITY] == taken + 1 -> assert(body[taken % CAPACITY] == taken + 1); taken++
    :: else -> break
    od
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
     atomic { flags = flags | ON_FUTEX; saw_count = count; saw_flags = flags };
     if
#ifndef BREAK_RECHECK
     :: saw_count != seen                /* WAKE-2 */
     :: else ->
#else
     ::
#endif
        atomic { on_futex = (count == saw_count && flags == saw_flags) };
        !on_futex
     fi
  od
}

active proctype event_loop() {
  byte seen, saw_count;
  do
  :: look(seen);
     if :: taken == MESSAGES || is_closed -> break :: else fi;
     atomic { flags = flags | ON_EVENTFD; saw_count = count };
     if
#ifndef BREAK_ARM_RECHECK
     :: saw_count != seen                /* WAKE-3 */
     :: else ->
#else
     ::
#endif
        atomic { has_event -> has_event = false }
     fi
  od
}
