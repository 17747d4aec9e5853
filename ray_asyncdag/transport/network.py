"""TCP connections between a graph's hosts, open only to holders of the graph's secret.

A port listens only while the graph is being compiled, or a replica joins.
"""

import asyncio
import contextlib
import math
import os
import random
import socket
from dataclasses import dataclass

import ray

from ray_asyncdag.transport import authentication, encryption
from ray_asyncdag.transport.acceptor import Acceptor

PORTS_VARIABLE = "RAY_ASYNCDAG_PORTS"
TIMEOUT_VARIABLE = "RAY_ASYNCDAG_NETWORK_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 15

Endpoint = tuple[str, int]


@dataclass(frozen=True)
class Settings:
    """What the compiling process decides for all the hosts of one graph."""

    secret: bytes
    ports: range
    timeout: float

    @staticmethod
    def from_environment() -> "Settings":
        return Settings(authentication.new_secret(), _port_range(), _timeout())


def _port_range() -> range:
    text = os.environ.get(PORTS_VARIABLE, "").strip()
    if not text:
        return range(1)
    first, _, last = text.partition("-")
    with contextlib.suppress(ValueError):
        if 0 < int(first) <= int(last or first) < 65536:
            return range(int(first), int(last or first) + 1)
    raise ValueError(f"{PORTS_VARIABLE} must be a range such as 30000-30099, not {text!r}.")


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_DEFAULT_TIMEOUT_SECONDS)
    with contextlib.suppress(ValueError):
        if 1 <= float(text) <= 86_400:
            return float(text)
    raise ValueError(f"{TIMEOUT_VARIABLE} must be from 1 to 86400 seconds, not {text!r}.")


def _new_socket(address: str) -> socket.socket:
    connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    connection.setblocking(False)
    return connection


def _tune(connection: socket.socket, timeout: float) -> None:
    """The kernels do the heartbeats, so a process that is merely busy never looks lost."""
    interval = math.ceil(timeout / 10)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in [
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, interval),
        (socket.TCP_KEEPINTVL, interval),
        (socket.TCP_USER_TIMEOUT, int(timeout * 1000)),
    ]:
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


class Port(Acceptor):
    """Listens on this node's Ray address."""

    def __init__(self, settings: Settings) -> None:
        address = ray.util.get_node_ip_address()
        super().__init__(_bound(address, settings.ports))
        self.endpoint: Endpoint = address, self._listener.getsockname()[1]
        self._settings = settings

    async def _admit(
        self, connection: socket.socket, cleanup: contextlib.ExitStack
    ) -> tuple[int, socket.socket]:
        _tune(connection, self._settings.timeout)
        connection = cleanup.enter_context(await encryption.wrap(connection, True))
        return await authentication.check_client(connection, self._settings.secret), connection


def _bound(address: str, ports: range) -> socket.socket:
    for port in random.SystemRandom().sample(ports, len(ports)):
        listener = _new_socket(address)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            listener.close()
            failure = error
        else:
            return listener
    raise ConnectionError(
        f"Cannot listen on {address}, on any port from {ports[0]} to {ports[-1]}: {failure}. "
        f"Set {PORTS_VARIABLE} to a wider or different range."
    )


async def dial(endpoint: Endpoint, name: int, settings: Settings) -> socket.socket:
    async def connect() -> socket.socket:
        loop = asyncio.get_running_loop()
        connection = cleanup.enter_context(_new_socket(endpoint[0]))
        await loop.sock_connect(connection, endpoint)
        _tune(connection, settings.timeout)
        connection = cleanup.enter_context(await encryption.wrap(connection, False))
        await authentication.check_server(connection, settings.secret, name)
        cleanup.pop_all()
        return connection

    with contextlib.ExitStack() as cleanup:
        try:
            return await asyncio.wait_for(connect(), settings.timeout)
        except OSError as error:
            raise ConnectionError(
                f"{ray.util.get_node_ip_address()} cannot reach port {endpoint[1]} of "
                f"{endpoint[0]}: {str(error) or 'no answer'}. Open a range of ports between the "
                f"graph's hosts, and name it in {PORTS_VARIABLE}, for example as 30000-30099."
            ) from None
