"""An actor in a graph is still an ordinary actor."""

import asyncio
import contextvars
import sys
import threading
import time

import numpy as np
import pytest
import ray
from ray.dag import InputNode

import ray_asyncdag
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, run


@ray.remote(num_cpus=0)
class Exclusive:
    def __init__(self):
        self.inside = 0

    def enter(self, _=None):
        self.inside += 1
        time.sleep(0.0002)
        seen = self.inside
        self.inside -= 1
        return seen

    def stream(self):
        for _ in range(50):
            yield self.enter()

    @staticmethod
    def static(value):
        return value

    @classmethod
    def named(cls, value):
        return cls.__name__, value


@ray.remote(num_cpus=0, concurrency_groups={"side": 1})
class Mailbox:
    def __init__(self):
        self.queue = asyncio.Queue()
        self.tenant = contextvars.ContextVar("tenant", default="unset")

    async def put(self, item):
        self.queue.put_nowait(item)
        return id(asyncio.get_running_loop())

    async def take(self, label):
        if label == "bad":
            raise KeyError(label)
        before = self.tenant.get()
        self.tenant.set(label)
        return label, await self.queue.get(), before

    def with_loop(self, value):
        return value, id(asyncio.get_running_loop())

    @ray.method(concurrency_group="side")
    async def aside(self, _=None):
        return id(asyncio.get_running_loop())

    async def through_own_graph(self, value):
        with InputNode() as inp:
            dag = ray.get_runtime_context().current_actor.with_loop.bind(inp)
        async with ray_asyncdag.compile(dag) as graph:
            return await (await graph.execute_async(value))


def test_graph_calls_and_plain_calls_never_overlap_or_starve(cluster, compiled):
    actor = Exclusive.remote()
    with InputNode() as inp:
        graph = compiled(actor.enter.bind(inp))
    plain = [actor.enter.remote() for _ in range(100)]
    streamed = actor.stream.remote()
    counts = set()
    while ray.wait([streamed.completed()], timeout=0)[1]:
        counts.update(graph.map(range(100)))
    assert counts | set(ray.get([*plain, *streamed])) == {1}

    with InputNode() as inp:
        assert run(compiled(actor.named.bind(actor.static.bind(inp))), 1) == ("Exclusive", 1)
    assert ray.get([actor.static.remote(2), actor.named.remote(3)]) == [2, ("Exclusive", 3)]


def test_a_threaded_actor_takes_plain_calls_during_a_graph_call(cluster, compiled, gate):
    actor = Worker.options(max_concurrency=2).remote()
    ref = compiled(chain((actor, gate))).execute(1)
    gate.until_entered()
    assert ray.get(actor.echo.remote(2), timeout=HANG_SECONDS) == 2
    gate.open()
    assert ray.get(ref) == 1


def test_graphs_share_an_actor_and_its_one_thread(workers, compiled, gate):
    a, b, _ = workers
    blocked = compiled(chain((b, gate), (a, lambda _: threading.get_ident())))
    free = compiled(chain((a, lambda _: threading.get_ident())))
    ref = blocked.execute(0)
    (thread,) = {run(free, 0) for _ in range(200)}
    time.sleep(0.01)
    gate.open()
    assert ray.get(ref) == thread
    blocked.teardown()
    assert run(free, 0) == thread


def test_teardown_does_not_wait_for_another_graph(workers, compiled, gate):
    busy, idle = compiled(chain((workers[0], gate))), compiled(chain(workers[0]))
    ref = busy.execute(0)
    gate.until_entered()
    queued = idle.execute(0)
    idle.teardown()
    with pytest.raises(ray_asyncdag.GraphClosedError):
        ray.get(queued)
    gate.open()
    assert ray.get(ref) == 0


def test_async_methods_run_on_the_actors_loop(cluster, compiled):
    mailbox = Mailbox.remote()
    with InputNode() as inp:
        graph = compiled(mailbox.with_loop.bind(mailbox.take.bind(inp)))
    for i in range(5):
        ref = graph.execute(i)
        loop = ray.get(mailbox.put.remote(-i), timeout=HANG_SECONDS)
        assert ray.get(ref) == ((i, -i, "unset"), loop)
        with pytest.raises(KeyError):
            run(graph, "bad")
    with InputNode() as inp:
        assert run(compiled(mailbox.aside.bind(inp)), 0) == ray.get(mailbox.aside.remote()) != loop
    assert ray.get(mailbox.through_own_graph.remote(1), timeout=HANG_SECONDS) == (1, loop)


@ray.remote(num_cpus=0)
class Configured:
    def __init__(self):
        import torch

        torch.set_grad_enabled(False)
        torch.set_default_dtype(torch.float64)
        torch.set_default_device("meta")
        self.tenant = contextvars.ContextVar("tenant")
        self.tenant.set("blue")

    def switch(self, name):
        self.tenant.set(name)

    def observe(self, _=None):
        import torch

        made = torch.ones(1)
        return torch.is_grad_enabled(), str(made.dtype), made.device.type, self.tenant.get()


def test_what_init_set_on_its_thread_holds_in_graph_calls(cluster, compiled):
    def observing():
        with InputNode() as inp:
            return compiled(actor.observe.bind(inp))

    actor = Configured.remote()
    with observing() as graph:
        assert run(graph, 0) == (False, "torch.float64", "meta", "blue")
    actor.switch.remote("green")
    assert run(observing(), 0) == ray.get(actor.observe.remote())


