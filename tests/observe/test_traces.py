"""OpenTelemetry's context and `current_execution()`, on each way from a caller to a method."""

import asyncio
import collections
import functools

import pytest
import ray
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from ray_asyncdag import InputNode, ReplicaPool, current_execution, defer, direct, stage, when
from tests.helpers import HANG_SECONDS, chain, eventually, refuse_odd, run, streamer_like


@functools.cache
def exporter():
    (provider := TracerProvider()).add_span_processor(
        SimpleSpanProcessor(kept := InMemorySpanExporter())
    )
    trace.set_tracer_provider(provider)
    return kept


def take_spans():
    return [
        (s.name, s.parent.span_id, s.status.is_ok, {link.context.span_id for link in s.links})
        for s in exporter().get_finished_spans()
    ]


def trace_id(*_):
    return trace.get_current_span().get_span_context().trace_id


def trace_ids(count):
    return (trace_id() for _ in range(count))


@pytest.fixture(scope="module", params=["plain", "threaded", "async"])
def actor(request, shared_workers):
    actor = streamer_like(shared_workers[0], request.param)
    yield actor
    ray.kill(actor)


@pytest.fixture
def request_span(actor, monkeypatch):
    ray.get(actor.apply.remote(lambda: exporter().clear()))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", TracerProvider())
    return functools.partial(trace.get_tracer("test").start_as_current_span, "request")


def spans_of(actor, count):
    eventually(lambda: len(ray.get(actor.apply.remote(take_spans))) >= count)
    spans = ray.get(actor.apply.remote(take_spans))
    assert len(spans) == count
    return spans


@pytest.mark.parametrize("ordered", [True, False])
def test_each_call_has_a_span_under_its_own_request(actor, request_span, compiled, ordered):
    with InputNode() as inp:
        always = actor.apply.bind(bool, 1)
        checked = actor.apply.bind(refuse_odd, inp)
        later = actor.apply.bind(lambda _: defer(trace_id), checked)
        both = actor.apply.bind(lambda x: (x[0], trace_id(), baggage.get_baggage("user")), [later])
        graph = compiled(when(always, both), ordered=ordered)
    assert run(graph, 0) == (0, 0, None)
    token = context.attach(baggage.set_baggage("user", "u1"))
    with request_span() as good:
        assert run(graph, 2) == (trace_id(), trace_id(), "u1")
    context.detach(token)
    with request_span() as bad, pytest.raises(KeyError):
        run(graph, 1)
    graph.drain()
    spans = spans_of(actor, 6)
    assert {name.split(".")[1] for name, *_ in spans} == {"apply"}
    good, bad = good.context.span_id, bad.context.span_id
    outcomes = collections.Counter((parent, is_ok) for _, parent, is_ok, _ in spans)
    assert outcomes == {(good, True): 4, (bad, True): 1, (bad, False): 1}


def test_streams_that_take_turns_or_wait_for_room_keep_their_own(actor, request_span, compiled):
    with InputNode() as inp:
        items = stage(actor.generate).bind(trace_ids, inp)
        pairs = stage(actor.apply).bind(lambda item: (item, trace_id()), items)
        graph = compiled(pairs, _max_inflight_executions=2)
    streams = {}
    for _ in range(3):
        with request_span():
            streams[trace_id()] = graph.stream(70)
    for own, stream in streams.items():
        assert list(stream) == [(own, own)] * 70
    spans_of(actor, 3 * 71)


def test_a_closed_stream_ends_its_span(actor, request_span):
    with request_span(), direct(actor).generate.remote(trace_ids, 10**9) as stream:
        assert next(stream) == trace_id()
    ((name, _, is_ok, _),) = spans_of(actor, 1)
    assert name.endswith("Streamer.generate") and is_ok


@pytest.mark.parametrize("kind", ["stage", "pool"])
def test_a_batch_is_linked_to_each_request(actor, request_span, compiled, kind):
    options, callers = dict(max_batch_size=3, batch_wait_s=HANG_SECONDS), set()
    with InputNode() as inp:
        target = (
            compiled(stage(actor.echo, **options).bind(inp))
            if kind == "stage"
            else ReplicaPool([actor], "echo", **options)
        )
    with target:
        futures = [target.submit(0)]
        for number in (1, 2):
            with request_span() as span:
                futures.append(target.submit(number))
                callers.add(span.context.span_id)
        assert [future.result(HANG_SECONDS) for future in futures] == [0, 1, 2]
    ((_, parent, _, links),) = spans_of(actor, 1)
    assert parent in callers and links == callers


def test_calls_that_wait_in_the_caller_keep_their_own(actor, request_span):
    handle, results = direct(actor), []
    with ReplicaPool([actor], "apply", max_in_flight=1) as pool:
        for _ in range(20):
            with request_span():
                results.append((trace_id(), handle.apply.remote(trace_id), pool.submit(trace_id)))
    for own, ref, future in results:
        assert own == ray.get(ref) == future.result()
    with request_span():
        assert ray.get(handle.apply.remote(trace_id)) == trace_id()


def test_a_graph_is_traced_only_with_a_provider_or_on_request(worker, compiled):
    graphs = [compiled(chain((worker, trace_id)), trace=each) for each in (None, True)]
    with TracerProvider().get_tracer("test").start_as_current_span("request"):
        assert [run(graph, 0) for graph in graphs] == [0, trace_id()]
    assert [len(graph.plan.edges) for graph in graphs] == [2, 3]


def test_a_method_knows_its_execution_wherever_it_runs(actor, compiled):
    async def ask_later():
        await asyncio.sleep(0.01)
        return current_execution()

    def ask(how):
        return [current_execution, lambda: defer(current_execution), lambda: defer(ask_later)][
            how
        ]()

    for ordered in (True, False):
        graph = compiled(chain((actor, ask)), name="search", ordered=ordered)
        for ref in [graph.execute(number % 3) for number in range(9)]:
            assert str(ref.get(HANG_SECONDS)) == f"search-{graph.get_id()[:8]}:{ref.index}"
    with InputNode() as inp:
        items = stage(actor.generate).bind(lambda n: (current_execution() for _ in range(n)), inp)
        graph = compiled(items)
    for index, stream in enumerate([graph.stream(70) for _ in range(3)]):
        assert {each.indexes for each in stream} == {(index,)}
    with InputNode() as inp:
        batched = stage(actor.apply, max_batch_size=2, batch_wait_s=HANG_SECONDS)
        graph = compiled(batched.bind(lambda rows: [current_execution().indexes] * 2, inp))
    assert list(graph.map("ab")) == [(0, 1)] * 2
    assert ray.get(direct(actor).apply.remote(current_execution)).graph_name.endswith("Streamer")
    assert ray.get(actor.apply.remote(current_execution)) is current_execution() is None
