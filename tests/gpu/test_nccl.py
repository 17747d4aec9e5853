"""How NCCL groups form and end, on the stand-ins, and our binding against NVIDIA's own files.

None of it shows that they work on a GPU.
"""

import ctypes
import importlib.util
import os
import signal
import subprocess
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch
from cuda.bindings import driver
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import ActorDiedError, RayChannelError

from ray_asyncdag._ray import accelerators
from ray_asyncdag.actor import calls
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.gpu import nccl_library
from ray_asyncdag.transport import shared_memory
from ray_asyncdag.transport.devices import nccl, packing
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from tests import cuda_stand_in
from tests.helpers import HANG_SECONDS, Worker, eventually, run
from tests.transports import on_stand_ins

pytestmark = [pytest.mark.slow, pytest.mark.stand_in]


@pytest.fixture(scope="module")
def ranks(cluster):
    """The first two share a GPU, and so do the last two."""
    ranks = [on_stand_ins(gpu) for gpu in "aabb"]
    yield ranks
    for rank in ranks:
        ray.kill(rank)


def on(actor, function, *args):
    return ray.get(actor.apply.remote(function, *args), timeout=HANG_SECONDS)


def read(actor, name):
    return on(actor, lambda: cuda_stand_in.variable(name).value)


def write(actor, name, value):
    on(actor, lambda: setattr(cuda_stand_in.variable(name), "value", value))


def pipeline(actors, transport="auto"):
    with InputNode() as inp:
        node = actors[0].apply.bind(torch.ones, inp)
        for actor in actors[1:]:
            node = actor.apply.bind(lambda t: t + 1, node.with_tensor_transport(transport))
    return node


def channels(graph):
    return [str(route.channel) for route in graph.plan.routes]


def test_auto_takes_ipc_on_one_gpu_and_nccl_between_two(ranks, compiled):
    graph = compiled(pipeline(ranks))
    assert channels(graph) == ["CUDA IPC", "NCCL", "CUDA IPC"]
    assert run(graph, 2).tolist() == [4, 4]


def test_all_trials_fail_in_one_round_and_before_any_init(ranks, compiled, monkeypatch):
    def refuse_handles(actor):
        refusal = (driver.CUresult.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,)
        actor.patch = mock.patch.object(driver, "cuIpcOpenMemHandle", return_value=refusal)
        actor.patch.start()

    def counts():
        return [read(rank, name) for rank in ranks for name in ("nccl_ids", "nccl_inits")]

    before = counts()
    ray.get([rank.use.remote(refuse_handles) for rank in ranks])
    monkeypatch.setattr(
        Session, "open", opening := mock.create_autospec(Session.open, side_effect=Session.open)
    )
    graph = compiled(pipeline(ranks))
    ray.get([rank.use.remote(lambda actor: actor.patch.stop()) for rank in ranks])
    assert (opening.call_count, channels(graph)) == (2, ["host memory", "NCCL", "host memory"])
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [
        0,
        0,
        1,
        1,
        0,
        1,
        0,
        0,
    ]
    assert run(graph, 1).tolist() == [4]


def test_an_actors_communicators_form_side_by_side_and_leave_its_stream_alone(ranks, compiled):
    def queued():
        return on(ranks[2], lambda: cuda_stand_in.cuda.stand_in_queued(0))

    before = queued()
    write(ranks[2], "nccl_most_joining", 0)
    graph = compiled(pipeline([ranks[0], ranks[2], ranks[1]]))
    assert (read(ranks[2], "nccl_most_joining"), queued()) == (2, before)
    graph.teardown()
    assert read(ranks[2], "nccl_open") == 0


def group_threads():
    return sum(thread.name == "ray_asyncdag-groups" for thread in threading.enumerate())


def test_a_death_during_init_leaves_no_rank_inside_nccl(ranks, compiled):
    survivors, doomed = (ranks[0], ranks[2]), on_stand_ins("c")
    write(doomed, "nccl_dies_in_init", 1)
    with pytest.raises(ActorDiedError):
        compiled(pipeline([*survivors, doomed]))
    for rank in survivors:
        assert (read(rank, "nccl_joining"), read(rank, "nccl_open")) == (0, 0)
        eventually(lambda rank=rank: on(rank, group_threads) == 0)
    assert run(compiled(pipeline(survivors)), 1).tolist() == [2]


