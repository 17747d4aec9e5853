/* Credit, stopping and ending, for one generator with two readers.
 *
 * Two executions use one place, one after the other. The generator has any number of items, and
 * each reader may stop at any time, even before the first. The labels are those of
 * csrc/core/credit.h. No ring may overflow, nothing may be left waiting, and no message may be taken
 * for an execution that has finished. Each BREAK_* macro removes one safeguard.
 */
#define EXECUTIONS 2
#define CREDIT 2
#define MOST_ITEMS 4

mtype = { item, last };

/* RING-2: room for the credit, and for the message that ends the stream. */
chan items[2] = [CREDIT + 1] of { byte, mtype };
chan credits[2] = [EXECUTIONS * (CREDIT + 1)] of { byte, byte, bool };

byte current;       /* The execution that the driver has admitted. */
byte reported[2];   /* For each reader, how many executions it has ended. */

inline publish(reader, e, kind) { assert(len(items[reader]) <= CREDIT); items[reader]!e, kind }
inline give_back(amount) { assert(len(credits[me]) < EXECUTIONS * (CREDIT + 1)); credits[me]!e, amount, has_stopped }

#define HAS_CREDIT (owed[0] < CREDIT && owed[1] < CREDIT)
#define IS_WANTED (!stopped[0] || !stopped[1])

inline take_credit(reader) {
  credits[reader]?of_execution, amount, is_stop;
  if
#ifndef BREAK_STALE
  :: of_execution < e -> skip  /* STREAM-3 */
#endif
  :: else ->
    assert(owed[reader] >= amount && of_execution == e);
    owed[reader] = owed[reader] - amount;
    stopped[reader] = stopped[reader] || is_stop
  fi
}

active proctype generator() {
  byte e, made, of_execution, amount, owed[2];
  bool is_stop, stopped[2];
  for (e : 0 .. EXECUTIONS - 1) {
    current == e;
    made = 0; owed[0] = 0; owed[1] = 0; stopped[0] = false; stopped[1] = false;
    do
    :: atomic { len(credits[0]) > 0 -> take_credit(0) }
    :: atomic { len(credits[1]) > 0 -> take_credit(1) }
#ifdef BREAK_CREDIT
    :: atomic { IS_WANTED && made < MOST_ITEMS ->
#else
    :: atomic { HAS_CREDIT && IS_WANTED && made < MOST_ITEMS ->
#endif
         made++; owed[0]++; owed[1]++; publish(0, e, item); publish(1, e, item) }
    :: HAS_CREDIT || !IS_WANTED -> break
    od;
    publish(0, e, last); publish(1, e, last)
  }
}

active [2] proctype reader() {
  byte e, of_execution, me = _pid - 1;
  bool may_stop, has_stopped;
  mtype kind;
  for (e : 0 .. EXECUTIONS - 1) {
    current == e;
    has_stopped = false;
    if :: may_stop = true :: may_stop = false fi;
    do
    :: atomic { items[me]?of_execution, kind -> assert(of_execution == current) };
       if
       :: kind == last -> break
#ifdef BREAK_STOPPED_READER
       :: kind == item && has_stopped -> skip
#endif
       :: else -> give_back(1)  /* STREAM-1 */
       fi
    :: may_stop && !has_stopped ->
       has_stopped = true; give_back(0);
#ifdef BREAK_ALL_ENDS
       break  /* STREAM-2 */
#endif
    od;
    reported[me]++
  }
}

active proctype driver() {
  do
  :: current == EXECUTIONS -> break
  :: reported[0] > current && reported[1] > current -> current++
  :: timeout -> assert(current == EXECUTIONS)
  od
}
