"""A graph's state machine, on a real native driver that has no session. It needs no cluster."""

import math
import queue
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_asyncdag import GraphClosedError, _native
from ray_asyncdag.driver.live.lifecycle import TRANSITIONS, Lifecycle, State
from tests.helpers import HANG_SECONDS

DEATH = RuntimeError("an actor died")
EVENTS = {
    "open": lambda life, _: life.open(),
    "halt": lambda life, _: life.halt(),
    "lose": lambda life, cause: life.lose_session(DEATH, cause, 30),
    "finish": lambda life, cause: life.finish(cause),
    "close": lambda life, cause: life.close(cause, 20),
    "teardown": lambda life, cause: life.tear_down(cause, 10, kills_actors=False),
    "end": lambda life, _: life.end(),
}


def started(restarts=False, executions=0):
    counts = dict(fewest_positional=0, too_many_positional=0, sinks=1, outputs=[0], window=8)
    flags = dict(takes_other_keywords=False, has_independent_outputs=False, stops_on_error=False)
    driver = _native.Driver(
        dict(inputs=[], streams=[], is_ordered=True, **counts, **flags), object()
    )
    return Lifecycle(driver, restarts), [driver.submit_in_vain() for _ in range(executions)]


@given(st.booleans(), st.lists(st.sampled_from(list(EVENTS)), max_size=12))
def test_any_order_of_events_keeps_the_invariants(restarts, events):
    life, (execution,) = started(restarts, executions=1)
    for event in events:
        state, cause, deadline = life.state, life.cause, life.deadline
        EVENTS[event](life, GraphClosedError(event))
        assert life.state is state or life.state in TRANSITIONS[state]
        assert cause is None or life.cause is cause
        assert life.deadline <= deadline
        is_closed = life.state in (State.FINISHING, State.CLOSING, State.ENDED)
        assert (life.cause is not None) == is_closed
        assert life.has_ended.done() == (life.state is State.ENDED)
        assert restarts or life.state is not State.RESTARTING
        if life.state in (State.RESTARTING, State.CLOSING, State.ENDED):
            assert execution.is_done(0)
    life.close(GraphClosedError("last"), 0)
    life.end()
    assert life.state is State.ENDED


@pytest.mark.parametrize("restarts", [False, True])
def test_a_death_fails_pending_results_and_ends_only_a_graph_that_cannot_restart(restarts):
    life, (execution,) = started(restarts, executions=1)
    life.open()
    life.halt()
    life.lose_session(DEATH, GraphClosedError("died"), math.inf)
    assert execution.failure(0) is DEATH
    assert life.open() == restarts
    assert (life.cause is None) == restarts


def test_a_stop_spares_earlier_executions():
    life, executions = started(executions=3)
    life.open()
    life.finish(GraphClosedError("stopped"), first_abandoned=1)
    assert [each.is_done(0) for each in executions] == [False, True, True]
    with pytest.raises(GraphClosedError, match="stopped"):
        life.raise_if_closed()
    life.tear_down(GraphClosedError("torn down"), 0, kills_actors=False)
    assert executions[0].is_done(0)
    assert not life.is_torn_down


def test_racing_closers_agree_on_one_cause_and_each_callback_hears_it_once():
    life, heard = started()[0], queue.SimpleQueue()
    life.on_close(heard.put)
    causes = [GraphClosedError(str(number)) for number in range(8)]
    threads = [threading.Thread(target=life.close, args=(cause, 0)) for cause in causes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    life.on_close(heard.put)
    assert [heard.get(timeout=HANG_SECONDS).args for _ in range(2)] == [life.cause.args] * 2
    with pytest.raises(queue.Empty):
        heard.get(timeout=0.05)
