"""One private Ray instance for the whole run, and actors that tests share to save start-up time."""

from scripts.local_ray import keep_local

keep_local()

import gc
import os
import signal
import subprocess
import sys
import textwrap

import hypothesis
import pytest
import ray
from ray.cluster_utils import Cluster

import ray_asyncdag
from ray_asyncdag import DAGContext
from tests.helpers import HANG_SECONDS, ROOT, Gate, Worker

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A shell's background jobs start with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") or item.get_closest_marker("stand_in"):
        import torch

        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        if item.get_closest_marker("stand_in") and torch.cuda.is_available():
            pytest.skip("this torch loads the real CUDA driver")


def pytest_runtest_logreport(report):
    """Otherwise a run that is cut short would lose all its tracebacks."""
    if report.failed and (path := os.environ.get("FAILURES_FILE")):
        with open(path, "a") as file:
            print(report.nodeid, report.longreprtext, report.capstderr, sep="\n", file=file)


@pytest.fixture(scope="session")
def nodes():
    # The log monitor would poll the files of every worker that has ever run.
    quiet = {"include_dashboard": False, "include_log_monitor": False}
    nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "num_gpus": None, **quiet})
    yield nodes
    nodes.shutdown()


@pytest.fixture(scope="session")
def cluster(nodes):
    ray.init(nodes.address, log_to_driver=False)
    yield nodes.address
    ray.shutdown()


@pytest.fixture(scope="session")
def shared_workers(cluster):
    return [Worker.remote() for _ in range(3)]


@pytest.fixture
def workers(shared_workers):
    ray.get([worker.reset.remote() for worker in shared_workers], timeout=HANG_SECONDS)
    return shared_workers


@pytest.fixture
def worker(workers):
    return workers[0]


@pytest.fixture
def new_worker(cluster):
    return lambda **options: Worker.options(**options).remote()


@pytest.fixture
def compiled(cluster):
    """Like ray_asyncdag.compile, and tears each graph down after the test."""
    graphs = []

    def compile_graph(dag, *args, **options):
        graphs.append(ray_asyncdag.compile(dag, *args, **options))
        return graphs[-1]

    yield compile_graph
    for graph in graphs:
        graph.teardown()
    graphs.clear()
    gc.collect(0)


@pytest.fixture
def gate(tmp_path, compiled):
    """Opened before the test's graphs are torn down."""
    gate = Gate(tmp_path)
    yield gate
    gate.open()


@pytest.fixture
def installed(cluster):
    ray_asyncdag.install()
    yield
    ray_asyncdag.uninstall()


@pytest.fixture
def dag_context():
    context = DAGContext.get_current()
    before = dict(vars(context))
    yield context
    vars(context).update(before)


@pytest.fixture
def script(cluster, tmp_path):
    """Writes a program that can call `connect()` to join the tests' Ray instance."""

    def write(body):
        path = tmp_path / "program.py"
        path.write_text(
            f"import sys\nsys.path.append({str(ROOT)!r})\n"
            "import ray\nfrom ray.dag import InputNode\n"
            f"def connect(**options): ray.init({cluster!r}, log_to_driver=False, **options)\n"
            + textwrap.dedent(body)
        )
        return str(path)

    return write


@pytest.fixture
def run_script(script):
    """Runs such a program to a clean end, and returns what it printed."""

    def run(body, *arguments, launcher=()):
        command = [sys.executable, *launcher, script(body), *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=ROOT)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr, done.stderr
        return done.stdout

    return run
