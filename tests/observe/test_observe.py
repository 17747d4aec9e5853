"""Timelines, statistics, explanations and drawings."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st
from ray.dag import InputNode, MultiOutputNode

from ray_asyncdag import ReplicaPool, _native, defer, stage
from ray_asyncdag.observe.stats import latency_fields
from ray_asyncdag.observe.timeline import Span, SpanKind, aligned
from tests.helpers import Worker, chain, eventually, refuse_odd, run

ODD_NAME = r'<b>"$x^$" &lt; \N</b>'
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz's programs")


def svg_text(path):
    return [text for element in ElementTree.parse(path).iter() if (text := element.text)]


def test_a_trace_has_one_event_a_call_and_arrows_that_point_forward(workers, compiled, tmp_path):
    graph = compiled(chain((workers[0], lambda value: defer(lambda: value)), workers[2]))
    run(graph, "before")
    with graph.timeline() as timeline:
        assert [run(graph, number) for number in range(20)] == list(range(20))
        with pytest.raises(RuntimeError, match="already recording"), graph.timeline():
            pass
    run(graph, "after")
    timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    for method in ("apply", "echo"):
        calls = [event for event in events if event["name"].endswith(method)]
        assert [(call["ph"], call["args"]["execution"]) for call in calls] == [
            ("X", i + 1) for i in range(20)
        ]
    assert {"waiting", "decoding", "sending", "finishing", "submitting"} <= {
        e.get("cat") for e in events
    }
    assert len([event for event in events if event["name"] == "process_name"]) == 3
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert len(starts) == len(ends) == 4 * 20
    with_driver = [number for number in starts if 1 in (starts[number]["pid"], ends[number]["pid"])]
    assert all(starts[number]["ts"] <= ends[number]["ts"] for number in with_driver)


def test_a_badly_measured_clock_is_corrected_by_what_must_come_first():
    ahead = 10**9
    spans = [
        Span(0, 100, 110, 0, 0, SpanKind.SUBMITTING),
        Span(1, ahead + 120, ahead + 150, 0, 0, SpanKind.CALL),
        Span(0, 160, 161, 0, 0, SpanKind.RESULT),
    ]
    for error in (-5000, 0, 5000):
        call = aligned(spans, {1: ahead + error}, [0, 1])[1]
        assert 100 <= call.begin < call.end <= 161


def test_a_full_buffer_says_what_it_dropped(worker, compiled, caplog):
    graph = compiled(chain(worker))
    with graph.timeline(max_spans=10) as timeline:
        list(graph.map(range(100)))
    assert len(timeline.spans) == 20
    assert set(timeline.dropped) == {"driver", "Worker"}
    assert "dropped later spans" in caplog.text
    with pytest.raises(ValueError, match=r"\.json"):
        timeline.save("trace.txt")


@needs_dot
def test_odd_names_stay_text_in_every_picture(cluster, compiled, tmp_path):
    actor = ray.remote(num_cpus=0)(type(ODD_NAME, (), {"step": lambda _, value: value})).remote()
    with InputNode() as inp:
        graph = compiled(actor.step.bind(inp[ODD_NAME]))
    graph.visualize(str(tmp_path / "graph"), format="svg", channel_details=True)
    drawn = svg_text(tmp_path / "graph.svg")
    assert {f"Actor: {ODD_NAME}", f"InputAttributeNode[{ODD_NAME}]", "shared memory"} <= set(drawn)

    with graph.timeline() as timeline:
        run(graph, **{ODD_NAME: 1})
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        timeline.save(tmp_path / "timeline.svg")
    assert ODD_NAME in svg_text(tmp_path / "timeline.svg")
    assert timeline._repr_png_().startswith(b"\x89PNG")


def test_ascii_numbers_nodes_from_the_input_and_explain_gives_reasons(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        first = a.echo.bind(a.echo.bind(inp[0]))
        graph = compiled(MultiOutputNode([first, b.echo.bind(inp[1])]))
    arrows = [
        line for line in graph.visualize(format="ascii").splitlines() if line[1:7] == " ---> "
    ]
    pairs = [(0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6)]
    assert arrows == [f"{source} ---> {target}" for source, target in pairs]
    with pytest.raises(ValueError, match="channel_details"):
        graph.visualize(format="ascii", channel_details=True)
    assert graph.explain().count("shared memory, because both ends are on one host") == 4
    assert graph.explain().count("no channel, because") == 1


def test_busy_shares_hold_while_a_graph_is_idle(workers, compiled):
    graph = compiled(chain((workers[0], time.sleep)))
    ray.get(graph.execute(0.01))
    assert graph.stats().actor_busy_share == graph.stats().actor_busy_share


def test_stats_count_and_name_the_bottleneck(workers, compiled):
    def slow(array):
        time.sleep(0.005)
        return refuse_odd(int(array[0]))

    graph = compiled(chain(workers[0], (workers[1], slow), workers[2]))
    assert (graph.stats().executions, graph.stats().bottleneck) == (0, None)
    for number in range(20):
        graph.submit(np.full(1000, number)).exception()
    stats = graph.stats()
    assert (stats.executions, stats.errors, stats.in_flight) == (20, 10, 0)
    assert stats.bottleneck == graph.plan.name_of(1)
    assert [method.calls for method in stats.methods] == [20, 20, 10]
    assert 0.005 <= stats.methods[1].mean_seconds < 1
    assert 0.0045 <= stats.latency_seconds["p50"] <= stats.latency_seconds["p99"] < 30
    assert 160_000 < next(iter(stats.edge_bytes.values())) < 165_000
    assert json.loads(json.dumps(stats.to_dict()))["arena_bytes"]["committed"] >= 8192
    assert f"bottleneck: {stats.bottleneck}" in str(stats)


def test_percentiles_forget_what_is_old_and_the_histogram_does_not():
    latencies, second = _native.Latencies(), 10**9
    for start in range(0, second, second // 20_000):
        latencies.add(start, start + 50_000)
    for start in range(second, 21 * second, second // 2):
        latencies.add(start, start + second // 2)
    fields = latency_fields(latencies.summary())
    assert [*fields["latency_seconds"].values()] == [pytest.approx(0.5, rel=0.07)] * 3
    histogram = fields["latency_histogram"]
    assert (histogram.count, histogram.sum_seconds) == (20_040, pytest.approx(21))
    assert {count for limit, count in histogram.buckets.items() if 6e-5 < limit < 0.5} == {20_000}


@given(st.lists(st.tuples(st.integers(0, 8 * 10**9), st.integers(100, 10**11)), min_size=1))
def test_a_percentile_is_close_to_that_of_the_recent_values(gaps_and_values):
    latencies, now, seen = _native.Latencies(), 10**12, []
    for gap, value in gaps_and_values:
        seen.append((now := now + gap, value))
        latencies.add(now - value, now)
    period = 5 * 10**9
    recent = [value for time, value in seen if time // period > now // period - 3]
    expected = np.quantile(recent, [0.5, 0.9, 0.99], method="inverted_cdf")
    assert latencies.summary()[0] == pytest.approx(expected, rel=0.07)


def test_stats_name_an_actor_that_is_starved_of_cpu(new_worker, compiled):
    def compute(_):
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            pass

    actor, core = new_worker(), {min(os.sched_getaffinity(0))}
    graph = compiled(chain((actor, compute)))
    assert (graph.stats().starved_actors, graph.stats().warnings) == ({}, [])
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as hog:
        try:
            thread = ray.get(
                compiled(chain((actor, lambda _: threading.get_native_id()))).execute(0)
            )
            for each in (hog.pid, thread):
                os.sched_setaffinity(each, core)
            eventually(lambda: run(graph, 0) or graph.stats().starved_actors)
        finally:
            hog.kill()
    assert "Worker is starved of CPU" in str(graph.stats())
    assert "RAY_worker_niceness=0" in graph.stats().warnings[0]


def test_a_notebook_shows_tables_in_which_names_stay_text(worker, compiled):
    with InputNode() as inp:
        graph = compiled(stage(worker.echo, name=ODD_NAME).bind(inp))
    with ReplicaPool([graph]) as pool:
        assert pool.submit(1).result() == 1
        for shown, words in [
            (graph.plan, ODD_NAME),
            (graph.stats(), ODD_NAME),
            (graph.stats().stages[0], ODD_NAME),
            (pool.stats(), "1 requests"),
        ]:
            page = ElementTree.fromstring(f"<body>{shown._repr_html_()}</body>")
            assert words in "".join(page.itertext()) and words in str(shown)
            assert page.find(".//b") is None
    assert "<th>mean µs</th>" in graph.stats()._repr_html_()


def profiled(*names):
    variables = {f"RAY_CGRAPH_ENABLE_{name}": "1" for name in names}
    return Worker.options(runtime_env={"env_vars": variables}).remote()


def test_rays_profiling_records_and_nvtx(cluster, compiled):
    actor = profiled("PROFILING", "NVTX_PROFILING")
    with compiled(chain((actor, lambda _: "nvtx" in sys.modules))) as graph:
        assert list(graph.map(range(2))) == [True, True]
    records = ray.get(actor.use.remote(getattr, "__ray_cgraph_events"))
    assert [record.operation for record in records] == ["READ", "COMPUTE", "WRITE"] * 2
    assert all(r.method_name == "apply" and 0 <= r.end_t - r.start_t < 30 for r in records)
    with pytest.raises(ValueError, match="both"):
        compiled(chain(profiled("NVTX_PROFILING", "TORCH_PROFILING")))


def test_the_torch_profiler_writes_a_trace(cluster, compiled, tmp_path):
    actor = profiled("TORCH_PROFILING")
    ray.get(actor.apply.remote(os.chdir, tmp_path))
    with compiled(chain(actor)) as graph:
        run(graph, 0)
    eventually(lambda: list(tmp_path.glob("compiled_graph_torch_profiles/*.json")))
