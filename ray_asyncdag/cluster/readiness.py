"""Waits until Ray's scheduler knows a node, which is later than the moment when Ray first answers.

Ray's calls can block for a long time or crash on a cluster that is still starting, so they are
made by a child process, which is killed at the deadline.
"""

import contextlib
import math
import os
import select
import socket
import subprocess
import sys
import time
from collections.abc import Generator, Sequence

from ray_asyncdag._ray import UnsupportedRayError, cluster

_DEFAULT_ADDRESS = "127.0.0.1:6379"
_RETRY_SECONDS = 0.25
_READY, _REFUSED, _UNSUPPORTED = "ready", "refused", "unsupported"


def wait_until_schedulable(
    timeout: float = 300, *, address: str | None = None, nodes: Sequence[str] = ()
) -> None:
    """Returns once the head can take work, or all of `nodes`: ids, names or addresses.

    `address` is the HOST:PORT of Ray's control server. By default it is that of the cluster that
    this process is connected to, or RAY_ADDRESS, or 127.0.0.1:6379. Raises TimeoutError,
    PermissionError if the token is refused, or UnsupportedRayError. It never starts a cluster.
    """
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    address = _checked(address or cluster.connected_address() or os.environ.get("RAY_ADDRESS"))
    wanted = [nodes] if isinstance(nodes, str) else list(nodes)
    deadline, stage = time.monotonic() + timeout, "the probe had not started"
    while time.monotonic() < deadline:
        with contextlib.closing(_probe(address, wanted, deadline)) as stages:
            for stage in stages:
                if stage == _READY:
                    return
                if stage == _REFUSED:
                    raise PermissionError(
                        f"Ray at {address} refused the token. Set RAY_AUTH_TOKEN or "
                        "RAY_AUTH_TOKEN_PATH to the cluster's token."
                    )
                if stage == _UNSUPPORTED:
                    raise UnsupportedRayError(cluster.unsupported_message())
        time.sleep(min(_RETRY_SECONDS, max(0, deadline - time.monotonic())))
    raise TimeoutError(f"Ray at {address} was not schedulable within {timeout:g} s: {stage}.")


def _checked(address: str | None) -> str:
    if address in (None, "", "auto"):
        return _DEFAULT_ADDRESS
    assert address is not None
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit() or not 0 < int(port) < 65536:
        raise ValueError(
            f"The address must be the HOST:PORT of Ray's control server, such as "
            f"{_DEFAULT_ADDRESS}, not {address!r}."
        )
    return address


def _probe(address: str, nodes: list[str], deadline: float) -> Generator[str, None, None]:
    """Yields each stage that the child reports, until it ends or the deadline passes."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-m", __name__, str(write_end), address, *nodes]
    quiet = subprocess.DEVNULL
    with open(read_end, "rb", buffering=0) as reports:
        try:
            child = subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, pass_fds=[write_end]
            )
        finally:
            os.close(write_end)
        try:
            waiting = select.poll()
            waiting.register(reports)
            while waiting.poll(max(0, deadline - time.monotonic()) * 1000) and (
                line := reports.readline()
            ):
                yield line.decode().strip()
        finally:
            child.kill()
            child.wait()


def _stage_of(address: str, wanted: list[str]) -> str:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
    except OSError as error:
        return f"nothing answers there ({error})"
    try:
        schedulable = cluster.schedulable_nodes(address)
    except PermissionError:
        return _REFUSED
    except UnsupportedRayError:
        return _UNSUPPORTED
    except ConnectionError:
        return "the port is open, but Ray's control server does not answer"
    missing = [name for name in wanted or [cluster.HEAD] if name not in schedulable]
    return (
        f"Ray answers, but its scheduler does not know {', '.join(missing)}" if missing else _READY
    )


if __name__ == "__main__":
    # Writing fails once the parent has gone, which ends this process too.
    while True:
        os.write(int(sys.argv[1]), f"{_stage_of(sys.argv[2], sys.argv[3:])}\n".encode())
        time.sleep(_RETRY_SECONDS)
