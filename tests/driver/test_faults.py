"""Deaths, stalls and methods that never return."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import ray
from ray.dag import InputNode
from ray.exceptions import ActorDiedError, RayActorError, RayChannelError

import ray_asyncdag
from ray_asyncdag.driver.session import actor_set
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, fan, graph_mappings, run


def test_sigkill_fails_every_kind_of_waiter_and_survivors_are_reusable(worker, compiled, gate):
    victim = Worker.remote()
    pid = ray.get(victim.pid.remote())
    graph = compiled(chain((victim, gate), worker))

    async def main():
        futures = [await graph.execute_async(i) for i in range(3)]
        ref, submitted = graph.execute(3), graph.submit(4)
        asyncio.get_running_loop().call_later(0.05, os.kill, pid, signal.SIGKILL)
        waits = [*futures, asyncio.to_thread(ray.get, ref), asyncio.wrap_future(submitted)]
        return await asyncio.wait_for(asyncio.gather(*waits, return_exceptions=True), HANG_SECONDS)

    assert [type(error) for error in asyncio.run(main())] == [ActorDiedError] * 5
    with pytest.raises(RayChannelError, match=r"Worker.* died") as caught:
        graph.execute(0)
    assert isinstance(caught.value, ActorDiedError)
    assert graph.is_teardown
    assert run(compiled(chain(worker)), 1) == 1
    with pytest.raises(ActorDiedError):
        compiled(chain(worker, victim))
    assert run(compiled(chain(worker)), 2) == 2


def test_the_error_has_rays_cause_and_finished_results_stay(cluster, compiled):
    victim = Worker.remote()
    graph = compiled(chain((victim, lambda seconds: time.sleep(seconds) or seconds)))
    finished, pending = graph.execute(0), graph.execute(600)
    ray_asyncdag.wait([finished])
    ray.kill(victim)
    with pytest.raises(ActorDiedError, match=r"ray\.kill"):
        ray.get(pending, timeout=HANG_SECONDS)
    assert ray.get(finished) == 0


@ray.remote(num_cpus=0)
class AsyncWorker:
    async def apply(self, function, value):
        return function(value)


@pytest.mark.parametrize("kind", [Worker, AsyncWorker], ids=["plain", "async"])
@pytest.mark.parametrize("leave", [sys.exit, lambda _: ray.actor.exit_actor()], ids=["sys", "ray"])
def test_a_method_that_exits_ends_its_actor(cluster, compiled, kind, leave):
    actor = kind.remote()
    with pytest.raises(ActorDiedError):
        run(compiled(chain((actor, leave))), 0)
    with pytest.raises(RayActorError):
        ray.get(actor.apply.remote(str, 0), timeout=HANG_SECONDS)


@pytest.mark.parametrize("forker", ["os", "libc"])
def test_a_forked_child_does_not_hide_its_parents_death(cluster, compiled, forker):
    def fork(request):
        if request == "hang":
            time.sleep(600)
        libc = ctypes.PyDLL(None)
        child = os.fork() if forker == "os" else libc.fork()
        if child == 0:
            libc.sleep(20)
            libc["_exit"](0)
        return os.getpid(), child

    graph = compiled(chain((Worker.remote(), fork)))
    parent, child = run(graph, "fork")
    child = psutil.Process(child)
    ref = graph.execute("hang")
    os.kill(parent, signal.SIGKILL)
    with pytest.raises(ActorDiedError):
        ray.get(ref, timeout=HANG_SECONDS)
    if child.is_running():
        child.kill()


def test_with_restart_the_graph_resumes_until_ray_gives_up(worker, compiled):
    def pid_or_die(request):
        return os.getpid() if request == "pid" else os.kill(os.getpid(), signal.SIGKILL)

    graph = compiled(
        chain((Worker.options(max_restarts=2).remote(), pid_or_die), worker), restart=True
    )
    pids = set()
    for _ in range(3):
        pids.add(run(graph, "pid"))
        for ref in [graph.execute("die"), graph.execute("pid")]:
            with pytest.raises(ActorDiedError):
                ray.get(ref, timeout=HANG_SECONDS)
    assert len(pids) == 3
    with pytest.raises(RayChannelError, match="died"):
        graph.execute("pid")


def test_sigkill_of_the_driver_frees_actors_that_outlive_it(cluster, compiled, script):
    actor = Worker.options(name="survivor", namespace="faults").remote()
    pid = ray.get(actor.pid.remote())
    program = script("""
        import time, numpy, ray_asyncdag
        from tests.helpers import chain, run
        connect(namespace="faults")
        graph = ray_asyncdag.compile(chain(ray.get_actor("survivor")))
        held = run(graph, numpy.ones(1 << 20))
        print("running", flush=True)
        time.sleep(600)
    """)
    with subprocess.Popen([sys.executable, program], stdout=subprocess.PIPE, text=True) as driver:
        assert "running\n" in driver.stdout
        assert graph_mappings(pid)
        driver.kill()
    eventually(lambda: not graph_mappings(pid))
    assert run(compiled(chain(actor)), 1) == 1


def test_teardown_waits_for_the_running_method_and_drops_the_queue(worker, compiled):
    def slow_record(actor, value):
        actor.seen.append("began")
        time.sleep(0.3)
        actor.seen.append(value)

    with InputNode() as inp:
        graph = compiled(worker.use.bind(slow_record, inp))
    refs = [graph.execute(i) for i in range(3)]
    eventually(lambda: ray.get(worker.__ray_call__.remote(lambda actor: actor.seen)))
    graph.teardown()
    assert ray.get(worker.__ray_call__.remote(lambda actor: actor.seen)) == ["began", 0]
    with pytest.raises(RayChannelError):
        ray.get(refs[1])


def test_teardown_gives_up_on_a_stuck_method_and_can_kill_later(
    cluster, compiled, gate, dag_context, caplog
):
    actor = Worker.remote()
    graph = compiled(chain((actor, gate)))
    graph.execute(0)
    gate.until_entered()
    dag_context.teardown_timeout = 0.2
    graph.teardown()
    assert "Worker.apply, still running" in caplog.text
    graph.teardown(kill_actors=True)
    with pytest.raises(RayActorError):
        ray.get(actor.pid.remote(), timeout=HANG_SECONDS)


def test_exit_is_clean_with_stuck_methods_and_spares_detached_actors(run_script):
    run_script("""
        import asyncio, threading, time, ray_asyncdag
        from tests.helpers import Worker, chain, run
        connect(namespace="faults")
        detached = Worker.options(name="detached", lifetime="detached").remote()
        idle = ray_asyncdag.compile(chain(detached))
        stuck = ray_asyncdag.compile(chain((Worker.remote(), time.sleep)))
        future = stuck.submit(600)
        future.add_done_callback(lambda _: None)

        def keep_calling():
            while True:
                try:
                    idle.execute(0).get()
                except ray_asyncdag.GraphClosedError:
                    pass

        threading.Thread(target=keep_calling, daemon=True).start()
    """)
    detached = ray.get_actor("detached", "faults")
    assert ray.get(detached.echo.remote(1)) == 1
    ray.kill(detached)


def test_results_outlive_ray_itself(run_script):
    run_script("""
        import numpy, ray_asyncdag
        from tests.helpers import Worker, chain, run
        connect()
        graph = ray_asyncdag.compile(chain(Worker.remote()))
        held = [run(graph, numpy.full(50_000, i)) for i in range(20)]
        ray.shutdown()
        assert graph.is_teardown
        del graph
        assert all((array == i).all() for i, array in enumerate(held))
    """)


def test_a_long_stall_logs_once_who_waits_for_whom(workers, compiled, gate, caplog):
    ref = compiled(chain((workers[0], gate), workers[1]), stall_warning_s=0.1).execute(0)
    eventually(lambda: "has stalled" in caplog.text)
    time.sleep(1.2)
    (message,) = caplog.messages
    assert ".apply is still running" in message
    assert ".echo waits for Worker" in message
    gate.open()
    assert ray.get(ref) == 0


def test_ctrl_c_ends_a_compile_that_waits_for_an_unplaced_actor(
    worker, compiled, caplog, monkeypatch
):
    def interrupt_once_logged():
        eventually(lambda: "is not placed: it needs {'missing': 1.0}" in caplog.text)
        os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(actor_set, "_EXPLAIN_AFTER_SECONDS", 0.2)
    unplaced = Worker.options(resources={"missing": 1}).remote()
    threading.Thread(target=interrupt_once_logged).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(fan(worker, unplaced))
    ray.kill(unplaced)
    assert run(compiled(chain(worker)), 1) == 1


def test_under_install_an_execution_after_a_kill_fails_at_get(worker, installed, compiled):
    for _ in range(3):
        victim = Worker.remote()
        graph = compiled(fan(victim, worker))
        ray.kill(victim)
        refs = graph.execute(1)
        with pytest.raises(ActorDiedError):
            ray.get(refs, timeout=HANG_SECONDS)


def test_teardown_kills_a_stuck_method_without_its_usual_wait(compiled, gate, caplog):
    graph = compiled(chain((stuck := Worker.remote(), gate)))
    graph.execute(1)
    gate.until_entered()
    began = time.monotonic()
    graph.teardown(kill_actors=True)
    assert time.monotonic() - began < 15
    assert "kill_actors" not in caplog.text
    with pytest.raises(ActorDiedError):
        ray.get(stuck.pid.remote())


def test_a_result_that_was_sent_before_teardown_is_kept(worker):
    for number in range(30):
        with ray_asyncdag.compile(chain(worker)) as graph:
            future = graph.submit(number)
            eventually(lambda: graph.live.session.memory.activity_of(1)[0] == 1)
        assert future.result(0) == number
