"""The example service with its real models, over real HTTP."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.parse

import pytest
import ray

from tests.helpers import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

MOST_OPEN = 4
SURE, UNSURE = "What is the capital of Portugal?", "How many legs does it have?"


class Client:
    def __init__(self, port):
        self.port, self.workers = port, set()

    @contextlib.contextmanager
    def request(self, path, method="GET", **query):
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=200)
        ) as link:
            link.request(method, f"{path}?{urllib.parse.urlencode(query)}")
            with link.getresponse() as response:
                yield response

    def ask(self, question, tokens=4, **query):
        """The text, and the data of the last event, which is None unless it is an error."""
        with self.request("/answer", question=question, tokens=tokens, **query) as response:
            assert response.status == 200
            self.workers.add(response.headers["X-Worker"])
            *words, end = (json.loads(line[6:]) for line in response if line.startswith(b"data: "))
        return "".join(words), end

    def stats(self):
        with self.request("/stats") as response:
            return json.load(response)

    def calls_of(self, method):
        return sum(
            each["calls"] for each in self.stats()["methods"] if each["name"].endswith(method)
        )


@pytest.fixture(scope="module")
def client(cluster):
    def is_up():
        assert server.poll() is None
        with contextlib.suppress(ConnectionError):
            return client.stats()

    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    options = f"--model distilbert/distilgpt2 --port {client.port} --most-open {MOST_OPEN}"
    command = [sys.executable, ROOT / "examples" / "answer_service.py", *options.split()]
    with subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": cluster}) as server:
        try:
            eventually(is_up, 300)
            yield client
        finally:
            server.send_signal(signal.SIGINT)


def test_both_workers_stream_the_models_answer_and_rerank_only_if_unsure(client):
    def have_both_answered():
        with concurrent.futures.ThreadPoolExecutor(MOST_OPEN) as threads:
            assert set(threads.map(client.ask, [SURE] * MOST_OPEN)) == {expected}
        return len(client.workers) == 2

    assert "Lisbon" in (expected := client.ask(SURE))[0] or "Portugal" in expected[0]
    assert expected[1] is None
    eventually(have_both_answered, 100)
    assert client.calls_of("rerank") == 0
    client.ask(UNSURE)
    assert client.calls_of("rerank") == 1


def test_overload_is_a_503_and_clients_that_leave_stop_their_work(client):
    before = client.calls_of("write")
    with contextlib.ExitStack() as open_requests:
        for _ in range(MOST_OPEN):
            response = open_requests.enter_context(
                client.request("/answer", question=SURE, tokens=500)
            )
            assert response.readline().startswith(b"data: ")
        with client.request("/answer", question=SURE) as response:
            assert response.status == 503
    eventually(lambda: client.stats()["in_flight"] == 0)
    assert client.calls_of("write") - before < 500


def test_a_deadline_ends_the_answer_and_its_work(client):
    before = client.calls_of("write")
    assert client.ask(SURE, tokens=500, seconds=0.3)[1] == "TimeoutError"
    eventually(lambda: client.stats()["in_flight"] == 0)
    assert client.calls_of("write") - before < 500


def test_no_request_fails_across_a_killed_replica_and_a_reload(client):
    def kill_and_reload():
        ray.kill(ray.get_actor("embedder-0", namespace="answers"), no_restart=False)
        with client.request("/reload", "POST") as response:
            assert response.status == 200

    expected, before = client.ask(SURE), client.stats()["stages"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        changing = threads.submit(kill_and_reload)
        while not changing.done():
            assert client.ask(SURE) == expected
        changing.result()
    assert client.ask(SURE) == expected
    embed, write = client.stats()["stages"]
    assert embed["lost_replicas"] == 1
    assert write["replicas"].keys().isdisjoint(before[1]["replicas"])
