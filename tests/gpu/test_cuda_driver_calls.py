"""CUDA IPC and pinning in real actors, through NVIDIA's binding but over a stand-in for the driver.

That checks our protocol and arguments. Only a GPU can show that they work.
"""

import contextlib
import ctypes
import os
import random
import signal
import time
from unittest import mock

import numpy as np
import pytest
import ray
import torch
from cuda.bindings import driver
from ray.dag import InputNode
from ray.exceptions import RayChannelError

from ray_asyncdag import _native
from ray_asyncdag.gpu import pinning
from ray_asyncdag.transport.devices import ipc
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from tests import cuda_stand_in
from tests.helpers import HANG_SECONDS, chain, eventually, run

pytestmark = [pytest.mark.slow, pytest.mark.stand_in]

SLOT_BYTES = 1024
FOR_EVER = 1_000_000


@ray.remote(num_cpus=0, max_concurrency=3)
class End:
    def __init__(self, folder):
        cuda_stand_in.install(folder, "the only GPU")
        self.library = cuda_stand_in.cuda
        ipc.SLOT_BYTES = SLOT_BYTES

    def apply(self, function, *values):
        return function(self, *values)


def on(end, function, *values):
    return ray.get(end.apply.remote(function, *values), timeout=HANG_SECONDS)


@pytest.fixture(scope="module")
def ends(cluster):
    ends = [End.remote(cuda_stand_in.build()) for _ in range(2)]
    yield ends
    for end in ends:
        ray.kill(end)


def set_variable(_, name, value):
    cuda_stand_in.variable(name).value = value


def connect(writer, reader, waits_on_cpu=False, first_slot=0):
    def offer(end):
        end.rendezvous = ipc.Rendezvous()
        return end.rendezvous.offer

    def join(end, offered):
        end.transfers = TransferStream(cuda_stand_in.GPU, False, waits_on_cpu)
        end.transport = ipc.IpcTransport(end.transfers, offered, vars(end).pop("rendezvous", None))
        end.transport.slots_done = first_slot
        end.transport.slots.count_for_peer(first_slot)
        end.tensors = []

    offered = on(writer, offer)
    ray.get([end.apply.remote(join, offered) for end in (writer, reader)], timeout=HANG_SECONDS)


def send(end, batches, stall=0):
    for batch in batches:
        end.library.stand_in_stall(stall)
        end.transport.send([torch.tensor(list(data), dtype=torch.uint8) for data in batch], [1])


def receive(end, batches, stall=0):
    for batch in batches:
        end.library.stand_in_stall(stall)
        end.tensors += (tensors := [torch.zeros(len(data), dtype=torch.uint8) for data in batch])
        end.transport.receive(tensors, 0)()


def received(end):
    eventually(end.transfers.is_idle)
    end.transfers.check()
    return [tensor.numpy().tobytes() for tensor in end.tensors]


def abort(end):
    end.transport.abort()
    return end.library.stand_in_held(), end.transfers.is_idle()


def abort_all(*ends):
    states = ray.get([end.apply.remote(abort) for end in ends], timeout=HANG_SECONDS)
    assert states == [(0, True)] * len(ends)


