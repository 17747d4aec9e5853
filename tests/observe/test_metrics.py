"""Scrapes the Prometheus endpoint of a Ray instance that reports more often than by default."""

import json
import re

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """
import contextlib, json, os, time, urllib.request
from prometheus_client.parser import text_string_to_metric_families
from ray_asyncdag import BacklogFullError, ReplicaPool, compile, stage
from ray_asyncdag.observe import metrics
from tests.helpers import Worker, eventually, refuse_odd

metrics.EXPORT_SECONDS = 0.2
settings = {"metrics_report_interval_ms": 500}
ray.init("local", num_cpus=1, include_dashboard=False, _system_config=settings)
url = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"
headers = {"Authorization": "Bearer " + os.environ["RAY_AUTH_TOKEN"]}
request = urllib.request.Request(url, headers=headers)
actors, found = [Worker.remote() for _ in range(2)], {}

def has_scraped(name, value):
    time.sleep(0.2)
    with contextlib.suppress(OSError), urllib.request.urlopen(request) as page:
        for family in text_string_to_metric_families(page.read().decode()):
            for sample in family.samples:
                tags = [sample.labels.get(tag) for tag in ("graph", "pool", "stage", "le")]
                if "asyncdag" in sample.name:
                    found[" ".join([sample.name, *filter(None, tags)])] = sample.value
    return found.get(f"ray_asyncdag_{name}") == value

def start():
    with InputNode() as inp:
        dag = stage([a.apply for a in actors], name="judge").bind(refuse_odd, inp)
    return compile(dag, name=sys.argv[1], export_metrics=True)

with start() as graph:
    assert [graph.submit(number).exception() for number in range(4)].count(None) == 2
    eventually(lambda: has_scraped(f"stage_calls_total {sys.argv[2]} judge.apply", 4))
# This one ends before its next export.
with start() as graph:
    graph.submit(0).result()
with ReplicaPool(
    actors[:1], "apply", name="naps", export_metrics=True, max_in_flight=1, max_backlog=1
) as pool:
    _, refused = pool.submit(time.sleep, 0.3), pool.submit(refuse_odd, 1)
    with contextlib.suppress(BacklogFullError):
        pool.submit(int)
    assert refused.exception()
eventually(lambda: has_scraped("pool_latency_seconds_count_total naps", 2))
has_scraped("", None), time.sleep(1), has_scraped("", None)
print(json.dumps(found))
"""


def test_prometheus_gets_true_counts_under_the_names_in_the_manual(run_script):
    given, name = 'a "graph" é', 'a "graph" \\xe9'
    scraped = json.loads(run_script(PROGRAM, given, name).splitlines()[-1])
    found = {key.removeprefix("ray_asyncdag_"): value for key, value in scraped.items()}
    expected = {
        f"graph_executions_total {name}": 5,
        f"graph_errors_total {name}": 2,
        f"graph_in_flight {name}": 0,
        f"graph_latency_seconds_bucket_total {name} +Inf": 5,
        "pool_requests_total naps": 3,
        "pool_errors_total naps": 1,
        "pool_rejected_total naps": 1,
        "pool_replicas naps": 0,
        "pool_latency_seconds_bucket_total naps 0.268435456": 0,
        "pool_latency_seconds_bucket_total naps 68.719476736": 2,
    }
    assert {key: found.get(key) for key in expected} == pytest.approx(expected)
    assert found["pool_latency_seconds_sum_total naps"] > 0.6
    manual = (ROOT / "docs" / "observing.md").read_text()
    listed = set(
        re.findall(
            r"`((?:graph|stage|pool|method|edge)_\w+)`",
            manual.split("## Metrics")[1].split("## Traces")[0],
        )
    )
    latencies = ("bucket", "count", "sum")
    listed |= {
        f"{kind}_latency_seconds_{part}_total"
        for kind in ("graph", "stage", "pool")
        for part in latencies
    }
    assert {key.split()[0] for key in found} == listed
