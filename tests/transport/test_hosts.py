"""Graphs over several Ray nodes on loopback.

The imported tests run again here, with two actors on one far node and the third on another.
"""

import asyncio
import concurrent.futures
import os
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from ray.dag import InputNode
from ray.exceptions import ActorDiedError

import ray_asyncdag
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.protocol.topology import Topology
from ray_asyncdag.transport import network
from tests.api import (
    test_differential,
    test_random_requests,
    test_random_streams,
    test_refs,
    test_streams,
    test_unordered,
)
from tests.api.test_errors import *  # noqa: F403
from tests.api.test_graphs import *  # noqa: F403
from tests.api.test_stages import *  # noqa: F403
from tests.api.test_when import *  # noqa: F403
from tests.codec import test_arrays
from tests.codec.test_codec import *  # noqa: F403
from tests.compiler.test_compiler import Unplaced, plan_of
from tests.direct_calls import test_direct
from tests.driver import test_faults, test_object_refs, test_resources
from tests.helpers import (
    HANG_SECONDS,
    Worker,
    chain,
    eventually,
    fan,
    graph_mappings,
    run,
    shared_bytes,
)
from tests.observe import test_observe, test_traces
from tests.transport import test_tensor_graphs

pytestmark = pytest.mark.slow

MIB = 1 << 20

test_read_only = test_arrays.test_arrays_arrive_as_read_only_views_of_shared_memory
test_held_results = test_arrays.test_thousands_of_held_results_stay_right_and_block_nothing
test_own_tensors = test_arrays.test_readers_of_one_tensor_each_get_their_own
test_writes = test_arrays.test_no_readers_write_reaches_another_reader_or_the_sender
test_oldest = test_resources.test_the_oldest_execution_does_not_wait_for_the_inputs_of_later_ones
test_slow_map = test_resources.test_a_slow_consumer_of_map_is_not_overrun_by_its_own_results
test_timeline = test_observe.test_a_trace_has_one_event_a_call_and_arrows_that_point_forward
test_threads = test_refs.test_threads_share_a_graph
test_late_ref = test_object_refs.test_a_ref_made_by_an_actor_reaches_the_driver_late
threaded = test_random_requests.threaded
shared_streamers, streamers = test_streams.shared_streamers, test_streams.streamers
bound, wrap = test_streams.bound, test_direct.wrap
test_large_items = test_streams.test_large_items_fit_in_little_memory_beside_an_unread_stream
test_unread_stream = test_streams.test_an_unread_stream_parks_only_its_own_producer
test_many_streams = test_streams.test_a_thousand_streams_are_each_whole
test_lost_stream = test_streams.test_a_death_ends_only_the_streams_of_that_generator
test_retried_items = test_streams.test_the_items_that_a_dead_replica_held_are_retried
test_direct_program = test_direct.test_a_random_program_gives_what_plain_handles_give
test_direct_restart = test_direct.test_a_handle_follows_a_restart
test_direct_anywhere = test_direct.test_a_handle_works_in_any_process_and_on_its_own_actor
actor, request_span = test_traces.actor, test_traces.request_span
test_traced_streams = test_traces.test_streams_that_take_turns_or_wait_for_room_keep_their_own
test_deadlines = test_unordered.test_requests_past_their_deadline_do_not_run
test_pauses = test_unordered.test_no_request_sees_mixed_versions_across_a_pause
test_too_large = test_resources.test_a_message_over_the_limit_is_refused_and_the_graph_lives
test_full_memory = test_resources.test_held_results_fill_the_limit_and_dropping_them_frees_it
test_memory_waits = test_resources.test_a_pipeline_waits_for_memory_and_stays_under_the_limit
test_stall_log = test_faults.test_a_long_stall_logs_once_who_waits_for_whom
test_teardown_waits = test_faults.test_teardown_waits_for_the_running_method_and_drops_the_queue
test_transfers = test_tensor_graphs.test_with_overlap_the_writer_computes_while_its_tensor_waits


def on(node, **options):
    return Worker.options(resources={node: 1}, **options).remote()


def add_node(nodes, name):
    return nodes.add_node(num_cpus=0, resources={name: 100}, object_store_memory=100 * MIB)