def test_a_network_error_inside_nccl_ends_the_graph(ranks, compiled):
    def cut():
        (joined,) = calls.sessions.values()
        cuda_stand_in.nccl.nccl_break(joined.groups.communicators.handles[0])

    graph = compiled(pipeline(ranks[1:3]))
    on(ranks[1], cut)
    eventually(lambda: graph.is_teardown)
    with pytest.raises(RayChannelError, match="NCCL failed: an error in the stand-in"):
        graph.execute(1)


def test_an_nccl_that_cannot_abort_a_group_is_not_used(ranks, compiled):
    write(ranks[1], "nccl_version", 22105)
    try:
        assert channels(compiled(pipeline(ranks[1:3]))) == ["host memory"]
        with pytest.raises(ValueError, match=r"its NCCL is 2\.21, and 2\.22 is needed"):
            compiled(pipeline(ranks[1:3], "nccl"))
    finally:
        write(ranks[1], "nccl_version", 22809)


def test_an_ipc_actor_that_restarts_on_another_host_is_routed_again(ranks, compiled):
    @ray.remote(num_cpus=0, max_restarts=1)
    class Moves(Worker.__ray_actor_class__):
        def __init__(self, folder):
            has_moved = ray.get_runtime_context().was_current_actor_reconstructed
            cuda_stand_in.install(folder, "far" if has_moved else "a")
            if has_moved:
                shared_memory.host_key = lambda: "another host"

    mover = Moves.remote(cuda_stand_in.build())
    with InputNode() as inp:
        made = ranks[0].apply.bind(torch.ones, inp[0]).with_tensor_transport()
        ranks[1].echo.bind(inp[1])
        dag = MultiOutputNode([mover.apply.bind(torch.mul, made, inp[1]), made, inp[1]])
    graph = compiled(dag, restart=True)

    def outcome():
        product, ones, factor = run(graph, 2, 3)
        return channels(graph)[0], product.tolist(), ones.tolist(), factor

    assert outcome() == ("CUDA IPC", [3, 3], [1, 1], 3)
    session = graph.live.session.id
    os.kill(ray.get(mover.pid.remote()), signal.SIGKILL)
    eventually(lambda: graph.live.session.id != session)
    assert outcome() == ("NCCL", [3, 3], [1, 1], 3)


def test_the_gpus_number_comes_from_rays_manager_for_its_maker(monkeypatch):
    from ray._private.accelerators import AMDGPUAcceleratorManager

    monkeypatch.setattr(
        "ray._private.accelerators.get_accelerator_manager_for_resource",
        lambda _: AMDGPUAcceleratorManager,
    )
    monkeypatch.setattr(ray, "get_gpu_ids", lambda: [5])
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "3,5")
    assert accelerators.own_gpu_positions() == [1]


def test_packing_copies_only_bytes(monkeypatch):
    def copy_bytes(targets, sources):
        assert {tensor.dtype for tensor in [*targets, *sources]} == {torch.uint8}
        real(targets, sources)

    real, data = torch._foreach_copy_, torch.arange(12, dtype=torch.uint8).reshape(3, 4)
    monkeypatch.setattr(torch, "_foreach_copy_", copy_bytes)
    dtypes = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.int32
    tensors = [data.view(dtype) for dtype in dtypes]
    layout = packing.layout_of(packing.describe(tensors), True)
    (buffer,), arrived = packing.allocate(layout, data.device)
    buffer.copy_(*packing.pack(tensors, layout, must_copy=False))
    assert all(torch.equal(tensor.view(torch.uint8), data) for tensor in arrived)


@pytest.fixture
def nvidias_folder():
    found = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nccl")
    if not found:
        pytest.skip("needs nvidia-nccl-cu13; it needs no GPU")
    return Path(*found.submodule_search_locations)


