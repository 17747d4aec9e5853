import pytest

import ray_asyncdag
from ray_asyncdag.driver import options
from tests.helpers import chain


def test_defaults_set_no_limit_and_no_timeout():
    parsed = options.parse()
    assert (parsed.submit_timeout, parsed.get_timeout) == (None, None)
    assert (parsed.max_inflight_executions, parsed.max_buffered_results) == (None, None)


def test_rays_options_keep_their_positions(worker, compiled):
    parsed = compiled(chain(worker), 1.5, 100, True, 3, 4, True, None).live.options
    assert (parsed.submit_timeout, parsed.max_inflight_executions) == (1.5, 3)
    assert (parsed.max_buffered_results, parsed.default_communicator) == (4, None)
    assert parsed.overlap_gpu_communication


def test_a_variable_counts_as_set_even_at_rays_default(monkeypatch, dag_context):
    monkeypatch.setenv("RAY_CGRAPH_get_timeout", "10")
    dag_context.max_inflight_executions = 7
    parsed = options.parse(_submit_timeout=-1)
    assert (parsed.get_timeout, parsed.max_inflight_executions, parsed.submit_timeout) == (
        10,
        7,
        None,
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_submit_timeout", -2),
        ("_submit_timeout", "1"),
        ("_submit_timeout", float("nan")),
        ("_buffer_size_bytes", 0),
        ("_buffer_size_bytes", 1e6),
        ("enable_asyncio", "yes"),
        ("_max_inflight_executions", 0),
        ("_max_buffered_results", True),
        ("_default_communicator", "nccl"),
        ("max_memory", "1GB"),
        ("max_memory", -1),
        ("on_error", "ignore"),
        ("restart", 3),
        ("name", 7),
        ("name", ""),
        ("trace", "on"),
        ("independent_outputs", "no"),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        options.parse(**{name: value})


def test_an_unknown_option_is_refused_with_a_suggestion():
    with pytest.raises(TypeError, match=r"'max_inflight_executions'.*_max_inflight_executions\?"):
        ray_asyncdag.compile(None, max_inflight_executions=3)
