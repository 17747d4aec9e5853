"""TCP connections between a graph's hosts, open only to holders of the graph's secret.

A port listens only while the graph is being compiled. Until a peer has answered a challenge, all
that is read from it is a fixed number of bytes, which are compared and never decoded.
"""

import asyncio
import contextlib
import hmac
import math
import os
import random
import secrets
import socket
import struct
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import ray

from ray_asyncdag.channels.acceptor import Acceptor

PORTS_VARIABLE = "RAY_ASYNCDAG_PORTS"
TIMEOUT_VARIABLE = "RAY_ASYNCDAG_NETWORK_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 15

_NONCE_BYTES = _PROOF_BYTES = 32
_GREETING = struct.Struct(f"<I{_NONCE_BYTES}s{_PROOF_BYTES}s")

Endpoint = tuple[str, int]
# Takes a connected socket and whether it was accepted, and gives the socket to use in its place.
Wrap = Callable[[socket.socket, bool], Awaitable[socket.socket]]


@dataclass(frozen=True)
class Terms:
    """What the compiling process decides for all the hosts of one graph."""

    secret: bytes
    ports: range
    timeout: float

    @staticmethod
    def from_environment() -> "Terms":
        return Terms(secrets.token_bytes(32), _port_range(), _timeout())

    def proof(self, role: bytes, name: int, nonces: bytes) -> bytes:
        return hmac.digest(self.secret, role + name.to_bytes(4, "little") + nonces, "sha256")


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


async def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionResetError("the other end closed the connection")
        data += more
    return data


class Port(Acceptor):
    """Listens on this node's Ray address. Guests give a number as their name."""

    def __init__(self, terms: Terms, wrap: Wrap) -> None:
        address = ray.util.get_node_ip_address()
        super().__init__(_bound(address, terms.ports))
        self.endpoint: Endpoint = address, self._listener.getsockname()[1]
        self._terms, self._wrap = terms, wrap

    async def _admit(
        self, connection: socket.socket, cleanup: contextlib.ExitStack
    ) -> tuple[int, socket.socket]:
        _tune(connection, self._terms.timeout)
        connection = cleanup.enter_context(await self._wrap(connection, True))
        loop, challenge = asyncio.get_running_loop(), secrets.token_bytes(_NONCE_BYTES)
        await loop.sock_sendall(connection, challenge)
        name, nonce, proof = _GREETING.unpack(await _receive(connection, _GREETING.size))
        if not hmac.compare_digest(proof, self._terms.proof(b"guest", name, challenge + nonce)):
            raise PermissionError("wrong secret")
        await loop.sock_sendall(connection, self._terms.proof(b"host", name, challenge + nonce))
        return name, connection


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


async def dial(endpoint: Endpoint, name: int, terms: Terms, wrap: Wrap) -> socket.socket:
    async def connect() -> socket.socket:
        loop = asyncio.get_running_loop()
        connection = cleanup.enter_context(_new_socket(endpoint[0]))
        await loop.sock_connect(connection, endpoint)
        _tune(connection, terms.timeout)
        connection = cleanup.enter_context(await wrap(connection, False))
        challenge, nonce = (
            await _receive(connection, _NONCE_BYTES),
            secrets.token_bytes(_NONCE_BYTES),
        )
        proof = terms.proof(b"guest", name, challenge + nonce)
        await loop.sock_sendall(connection, _GREETING.pack(name, nonce, proof))
        answer = await _receive(connection, _PROOF_BYTES)
        if not hmac.compare_digest(answer, terms.proof(b"host", name, challenge + nonce)):
            raise PermissionError("something else is listening there")
        cleanup.pop_all()
        return connection

    with contextlib.ExitStack() as cleanup:
        try:
            return await asyncio.wait_for(connect(), terms.timeout)
        except (OSError, asyncio.TimeoutError) as error:
            raise ConnectionError(
                f"{ray.util.get_node_ip_address()} cannot reach port {endpoint[1]} of "
                f"{endpoint[0]}: {str(error) or 'no answer'}. Open a range of ports between the "
                f"graph's hosts, and name it in {PORTS_VARIABLE}, for example as 30000-30099."
            ) from None
