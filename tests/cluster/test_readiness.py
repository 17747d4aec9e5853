import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from ray_asyncdag import wait_until_schedulable
from tests.helpers import HANG_SECONDS, eventually

pytestmark = pytest.mark.slow

WAIT = [sys.executable, "-m", "ray_asyncdag", "wait"]


def wait_command(*arguments, **variables):
    done = subprocess.run(
        [*WAIT, *arguments], env=os.environ | variables, capture_output=True, text=True
    )
    return done.returncode, done.stderr


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


def test_a_running_cluster_is_ready_but_not_a_node_that_it_lacks(cluster):
    wait_until_schedulable(timeout=HANG_SECONDS)
    own = ray.get_runtime_context().get_node_id()
    with pytest.raises(TimeoutError, match=r"does not know elsewhere\.$"):
        wait_until_schedulable(timeout=3, nodes=[own, "elsewhere"])


def test_a_head_that_starts_late(unused_port):
    with subprocess.Popen(
        [*WAIT, "--address", f"127.0.0.1:{unused_port}", "--timeout", "60"]
    ) as waiting:
        time.sleep(2)
        assert waiting.poll() is None
        options = {"gcs_server_port": unused_port, "num_cpus": 0, "include_dashboard": False}
        late = Cluster()
        head = late.add_node(wait=False, object_store_memory=100 << 20, **options)
        try:
            assert waiting.wait() == 0
        finally:
            head.kill_all_processes(check_alive=False)


def test_a_head_that_never_starts_or_never_answers(unused_port):
    code, message = wait_command("--timeout", "2", RAY_ADDRESS=f"127.0.0.1:{unused_port}")
    assert (code, "nothing answers" in message) == (1, True)
    with socket.create_server(("127.0.0.1", unused_port)), pytest.raises(TimeoutError):
        wait_until_schedulable(timeout=2, address=f"127.0.0.1:{unused_port}")


@pytest.mark.skipif(
    not hasattr(ray.exceptions, "AuthenticationError"), reason="this Ray has no tokens"
)
def test_a_wrong_token_fails_at_once_and_is_not_printed(cluster):
    code, message = wait_command("--address", cluster, RAY_AUTH_TOKEN="the-wrong-token")
    assert (code, "refused the token" in message, "the-wrong-token" in message) == (3, True, False)


@pytest.mark.parametrize("arguments", [("--address", "http://127.0.0.1:8265"), ("--timeout", "0")])
def test_bad_usage(arguments):
    assert wait_command(*arguments)[0] == 2


def test_sigterm_ends_the_wait_and_its_probe(unused_port):
    with psutil.Popen([*WAIT, "--address", f"127.0.0.1:{unused_port}"]) as waiting:
        eventually(waiting.children)
        probes = waiting.children()
        time.sleep(0.2)
        waiting.terminate()
        assert waiting.wait(HANG_SECONDS) == 128 + signal.SIGTERM
    assert not any(probe.is_running() for probe in probes)
