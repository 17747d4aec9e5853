/* Overtaking, batches, failures, cancelling, retries and deaths around one stage.
 *
 * The driver admits three executions into a window of two. Two actors answer them in any order,
 * and feed a router with two replicas, whose method has two results. The labels are those of
 * csrc/core/ring.h and router.h. No ring may overflow, each execution must finish exactly once, and
 * it may fail only for a reason of its own. Each BREAK_* macro removes one safeguard.
 */
#define EXECUTIONS 3
#define WINDOW 2
#define BATCH 2
#define BIT(e) (1 << (e))
#define EACH(e) for (e : 0 .. EXECUTIONS - 1)
#define RING(replica, output) (2 * (replica) + (output))

mtype = { value, failure, skipped, died, no_replica };

chan inputs[2] = [WINDOW] of { byte, mtype };
chan calls[2] = [WINDOW] of { byte };
chan results[4] = [WINDOW] of { byte };
chan outputs[2] = [WINDOW] of { byte, mtype };

/* Sets of executions, one bit for each. */
byte to_run[2], arrived[2], backlog, held[2], received[2];
byte failing, cancelled, retried, orphaned;
byte admitted, finished;
bool is_dead[2], is_dropped[2];
byte half_sent[2];  /* One more than the execution whose second result a replica still owes. */

inline publish(ring, e, outcome) { assert(len(ring) < WINDOW); ring!e, outcome }
inline settle(e, outcome) { publish(outputs[0], e, outcome); publish(outputs[1], e, outcome) }

#define UNFINISHED(e) ((e) < admitted && !(received[0] & received[1] & BIT(e)))

/* RING-1: nobody still has a message of a finished execution. */
inline check_is_unfinished(e) { assert(UNFINISHED(e)) }

inline receive(output) {
  outputs[output]?e, outcome;
  assert(!(received[output] & BIT(e)));
  received[output] = received[output] | BIT(e);
  assert(outcome != value || !(failing & BIT(e)));
  assert(outcome != failure || failing & BIT(e));
  assert(outcome != skipped || cancelled & BIT(e));
  assert(outcome != died || orphaned & BIT(e));
  assert(outcome != no_replica || (is_dropped[0] && is_dropped[1]));
  if :: received[1 - output] & BIT(e) -> finished++ :: else fi;
  e = 0; outcome = 0
}