def test_the_binding_agrees_with_nvidias_header(nvidias_folder, tmp_path):
    """The compiler compares each parameter's size and kind, each field's place and each number."""
    facts = ["sizeof(ncclUniqueId) == 128", f"ncclInProgress == {nccl_library.IN_PROGRESS}"]
    for name, parameters in nccl_library.SIGNATURES.items():
        kinds = [10 * ctypes.sizeof(p) + (p not in NOT_POINTERS) for p in parameters]
        facts.append(f"takes<{', '.join(map(str, kinds))}>({name})")
    for name, _ in nccl_library.Config._fields_:
        facts.append(
            f"offsetof(ncclConfig_t, {name}) == {getattr(nccl_library.Config, name).offset}"
        )
    for dtype, number in nccl_library.DTYPES.items():
        facts.append(f"nccl{str(dtype).removeprefix('torch.').capitalize()} == {number}")
    for op, number in nccl_library.OPS.items():
        facts.append(f"nccl{op.replace('PRODUCT', 'PROD').capitalize()} == {number}")
    config = nccl_library.non_blocking()
    facts += [f"given.magic == {config.magic}", f"given.minCTAs == {config.minCTAs}"]
    for stub in ("cuda_runtime.h", "cuda_fp16.h"):
        (tmp_path / stub).write_text("using cudaStream_t = void*;\nusing cudaEvent_t = void*;\n")
    (tmp_path / "facts.cpp").write_text(
        HEADER_CHECK + "".join(f"static_assert({fact});\n" for fact in facts)
    )
    includes = f"-I{tmp_path}", f"-I{nvidias_folder / 'include'}"
    subprocess.run(
        ["g++", "-std=c++20", "-fsyntax-only", *includes, tmp_path / "facts.cpp"], check=True
    )


NOT_POINTERS = ctypes.c_int, ctypes.c_size_t, nccl_library.UniqueId
HEADER_CHECK = """
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <nccl.h>
template <int... Kinds, typename... Parameters>
constexpr bool takes(ncclResult_t (*)(Parameters...)) {
  return ((Kinds == 10 * sizeof(Parameters) + std::is_pointer_v<Parameters>) && ...);
}
constexpr ncclConfig_t given = NCCL_CONFIG_INITIALIZER;
"""


def test_the_binding_loads_nvidias_library(nvidias_folder, cluster):
    def load():
        nccl_library.FILE = nvidias_folder / "no such library"
        missing = nccl_library.problem()
        nccl_library.FILE = nvidias_folder / "lib" / "libnccl.so.2"
        with nccl_library.as_one_group(), pytest.raises(nccl_library.NcclError) as refusal:
            nccl_library.number_from("ncclCommGetAsyncError", None)
        return missing, nccl_library.problem(), str(refusal.value)

    missing, problem, refusal = on(Worker.remote(), load)
    assert (missing, problem) == ("its torch brings no NCCL library", None)
    assert "invalid argument" in refusal


def test_our_transport_and_the_real_cupy_understand_each_other(ranks):
    """CuPy is built against NVIDIA's header, so this also holds the stand-in to that."""
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs cupy-cuda13x; it needs no GPU")

    def ours(group_id):
        transfer_stream = TransferStream(cuda_stand_in.GPU, overlaps=False, waits_on_cpu=True)
        (transport,) = nccl.Communicators(transfer_stream).join([(group_id, 0, 2)])
        transport.send([tensor := torch.tensor([1.0, 6.0], dtype=torch.bfloat16)], [1])()
        transport.all_reduce(tensor, "AVG")()
        transport.abort()
        return tensor.tolist()

    def cupys(group_id):
        from cupy.cuda import nccl as binding

        group = binding.NcclCommunicator(2, group_id, 1)
        address = (tensor := torch.zeros(2, dtype=torch.bfloat16)).data_ptr()
        group.recv(address, 2, binding.NCCL_BFLOAT16, 0, 0)
        tensor *= 2
        group.allReduce(address, address, 2, binding.NCCL_BFLOAT16, binding.NCCL_AVG, 0)
        result = tensor.tolist()
        time.sleep(0.1)
        group.abort()
        return result

    group_id = on(ranks[0], nccl.new_id)
    results = [ranks[0].apply.remote(ours, group_id), ranks[2].apply.remote(cupys, group_id)]
    assert ray.get(results, timeout=HANG_SECONDS) == [[1.5, 9]] * 2