@pytest.fixture(scope="module")
def shared_workers(shared_workers, nodes):
    """Asks for the usual ones first, so that they are placed before there are other nodes."""
    ray.get([worker.pid.remote() for worker in shared_workers])
    added = [add_node(nodes, name) for name in ("east", "west")]
    yield [on("east"), on("east"), on("west")]
    for node in added:
        nodes.remove_node(node)
    # Until Ray notices that a node is gone, it may place later tests' actors there.
    eventually(lambda: sum(node["Alive"] for node in ray.nodes()) == 1)


@pytest.fixture
def new_worker(shared_workers):
    return lambda **options: on("west", **options)


@pytest.mark.parametrize("seed", range(100, 110))
def test_a_random_graph(workers, compiled, seed):
    test_differential.test_a_random_graph_agrees_with_plain_evaluation(workers, compiled, seed)


@pytest.mark.parametrize("seed", range(100, 107))
def test_a_random_service(workers, threaded, new_worker, compiled, seed):
    test_random_requests.test_a_random_service_agrees_with_plain_evaluation(
        workers, threaded, new_worker, compiled, seed
    )


@pytest.mark.parametrize("seed", range(100, 107))
def test_a_random_stream(streamers, compiled, seed):
    test_random_streams.test_a_random_stream_agrees_with_plain_generators(streamers, compiled, seed)


@pytest.fixture
def streamer(streamers):
    return streamers["async"]


def bytes_received(pid):
    lines = subprocess.check_output(["ss", "-tinpH"], text=True).replace("\n\t", " ").splitlines()
    fields = (field for line in lines if f"pid={pid}," in line for field in line.split())
    return sum(int(field.split(":")[1]) for field in fields if field.startswith("bytes_received:"))


def test_a_value_for_two_readers_on_one_host_crosses_once(workers, compiled):
    graph = compiled(fan((workers[0], len), (workers[1], len)))
    pids = ray.get([worker.pid.remote() for worker in workers[:2]])
    before = sum(map(bytes_received, pids))
    assert run(graph, np.zeros(20 * MIB, "u1")) == [20 * MIB] * 2
    assert 20 * MIB < sum(map(bytes_received, pids)) - before < 21 * MIB


def test_the_values_of_a_far_stage_do_not_pass_the_driver(workers, new_worker, compiled):
    staged = ray_asyncdag.stage([workers[1].apply, new_worker().apply])
    with InputNode() as inp:
        doubled = staged.bind(np.negative, workers[0].apply.bind(np.ones, inp))
        graph = compiled(workers[2].apply.bind(np.sum, doubled))
    before = bytes_received(os.getpid())
    assert list(graph.map([MIB] * 10)) == [-MIB] * 10
    assert bytes_received(os.getpid()) - before < MIB


def test_a_teardown_while_replicas_join_holds_no_actor_up(workers, compiled):
    for delay in range(40):
        staged = ray_asyncdag.stage(workers[0].echo)
        with InputNode() as inp:
            graph = compiled(staged.bind(workers[0].echo.bind(inp) if delay % 2 else inp))
        with concurrent.futures.ThreadPoolExecutor() as threads:
            adding = [threads.submit(staged.add, each.echo) for each in workers[1:]]
            time.sleep(delay / 700)
            graph.teardown()
        assert [each.exception() for each in adding] == [None, None]
        ray.get([worker.pid.remote() for worker in workers], timeout=HANG_SECONDS)


def test_a_far_coroutine_is_cancelled_and_its_memory_comes_back(workers, compiled):
    sleeper = test_unordered.Sleeper.options(resources={"west": 1}).remote()
    test_unordered.test_cancelling_ends_a_running_coroutine_and_dropping_does_not(sleeper, compiled)
    test_unordered.test_memory_and_refs_come_back_while_an_earlier_request_runs(
        sleeper, workers, compiled
    )