active proctype driver() {
  byte e; mtype outcome;
  do
#ifdef BREAK_WINDOW
  :: d_step { admitted < EXECUTIONS ->
#else
  :: d_step { admitted < EXECUTIONS && admitted - finished < WINDOW ->
#endif
       to_run[0] = to_run[0] | BIT(admitted); to_run[1] = to_run[1] | BIT(admitted); admitted++ }
  :: d_step { nempty(outputs[0]) -> receive(0) }
  :: d_step { nempty(outputs[1]) -> receive(1) }
  od
}

inline answer(actor, e, outcome) {
  to_run[actor] = to_run[actor] & ~BIT(e);
  if :: outcome == failure -> failing = failing | BIT(e) :: else fi;
  publish(inputs[actor], e, outcome)
}

active proctype upstream() {
  do
  :: d_step { to_run[0] & 1 -> answer(0, 0, value) }
  :: d_step { to_run[0] & 1 -> answer(0, 0, failure) }
  :: d_step { to_run[0] & 2 -> answer(0, 1, value) }
  :: d_step { to_run[0] & 4 -> answer(0, 2, value) }
  :: d_step { to_run[1] & 1 -> answer(1, 0, value) }
  :: d_step { to_run[1] & 2 -> answer(1, 1, value) }
  :: d_step { to_run[1] & 4 -> answer(1, 2, value) }
  :: d_step { UNFINISHED(1) && !cancelled -> cancelled = BIT(1) }
  od
}

/* It may answer in any order, and may die at any time, also between its two results. */
active [2] proctype replica() {
  byte me = _pid - 2, e;
  do
  :: atomic { !is_dead[me] && !half_sent[me] && nempty(calls[me]) ->
       if :: calls[me]??0; e = 0 :: calls[me]??1; e = 1 :: calls[me]??2; e = 2 fi;
       assert(len(results[RING(me, 0)]) < WINDOW);
       results[RING(me, 0)]!e; half_sent[me] = e + 1; e = 0 }
  :: d_step { !is_dead[me] && half_sent[me] ->
       assert(len(results[RING(me, 1)]) < WINDOW);
       results[RING(me, 1)]!half_sent[me] - 1; half_sent[me] = 0 }
  :: d_step { !is_dead[me] -> is_dead[me] = true; half_sent[me] = 0 }
  od
}

inline take_input(input) {
  inputs[input]?e, outcome;
  check_is_unfinished(e);
  arrived[input] = arrived[input] | BIT(e);
  if
#ifdef BREAK_ALL_INPUTS
  :: outcome == failure -> settle(e, failure)
  :: outcome != failure && arrived[1 - input] & BIT(e) && !(failing & BIT(e)) ->
#else
  /* ROUTE-1 */
  :: arrived[1 - input] & BIT(e) && failing & BIT(e) -> settle(e, failure)
  :: arrived[1 - input] & BIT(e) && !(failing & BIT(e)) ->
#endif
     backlog = backlog | BIT(e)
  :: else
  fi;
  e = 0; outcome = 0
}

#ifdef BREAK_ALL_OUTPUTS
#define HAS_RESULT(r) (len(results[RING(r, 0)]) + len(results[RING(r, 1)]) > 0)
inline take_result(r) {
  if
  :: nempty(results[RING(r, 0)]) -> results[RING(r, 0)]?e; publish(outputs[0], e, value)
  :: empty(results[RING(r, 0)]) ->
     results[RING(r, 1)]?e; publish(outputs[1], e, value); held[r] = held[r] & ~BIT(e)
  fi;
  e = 0
}
#else
/* ROUTE-2 */
#define HAS_RESULT(r) (len(results[RING(r, 0)]) > 0 && len(results[RING(r, 1)]) > 0)
inline take_result(r) {
  results[RING(r, 0)]?e; results[RING(r, 1)]?_;
  assert(held[r] & BIT(e));
  held[r] = held[r] & ~BIT(e);
  settle(e, value); e = 0
}
#endif

inline send_call(r) {
  EACH(e) {
    if
    :: backlog & BIT(e) && size < BATCH ->
       backlog = backlog & ~BIT(e);
       if
       :: cancelled & BIT(e) -> settle(e, skipped)
       :: else -> assert(len(calls[r]) < WINDOW); calls[r]!e; held[r] = held[r] | BIT(e); size++
       fi
    :: else
    fi
  }
  e = 0; size = 0
}

inline drop(r) {
  is_dropped[r] = true;
  do :: HAS_RESULT(r) -> take_result(r) :: else -> break od;
  do :: nempty(results[RING(r, 0)]) -> results[RING(r, 0)]?_ :: empty(results[RING(r, 0)]) -> break od;
  do :: nempty(calls[r]) -> calls[r]?_ :: empty(calls[r]) -> break od;
#ifndef BREAK_ORPHANS
  /* ROUTE-4 */
  EACH(e) {
    if
    :: held[r] & retried & BIT(e) -> orphaned = orphaned | BIT(e); settle(e, died)
    :: held[r] & ~retried & BIT(e) -> retried = retried | BIT(e); backlog = backlog | BIT(e)
    :: else
    fi
  }
#endif
  held[r] = 0; e = 0
}

active proctype router() {
  byte e, size; mtype outcome;
  do
  :: d_step { nempty(inputs[0]) -> take_input(0) }
  :: d_step { nempty(inputs[1]) -> take_input(1) }
  :: d_step { !is_dropped[0] && HAS_RESULT(0) -> take_result(0) }
  :: d_step { !is_dropped[1] && HAS_RESULT(1) -> take_result(1) }
  :: d_step { backlog && !is_dropped[0] -> send_call(0) }
  :: d_step { backlog && !is_dropped[1] -> send_call(1) }
  :: d_step { is_dead[0] && !is_dropped[0] -> drop(0); skip }
  :: d_step { is_dead[1] && !is_dropped[1] -> drop(1); skip }
#ifndef BREAK_NO_REPLICA
  /* ROUTE-3 */
  :: d_step { backlog && is_dropped[0] && is_dropped[1] ->
       EACH(e) { if :: backlog & BIT(e) -> settle(e, no_replica) :: else fi }
       backlog = 0; e = 0 }
#endif
  od
}

/* Once nothing can move, nobody may be waiting. */
active proctype watchdog() { timeout -> assert(finished == EXECUTIONS) }
