"""How the two ends of any connection prove that they hold a graph's secret, without sending it.

Until the other end has done so, all that is read is a fixed number of bytes, which are compared
and never decoded. The sockets must be non-blocking.
"""

import asyncio
import hmac
import secrets
import socket
import struct

_NONCE_BYTES = _PROOF_BYTES = 32
_ANSWER = struct.Struct(f"<I{_NONCE_BYTES}s{_PROOF_BYTES}s")


def new_secret() -> bytes:
    return secrets.token_bytes(32)


async def check_client(connection: socket.socket, secret: bytes) -> int:
    """Returns the number that the client gave as its name, or raises OSError."""
    loop, challenge = asyncio.get_running_loop(), secrets.token_bytes(_NONCE_BYTES)
    await loop.sock_sendall(connection, challenge)
    name, nonce, proof = _ANSWER.unpack(await _receive(connection, _ANSWER.size))
    if not hmac.compare_digest(proof, _proof(secret, b"client", name, challenge + nonce)):
        raise PermissionError("wrong secret")
    await loop.sock_sendall(connection, _proof(secret, b"server", name, challenge + nonce))
    return int(name)


async def check_server(connection: socket.socket, secret: bytes, name: int) -> None:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    nonces = await _receive(connection, _NONCE_BYTES) + nonce
    answer = _ANSWER.pack(name, nonce, _proof(secret, b"client", name, nonces))
    await asyncio.get_running_loop().sock_sendall(connection, answer)
    proof = await _receive(connection, _PROOF_BYTES)
    if not hmac.compare_digest(proof, _proof(secret, b"server", name, nonces)):
        raise PermissionError("something else is listening there")


def _proof(secret: bytes, role: bytes, name: int, nonces: bytes) -> bytes:
    return hmac.digest(secret, role + name.to_bytes(4, "little") + nonces, "sha256")


async def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(connection, size - len(data))
        if not more:
            raise ConnectionResetError("the other end closed the connection")
        data += more
    return data