def test_a_slow_far_reader_holds_the_writer_back(workers, compiled, gate):
    pid = ray.get(workers[0].pid.remote())
    before = shared_bytes(pid)
    graph = compiled(chain((workers[0], lambda array: len(gate(array)))), max_memory=16 * MIB)
    futures = []
    writer = threading.Thread(
        target=lambda: futures.extend(graph.submit(np.ones(MIB // 8)) for _ in range(60))
    )
    writer.start()
    writer.join(0.5)
    assert len(futures) <= 8
    assert shared_bytes(pid) - before < 10 * MIB
    gate.open()
    writer.join()
    assert {future.result() for future in futures} == {MIB // 8}


def test_a_busy_hub_does_not_hold_up_its_neighbours(workers, compiled):
    """The gateway runs in the first actor's process, whose GIL is then held in native code."""
    hub, neighbour, _ = workers

    def hold_gil(_):
        import ctypes

        ctypes.PyDLL(None).sleep(1)

    graph = compiled(fan((hub, hold_gil), neighbour), independent_outputs=True)
    first, second = graph.execute(0), graph.execute(1)
    assert ray.get(second[1], timeout=HANG_SECONDS) == 1
    assert ray_asyncdag.wait(first[:1], timeout=0) == ([], first[:1])


def test_a_stopped_process_loses_and_repeats_nothing(workers, compiled):
    with InputNode() as inp:
        graph = compiled(workers[2].record.bind(workers[0].apply.bind(lambda a: int(a[0]), inp)))
    process = psutil.Process(ray.get(workers[0].pid.remote()))
    process.suspend()
    threading.Timer(1, process.resume).start()
    assert list(graph.map(np.full(50_000, i) for i in range(200))) == [(i,) for i in range(200)]
    assert len(ray.get(workers[2].history.remote())) == 200


def test_no_port_stays_open_and_teardown_leaves_nothing(workers):
    def state():
        processes = list(map(psutil.Process, pids))
        listening = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        return len(listening), sum(len(graph_mappings(pid)) for pid in pids[1:])

    pids = [os.getpid(), *ray.get([worker.pid.remote() for worker in workers])]
    before = state()
    with ray_asyncdag.compile(chain(*workers)) as graph:
        assert len(run(graph, np.ones(MIB))) == MIB
        assert state()[0] == before[0]
    eventually(lambda: state()[1] <= before[1])


def test_the_port_range_is_used_and_a_full_or_bad_one_is_named(workers, compiled, monkeypatch):
    monkeypatch.setenv(network.PORTS_VARIABLE, "29170-29179")
    assert run(compiled(chain(*workers)), 1) == 1
    assert any(29170 <= c.laddr.port <= 29179 for c in psutil.Process().net_connections())
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv(network.PORTS_VARIABLE, str(port := taken.getsockname()[1]))
        with pytest.raises(ConnectionError, match=f"Cannot listen on 127.0.0.1.*{port}"):
            compiled(chain(*workers))
    monkeypatch.setenv(network.PORTS_VARIABLE, "many")
    with pytest.raises(ValueError, match=network.PORTS_VARIABLE):
        compiled(chain(*workers))


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def uses_tls(request, tmp_path, monkeypatch):
    if request.param:
        key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
        command = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=localhost".split()  # noqa: SIM905
        subprocess.run(
            [*command, "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        variables = {"SERVER_KEY": key, "SERVER_CERT": certificate, "CA_CERT": certificate}
        for name, path in variables.items():
            monkeypatch.setenv(f"RAY_TLS_{name}", str(path))
    return request.param


def test_a_port_admits_only_the_secret_and_survives_garbage(cluster, uses_tls, monkeypatch):
    def send_garbage(endpoint, data):
        with socket.create_connection(endpoint) as stranger:
            try:
                stranger.sendall(data)
                while stranger.recv(100):
                    pass
            except ConnectionError:
                pass

    async def main():
        settings = network.Settings.from_environment()
        port = network.Port(settings)
        for data in (b"GET / HTTP/1.0\r\n\r\n" * 5, b"\xff" * 4 * MIB):
            await asyncio.to_thread(send_garbage, port.endpoint, data)
        with pytest.raises(ConnectionError, match=f"cannot reach port {port.endpoint[1]}"):
            await network.dial(port.endpoint, 7, network.Settings.from_environment())
        assert not port.connections
        with await network.dial(port.endpoint, 7, settings) as guest:
            await port.until_admitted([7])
            guest.send(b"hello")
            assert await asyncio.get_running_loop().sock_recv(port.connections[7], 5) == b"hello"
            assert (guest.family == socket.AF_UNIX) == uses_tls
        await port.close()
        with pytest.raises(ConnectionError, match=network.PORTS_VARIABLE):
            await network.dial(port.endpoint, 7, settings)

    with monkeypatch.context() as patch:
        patch.setenv("RAY_USE_TLS", str(int(uses_tls)))
        supervisor.run(main())


@pytest.mark.parametrize("uses_tls", [True], indirect=True)
def test_a_graph_runs_on_a_cluster_with_tls(run_script, uses_tls, tmp_path):
    """Ray checks its certificates' addresses, so these need one for loopback."""
    key, certificate = os.environ["RAY_TLS_SERVER_KEY"], os.environ["RAY_TLS_CA_CERT"]
    command = [
        "openssl",
        "req",
        "-x509",
        "-key",
        key,
        "-out",
        certificate,
        "-subj",
        "/CN=localhost",
    ]
    subprocess.run([*command, "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"], check=True)
    run_script("""
        import os
        os.environ["RAY_USE_TLS"] = "1"
        import numpy, ray_asyncdag
        from ray.cluster_utils import Cluster
        from tests.helpers import Worker, chain, run

        small = {"num_cpus": 0, "include_dashboard": False, "object_store_memory": 100 << 20}
        nodes = Cluster(initialize_head=True, head_node_args=small)
        nodes.add_node(resources={"far": 1}, **small)
        ray.init(nodes.address)
        with ray_asyncdag.compile(chain(Worker.options(resources={"far": 1}).remote())) as graph:
            for size in (1, 1000, 3_000_000):
                assert (run(graph, numpy.arange(size)) == numpy.arange(size)).all()
    """)


@pytest.mark.parametrize("victim", ["hub", "other"])
def test_a_far_actor_dies_and_restarts(workers, compiled, victim):
    def pid_or_hang(request):
        return (
            os.getpid() if request == "pid" else request if request != "hang" else time.sleep(600)
        )

    doomed = on("east", max_restarts=1)
    stages = [(doomed, pid_or_hang), workers[0]]
    graph = compiled(
        chain(*(stages if victim == "hub" else stages[::-1]), workers[2]), restart=True
    )
    pid, pending = run(graph, "pid"), graph.execute("hang")
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ActorDiedError, match=r"from 127.0.0.1 \(driver\) to 127.0.0.1 \(Worker"):
        ray.get(pending, timeout=HANG_SECONDS)
    assert run(graph, "pid") != pid
    graph.teardown(kill_actors=False)
    ray.kill(doomed)


def test_a_lost_node_fails_pending_results(workers, compiled, nodes):
    node = add_node(nodes, "doomed")
    ref = compiled(chain(workers[0], (on("doomed"), time.sleep))).execute(600)
    nodes.remove_node(node, allow_graceful=False)
    with pytest.raises(ActorDiedError):
        ray.get(ref, timeout=HANG_SECONDS)
    assert run(compiled(chain(workers[0])), 1) == 1


def test_connections_follow_the_edges_not_the_square_of_the_actors():
    """vLLM's shape on 64 hosts: 8 chains, each with one actor on every host."""
    hosts = {}
    with InputNode() as inp:
        chains = [inp] * 8
        for host in range(64):
            stage = [Unplaced(f"A{host}_{rank}") for rank in range(8)]
            chains = [actor.bind("f", node) for actor, node in zip(stage, chains, strict=True)]
            hosts |= {f"A{host}_{rank}": str(host) for rank in range(8)}
    plan = plan_of(ray.dag.MultiOutputNode(chains))
    topology = Topology(plan, 64, [hosts.get(name, "driver") for name in plan.names])
    assert len(topology.hosts[DRIVER].peers) == 64
    assert max(len(host.peers) for host in topology.hosts[1:]) == 3
    assert max(len(topology.bells_of(process)) for process in range(513)) == 2