@pytest.mark.parametrize("seed", range(8))
def test_no_slot_is_read_or_reused_early_whichever_stream_lags(ends, seed):
    rng = random.Random(seed)
    sizes = [1, 255, 256, 257, SLOT_BYTES, SLOT_BYTES + 1, 9 * SLOT_BYTES]
    batches = [[*map(rng.randbytes, rng.choices(sizes, k=rng.randint(1, 6)))] for _ in range(40)]
    writer, reader = ends
    connect(writer, reader, first_slot=(1 << 32) - 20 if seed < 4 else 0)
    sending = writer.apply.remote(send, batches, seed % 2)
    on(reader, receive, batches, seed // 2 % 2)
    assert on(reader, received) == [data for batch in batches for data in batch]
    ray.get(sending)
    abort_all(*ends)


def test_tensors_share_slots_so_that_many_leave_without_their_reader(ends):
    connect(*ends)
    on(ends[0], send, [[b"x" * 256] * (ipc.SLOTS * SLOT_BYTES // 256)])
    abort_all(*ends)


def test_an_abort_frees_a_writer_that_waits_for_room_and_keeps_memory_until_the_reader_closes(ends):
    writer, reader = ends
    connect(writer, reader)
    blocked = writer.apply.remote(send, [[bytes(9 * SLOT_BYTES)]])
    aborting = writer.apply.remote(abort)
    with pytest.raises(RuntimeError, match="the graph has ended"):
        ray.get(blocked, timeout=HANG_SECONDS)
    assert not ray.wait([aborting], timeout=0.2)[0]
    abort_all(reader)
    assert ray.get(aborting, timeout=HANG_SECONDS) == (0, True)


def test_a_writer_that_waits_for_room_notices_its_readers_abort(ends):
    writer, reader = ends
    connect(writer, reader)
    blocked = writer.apply.remote(send, [[bytes(9 * SLOT_BYTES)]])
    abort_all(reader)
    with pytest.raises(ConnectionError):
        ray.get(blocked, timeout=HANG_SECONDS)
    abort_all(writer)


@pytest.mark.parametrize("victim", ["writer", "reader"])
def test_a_stream_that_waits_for_a_dead_peer_is_freed_although_queries_block(ends, victim):
    survivor, doomed = ends[0], End.remote(cuda_stand_in.build())
    writer, reader = (doomed, survivor) if victim == "writer" else (survivor, doomed)
    connect(writer, reader)
    on(doomed, lambda end: end.library.stand_in_stall(FOR_EVER))
    batches = [[bytes(SLOT_BYTES * (ipc.SLOTS + 1))]]
    ray.get([writer.apply.remote(send, batches), reader.apply.remote(receive, batches)])
    assert not on(survivor, lambda end: time.sleep(0.1) or end.transfers.is_idle())
    reading = survivor.apply.remote(lambda _: cuda_stand_in.current_stream().synchronize())
    on(survivor, set_variable, "cuda_queries_block", 1)
    aborting = survivor.apply.remote(abort)
    time.sleep(0.2)
    os.kill(on(doomed, lambda _: os.getpid()), signal.SIGKILL)
    assert ray.get([aborting, reading], timeout=HANG_SECONDS) == [(0, True), None]
    on(survivor, set_variable, "cuda_queries_block", 0)


def test_a_wait_on_the_host_never_passes_off_an_aborted_transfer_as_done(ends):
    writer, reader = ends
    connect(writer, reader, waits_on_cpu=True)
    on(writer, send, [[b"late"]], 1000)
    waiting = reader.apply.remote(receive, [[b"late"]])
    assert not ray.wait([waiting], timeout=0.1)[0]
    abort_all(*ends)
    with pytest.raises(RuntimeError, match="the graph has ended"):
        ray.get(waiting)


def there_and_back(compiled, first, second):
    def make(_, size):
        return {"size": size, "parts": [torch.arange(size) * n for n in range(5)]}

    with InputNode() as inp:
        made = first.apply.bind(make, inp).with_tensor_transport()
        total = second.apply.bind(lambda _, value: sum(value["parts"]), made)
        dag = first.apply.bind(lambda _, tensor: tensor.tolist(), total.with_tensor_transport())
    return compiled(dag)


def until_nothing_is_held(ends):
    eventually(lambda: not any(on(end, lambda e: e.library.stand_in_held()) for end in ends))


def test_a_graph_takes_ipc_both_ways_and_leaves_nothing(ends, compiled):
    graph = there_and_back(compiled, *ends)
    assert [str(route.channel) for route in graph.plan.routes] == ["CUDA IPC"] * 2
    sizes = [3, 0, 2000, 1]
    assert list(graph.map(sizes)) == [list(range(0, 10 * size, 10)) for size in sizes]
    graph.teardown()
    until_nothing_is_held(ends)


@contextlib.contextmanager
def patched(end, target, **how):
    def start(actor):
        actor.patch = mock.patch(target, **how)
        actor.patch.start()

    on(end, start)
    try:
        yield
    finally:
        on(end, lambda e: e.patch.stop())


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        ("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("cuIpcOpenMemHandle", "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"),
        ("cuStreamWaitValue32", "CUDA_ERROR_NOT_SUPPORTED"),
        ("cuMemcpyAsync", "CUDA_SUCCESS"),
    ],
)
def test_a_failed_trial_falls_back_to_host_memory(ends, compiled, call, outcome):
    status = getattr(driver.CUresult, outcome)
    with patched(ends[1], f"cuda.bindings.driver.{call}", return_value=(status,)):
        graph = there_and_back(compiled, *ends)
    assert "host memory, because a trial over CUDA IPC failed" in str(graph.plan)
    assert run(graph, 2) == [0, 10]
    until_nothing_is_held(ends)


def test_a_trial_that_hangs_falls_back_and_never_holds_the_users_stream(ends, compiled):
    def queued_by_users():
        return [on(end, lambda e: e.library.stand_in_queued(0)) for end in ends]

    before = queued_by_users()
    on(ends[0], set_variable, "cuda_stalls_next_kernel_for", 3000)
    patience = "ray_asyncdag.actor.tensors.device_groups._TRIAL_SECONDS"
    with patched(ends[0], patience, new=0.5), patched(ends[1], patience, new=0.5):
        graph = there_and_back(compiled, *ends)
    assert "a trial over CUDA IPC failed: it did not end in time" in str(graph.plan)
    assert run(graph, 2) == [0, 10]
    assert queued_by_users() == before
    until_nothing_is_held(ends)


def test_a_gpu_fault_ends_the_graph_although_no_method_sees_it(ends, compiled):
    graph = there_and_back(compiled, *ends)
    run(graph, 1)
    on(ends[0], set_variable, "cuda_has_faulted", 1)
    with pytest.raises(RayChannelError, match="CUDA_ERROR_ASSERT"):
        eventually(lambda: not run(graph, 1))
    graph.teardown()
    on(ends[0], set_variable, "cuda_has_faulted", 0)
    until_nothing_is_held(ends)


def read_as_gpu(end, array):
    with pinning.pinned(array.base, 0):
        addresses = array.ctypes.data, _native.pages_of(array.base)[2] + 8
        is_pinned = [end.library.stand_in_is_pinned(ctypes.c_void_p(a)) for a in addresses]
        return is_pinned, ctypes.c_int64.from_address(addresses[1]).value


def test_pinning_never_covers_a_users_array_and_ends_with_the_graph(ends, compiled):
    graph = compiled(chain((ends[1], read_as_gpu)))
    for number, size in enumerate([100_000, 100_000, 120_000, 1_000_000]):
        assert run(graph, np.arange(size) + number) == ([False, True], number + 1)
    assert run(graph, np.arange(10_000)) == ([False, False], 1)
    graph.teardown()
    until_nothing_is_held(ends)


def test_pages_that_another_process_trims_are_unpinned(ends, compiled):
    graph = compiled(chain((ends[1], read_as_gpu)))
    assert run(graph, np.arange(100_000))[0][1]
    eventually(
        lambda: graph.live.session.trim() or not on(ends[1], lambda e: e.library.stand_in_held())
    )
    assert run(graph, np.arange(100_000))[0][1]


def test_at_the_cap_old_pins_make_way_and_recent_ones_are_explained(ends, compiled):
    def is_pinned(megabytes):
        return run(graph, np.arange(megabytes << 17))[0][1]

    graph = compiled(chain((ends[1], read_as_gpu)))
    until_nothing_is_held(ends)
    with (
        patched(ends[1], "ray_asyncdag.gpu.pinning._MOST_BYTES", new=5 << 20),
        patched(ends[1], "ray_asyncdag.gpu.pinning.warn_once"),
    ):
        assert [is_pinned(4), is_pinned(2)] == [True, False]
        assert "5 MiB" in on(ends[1], lambda _: pinning.warn_once.call_args.args[0])
        eventually(lambda: is_pinned(2))
