import os
import time

import pytest
import ray
from ray.exceptions import ActorDiedError

from ray_asyncdag import RayActorScheduler
from tests.helpers import HANG_SECONDS, Worker, eventually, refuse_odd


def apply(actor, *args):
    return actor.apply.remote(*args)


def test_refs_are_real_whether_or_not_a_slot_was_free(workers):
    with RayActorScheduler(workers, apply) as scheduler:
        for _ in range(2):
            refs = [scheduler.submit(refuse_odd, ray.put(number)) for number in range(60)]
            assert all(type(ref) is ray.ObjectRef for ref in refs)
            assert ray.get([workers[0].echo.remote(ref) for ref in refs[::2]]) == list(
                range(0, 60, 2)
            )
            for ref in refs[1::2]:
                with pytest.raises(KeyError):
                    ray.get(ref)
        stats = scheduler.stats()
        assert (stats.submitted, sum(stats.calls), stats.unfinished) == (120, 120, 0)
    with pytest.raises(RuntimeError, match="closed"):
        scheduler.submit(int)


def test_slots_are_dealt_in_turn_and_every_keyword_is_the_users(workers):
    def call(actor, **named):
        assert named == {"self": 1, "timeout": 2}
        return actor.pid.remote()

    with RayActorScheduler(workers, call) as scheduler:
        pids = [ray.get(scheduler.submit(self=1, timeout=2)) for _ in range(9)]
    assert pids == ray.get([worker.pid.remote() for worker in workers]) * 3


def test_a_stuck_actor_gets_only_its_slots(workers, gate):
    stuck = ray.get(workers[0].pid.remote())

    def work(number):
        return gate(number) if os.getpid() == stuck else number

    with RayActorScheduler(workers[:2], apply, queue_max_size=3) as scheduler:
        refs = [scheduler.submit(work, number) for number in range(50)]
        try:
            assert len(ray.wait(refs, num_returns=47, timeout=HANG_SECONDS)[0]) == 47
            assert scheduler.stats().calls[0] <= 3
        finally:
            gate.open()
    assert ray.get(refs) == list(range(50))


def test_a_dead_actor_leaves_the_rotation_until_none_is_left(cluster):
    actors = [Worker.remote(), Worker.remote()]
    with RayActorScheduler(actors, apply) as scheduler:
        ray.get([scheduler.submit(int) for _ in range(4)])
        ray.kill(actors[0])
        refs = [scheduler.submit(time.sleep, 0.002) for _ in range(100)]
        failures = [ref.future().exception() for ref in refs]
        assert sum(isinstance(error, ActorDiedError) for error in failures) <= 4
        assert [ray.get(scheduler.submit(int)) for _ in range(10)] == [0] * 10
        ray.kill(actors[1])
        eventually(lambda: scheduler.stats().is_dead == (True, True))
        for ref in [scheduler.submit(int) for _ in range(20)]:
            with pytest.raises(ActorDiedError):
                ray.get(ref, timeout=HANG_SECONDS)


def test_mistakes_are_named(worker):
    for arguments in [([], apply), (["actor"], apply), ([worker], apply, 0)]:
        with pytest.raises(ValueError, match="must be"):
            RayActorScheduler(*arguments)
    with (
        RayActorScheduler([worker], lambda actor: 5) as scheduler,
        pytest.raises(TypeError, match="one ObjectRef"),
    ):
        ray.get(scheduler.submit())