def test_an_actor_compiles_a_graph_over_other_actors(workers):
    a, b, c = workers

    def compile_and_run(value):
        with ray_asyncdag.compile(chain(b, c)) as graph:
            return run(graph, value)

    assert ray.get(a.apply.remote(compile_and_run, 5)) == 5


def test_waiting_for_a_graph_that_needs_your_own_actor_raises(cluster):
    def submit(actor):
        graph = ray_asyncdag.compile(chain(ray.get_runtime_context().current_actor))
        actor.seen.append(graph.execute("later"))
        with pytest.raises(ray_asyncdag.GraphDeadlockError):
            ray.get(actor.seen[0])

    def is_ready(actor):
        return bool(ray_asyncdag.wait(actor.seen, timeout=0)[0])

    actor = Worker.remote()
    ray.get(actor.use.remote(submit), timeout=HANG_SECONDS)
    eventually(lambda: ray.get(actor.use.remote(is_ready)))
    assert ray.get(actor.use.remote(lambda actor: ray.get(actor.seen[0]))) == "later"


def test_an_actor_imports_neither_torch_nor_numpy_for_plain_values(cluster, compiled):
    @ray.remote(num_cpus=0)
    class Bare:
        def modules(self, _):
            return set(sys.modules)

    actor = Bare.remote()
    before = ray.get(actor.modules.remote(0))
    with InputNode() as inp:
        added = run(compiled(actor.modules.bind(inp)), 0) - before
    assert not {"torch", "numpy", "cupy", "ray.dag"} & added


@pytest.mark.slow
def test_a_graph_compiled_in_a_serve_replica(run_script):
    output = run_script("""
        import asyncio
        import ray_asyncdag
        from ray import serve
        from tests.helpers import Worker, fan

        ray_asyncdag.install()
        connect()
        serve.start(proxy_location="Disabled")

        @serve.deployment(ray_actor_options={"num_cpus": 0})
        class Model:
            def __init__(self):
                dag = fan((Worker.remote(), abs), (Worker.remote(), str))
                self.graph = dag.experimental_compile(enable_asyncio=True)

            async def __call__(self, value):
                outputs = await asyncio.gather(*await self.graph.execute_async(value))
                return type(self.graph).__module__.split(".")[0], *outputs

        handle = serve.run(Model.bind(), route_prefix=None)
        responses = [handle.remote(-i) for i in range(20)]
        for i, response in enumerate(responses):
            assert response.result() == ("ray_asyncdag", i, str(-i))
        serve.shutdown()
        print("served")
    """)
    assert "served" in output


class Trains:
    def __init__(self):
        self.state = {name: np.zeros(200_000) for name in "abcd"}

    def step(self, _):
        for weights in self.state.values():
            weights += 1

    def checkpoint(self):
        return self.state


class Streams(Trains):
    def checkpoints(self):
        for _ in range(4):
            yield self.state


class TrainsAsync(Trains):
    async def step_later(self, _):
        await asyncio.sleep(0)
        self.step(None)

    async def checkpoint_later(self):
        await asyncio.sleep(0)
        return self.state

    async def checkpoints(self):
        for _ in range(4):
            yield self.state


def is_whole(state):
    return len(np.unique(list(state.values()))) == 1


@pytest.mark.parametrize(
    ("kind", "step", "read"),
    [
        (Trains, "step", "checkpoint"),
        (Streams, "step", "checkpoints"),
        (TrainsAsync, "step", "checkpoint"),
        (TrainsAsync, "step_later", "checkpoint_later"),
        (TrainsAsync, "step_later", "checkpoints"),
    ],
)
def test_a_plain_calls_result_is_stored_before_the_next_graph_call(compiled, kind, step, read):
    actor = ray.remote(num_cpus=0)(kind).remote()
    with InputNode() as inp:
        graph = compiled(getattr(actor, step).bind(inp))
    for _ in range(5):
        steps = [graph.execute(0) for _ in range(60)]
        result = getattr(actor, read).remote()
        assert all(map(is_whole, ray.get(list(result) if read == "checkpoints" else [result])))
        ray.get(steps)


def test_an_async_graph_calls_result_is_copied_before_the_next_plain_call(compiled):
    @ray.remote(num_cpus=0)
    class Racer:
        async def read(self, _):
            state = [0]
            asyncio.get_running_loop().call_soon(state.append, 1)
            return state

    with InputNode() as inp:
        assert run(compiled(Racer.remote().read.bind(inp)), 0) == [0]


def test_busy_or_paused_streams_of_an_async_actor_do_not_starve_its_graph(compiled):
    @ray.remote(num_cpus=0)
    class Chatty:
        async def talk(self):
            while True:
                yield bytes(10_000)

        async def echo(self, value):
            return value

    actor = Chatty.remote()
    graph = compiled(chain(actor))
    streams = [actor.talk.remote() for _ in range(3)]
    if tuple(map(int, ray.__version__.split(".")[:2])) >= (2, 61):
        streams.append(actor.talk.options(_generator_backpressure_num_objects=1).remote())
    ray.get([next(stream) for stream in streams])
    assert [run(graph, number) for number in range(100)] == list(range(100))
    ray.kill(actor)
