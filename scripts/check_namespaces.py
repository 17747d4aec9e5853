"""Runs a graph over real hosts in network namespaces, with delay, stalls and a partition.

    sudo python -m scripts.check_namespaces

It needs iproute2. The namespaces have no route to the outside, and are removed afterwards.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from scripts.local_ray import keep_local

ADDRESSES = ["10.213.0.1", "10.213.0.2", "10.213.0.3"]
RAY_ADDRESS = f"{ADDRESSES[0]}:6390"
PORTS = "30000-30009"
TIMEOUT_SECONDS = 8


def ip(namespace: str, words: str) -> None:
    subprocess.run(["ip", "-n", namespace, *words.split()], check=True)


@contextlib.contextmanager
def hosts(prefix: str) -> Iterator[None]:
    switch, names = f"{prefix}-switch", [f"{prefix}-{i}" for i in range(len(ADDRESSES))]
    with contextlib.ExitStack() as stack:
        for name in (switch, *names):
            subprocess.run(["ip", "netns", "add", name], check=True)
            stack.callback(remove_namespace, name)
        ip(switch, "link add name bridge up type bridge")
        for index, (name, address) in enumerate(zip(names, ADDRESSES, strict=True)):
            ip(
                switch,
                f"link add port{index} up master bridge type veth peer name eth0 netns {name}",
            )
            for words in (
                f"address add {address}/24 dev eth0",
                "link set eth0 up",
                "link set lo up",
            ):
                ip(name, words)
            role = (
                ["--address", RAY_ADDRESS]
                if index
                else ["--head", "--port=6390", "--include-dashboard=false"]
            )
            command = [
                Path(sys.executable).with_name("ray"),
                "start",
                *role,
                "--node-ip-address",
                address,
            ]
            command += [
                "--num-cpus=0",
                f'--resources={{"host{index}": 9}}',
                f"--object-store-memory={100 << 20}",
            ]
            subprocess.run(
                ["ip", "netns", "exec", name, *command], check=True, stdout=subprocess.DEVNULL
            )
        yield


def remove_namespace(name: str) -> None:
    """Every process in it was started by this script."""
    for pid in subprocess.check_output(["ip", "netns", "pids", name], text=True).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def slow_link(switch: str) -> Iterator[None]:
    """Puts a process that delays frames between the last host and the bridge."""
    ip(switch, "link add detour up master bridge type veth peer name delayed")
    ip(switch, "link set delayed up")
    ip(switch, "link set port2 nomaster")
    command = [sys.executable, "-m", "scripts.delay_frames", "port2", "delayed", "0.02"]
    with subprocess.Popen(["ip", "netns", "exec", switch, *command]) as delayer:
        yield
        delayer.kill()
    ip(switch, "link delete detour")
    ip(switch, "link set port2 master bridge")


def drive(prefix: str) -> None:
    import numpy as np
    import ray
    from ray.dag import InputNode
    from ray.exceptions import RayChannelError

    import ray_asyncdag

    @ray.remote(num_cpus=0)
    class Counter:
        calls = 0

        def count(self, array: np.ndarray) -> np.ndarray:
            assert array[0] == self.calls, "an execution was lost or repeated"
            self.calls += 1
            return array

    def run_numbers(count: int, size: int) -> float:
        nonlocal sent
        began, numbers = time.monotonic(), range(sent, sent + count)
        for number, array in zip(
            numbers, graph.map(np.full(size, n) for n in numbers), strict=True
        ):
            assert (array == number).all()
        sent += count
        return time.monotonic() - began

    def set_link(state: str) -> None:
        ip(f"{prefix}-switch", f"link set port2 {state}")

    ray.init(RAY_ADDRESS, _node_ip_address=ADDRESSES[0], log_to_driver=False, logging_level="error")
    with InputNode() as dag:
        for index in (1, 2):
            dag = Counter.options(resources={f"host{index}": 1}).remote().count.bind(dag)

    rule = f"to {ADDRESSES[1]} ipproto tcp dport {PORTS} prohibit"
    ip(f"{prefix}-2", f"rule add {rule}")
    try:
        ray_asyncdag.compile(dag)
        sys.exit("A blocked port went unnoticed.")
    except ConnectionError as error:
        print("blocked port:", error.cause)
    ip(f"{prefix}-2", f"rule delete {rule}")

    graph, sent = ray_asyncdag.compile(dag), 0
    print(f"healthy: 2,000 executions in {run_numbers(2000, 1000):.2f} s")

    with slow_link(f"{prefix}-switch"):
        print(f"20 ms delay each way: 500 executions in {run_numbers(500, 1000):.2f} s")

    set_link("nomaster")
    threading.Timer(3, set_link, ["master bridge"]).start()
    print(f"3 s stall: 500 executions in {run_numbers(500, 20_000):.2f} s, none lost or repeated")

    set_link("nomaster")
    began = time.monotonic()
    try:
        run_numbers(10, 1000)
        sys.exit("A partition went unnoticed.")
    except RayChannelError as error:
        took = time.monotonic() - began
        print(f"partition, with a timeout of {TIMEOUT_SECONDS} s: after {took:.1f} s, {error}")
        assert took < TIMEOUT_SECONDS + 3
        assert ADDRESSES[2] in str(error)


def main() -> None:
    if len(sys.argv) > 1:
        drive(sys.argv[1])
        return
    keep_local()
    del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
    os.environ.update(RAY_ASYNCDAG_PORTS=PORTS, RAY_ASYNCDAG_NETWORK_TIMEOUT=str(TIMEOUT_SECONDS))
    prefix = f"asyncdag{os.getpid()}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with hosts(prefix):
        command = [sys.executable, "-m", "scripts.check_namespaces", prefix]
        subprocess.run(["ip", "netns", "exec", f"{prefix}-0", *command], check=True, timeout=150)


if __name__ == "__main__":
    main()
