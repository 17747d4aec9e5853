"""What people write by hand instead: a round trip to one process over ZeroMQ or a pipe."""

import contextlib
import multiprocessing
import pickle
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import zmq

RoundTrip = Callable[[Any], list[Any]]

_SPAWN = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def _child(target: Callable[[Any], None], argument: Any) -> Iterator[None]:
    process = _SPAWN.Process(target=target, args=(argument,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _echo_on_pipe(pipe: Any) -> None:
    while True:
        pipe.send(pipe.recv())


@contextlib.contextmanager
def over_pipe() -> Iterator[RoundTrip]:
    ours, theirs = _SPAWN.Pipe()

    def round_trip(value: Any) -> list[Any]:
        ours.send(value)
        return [ours.recv()]

    with _child(_echo_on_pipe, theirs):
        yield round_trip


def _send(socket: zmq.Socket, value: Any) -> None:
    """As vLLM does it: arrays are frames of their own, which pickle does not copy."""
    buffers: list[Any] = []
    data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    if buffers:
        socket.send_multipart([data, *buffers], copy=False)
    else:
        socket.send(data)


def _receive(socket: zmq.Socket) -> Any:
    data = socket.recv()
    return pickle.loads(data, buffers=_further_frames(socket))


def _further_frames(socket: zmq.Socket) -> Iterator[memoryview]:
    while True:
        yield socket.recv(copy=False).buffer


def _echo_on_socket(address: str) -> None:
    socket = zmq.Context().socket(zmq.PAIR)
    socket.connect(address)
    while True:
        _send(socket, _receive(socket))


@contextlib.contextmanager
def over_zmq() -> Iterator[RoundTrip]:
    def round_trip(value: Any) -> list[Any]:
        _send(socket, value)
        return [_receive(socket)]

    with (
        tempfile.TemporaryDirectory() as folder,
        zmq.Context() as context,
        context.socket(zmq.PAIR) as socket,
    ):
        socket.bind(address := f"ipc://{folder}/echo")
        with _child(_echo_on_socket, address):
            yield round_trip
