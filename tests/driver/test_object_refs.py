"""ObjectRefs and ActorHandles inside values stay usable, and are freed afterwards."""

import gc
from unittest import mock

import psutil
import pytest
import ray
from ray.dag import InputNode

from ray_asyncdag._ray import actors
from ray_asyncdag.codec import object_refs
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, run


def boxed_actor():
    """The object holds the only handle to an actor, so the actor's exit shows that it was freed."""
    actor = Worker.remote()
    return [ray.put([actor]), ray.get(actor.pid.remote())]


def is_usable(message):
    box, pid = message
    return ray.get(ray.get(box, timeout=HANG_SECONDS)[0].pid.remote()) == pid


def until_settled(graph):
    """Refs are handed over in the background; this outlasts that and a wrong release after it."""
    graph.drain()
    gc.collect()
    for handle in graph.live.actors.handles.values():
        for _ in range(50):
            ray.get(handle.pid.remote())


def until_freed(pid):
    eventually(lambda: not psutil.pid_exists(pid))


@pytest.mark.parametrize("tears_down", [False, True])
def test_a_ref_made_by_an_actor_reaches_the_driver_late(workers, compiled, tears_down):
    graph = compiled(chain((workers[0], lambda _: boxed_actor()), workers[1]))
    ref = graph.execute(0)
    until_settled(graph)
    if tears_down:
        graph.teardown()
    message = ray.get(ref)
    del ref
    until_settled(graph)
    assert is_usable(message)
    pid = message[1]
    del message
    until_freed(pid)


@pytest.mark.parametrize("maker", ["driver", "actor"])
def test_an_actor_keeps_a_ref_that_its_sender_dropped(workers, compiled, maker):
    a, b, _ = workers
    with InputNode() as inp:
        message = inp if maker == "driver" else a.apply.bind(lambda _: boxed_actor(), inp)
        graph = compiled(b.use.bind(lambda actor, m: actor.seen.append(m) or m[1], message))
    pid = run(graph, boxed_actor() if maker == "driver" else None)
    until_settled(graph)
    assert ray.get(b.use.remote(lambda actor: is_usable(actor.seen[0])))
    ray.get(b.reset.remote())
    until_freed(pid)


def test_a_handle_survives_a_round_trip_as_its_only_copy(worker, compiled, gate):
    graph = compiled(chain((worker, gate)))
    actor = Worker.remote()
    pid = ray.get(actor.pid.remote())
    ref = graph.execute(actor)
    del actor
    gate.open()
    actor = ray.get(ref)
    del ref
    until_settled(graph)
    assert ray.get(actor.pid.remote()) == pid
    del actor
    until_freed(pid)


def test_ctrl_c_in_a_submit_neither_loses_nor_leaks_its_refs(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.use.bind(lambda actor, message: actor.seen.append(message), inp))
    interrupting = mock.patch.object(
        graph.live.events.new_refs, "notify", side_effect=KeyboardInterrupt
    )
    with interrupting, pytest.raises(KeyboardInterrupt):
        graph.execute(boxed_actor())
    run(graph, boxed_actor())
    until_settled(graph)
    pids = ray.get(worker.use.remote(lambda actor: [m[1] for m in actor.seen if is_usable(m)]))
    assert len(pids) == 2
    ray.get(worker.reset.remote())
    for pid in pids:
        until_freed(pid)


def test_a_decoded_ref_outlasts_its_method_and_then_goes(worker, compiled):
    """A last drop on another thread could otherwise race with the next decode, and hang a get."""

    def is_held(name):
        return any(bytes.fromhex(name) in refs for refs in list(object_refs._held))  # noqa: SLF001

    with InputNode() as inp:
        graph = compiled(worker.apply.bind(is_held, worker.apply.bind(lambda r: r[0].hex(), inp)))
    ref = ray.put(1)
    eventually(lambda: run(graph, [ref]))
    eventually(lambda: not ray.get(worker.apply.remote(is_held, ref.hex())))


def test_many_refs_in_flight(workers, compiled):
    graph = compiled(chain(workers[0], (workers[1], lambda ref: ray.put(ray.get(ref) + 1))))
    results = list(graph.map(ray.put(i) for i in range(200)))
    until_settled(graph)
    assert ray.get(results, timeout=HANG_SECONDS) == list(range(1, 201))


def test_refs_are_collected_again_after_a_call_that_failed(worker, compiled, monkeypatch):
    def fail_once(handle, function, *args):
        calls.append(function.__name__)
        if len(calls) == 1:
            raise ray.exceptions.ActorUnavailableError("a network error", None)
        return call_at_once(handle, function, *args)

    graph, calls, call_at_once = (
        compiled(chain((worker, lambda x: [ray.put(x)]))),
        [],
        actors.call_at_once,
    )
    monkeypatch.setattr(actors, "call_at_once", fail_once)
    assert ray.get(run(graph, 7)[0]) == 7
    eventually(lambda: calls[:2] == ["hand_over_refs"] * 2)
