"""Accepts connections, and keeps those of clients that prove who they are."""

import abc
import asyncio
import contextlib
import socket
from collections.abc import Iterable

# Strangers can neither hold a place for long nor use up the process's descriptors.
_GREETING_SECONDS = 30
_MOST_GREETINGS = 512
# Accepting fails while the process has no descriptor to spare.
_MOST_TRIES, _PATIENT_TRIES, _RETRY_SECONDS = 100, 50, 0.01


class Acceptor(abc.ABC):
    """Create it on a running loop, with a socket that is listening."""

    def __init__(self, listener: socket.socket) -> None:
        self.connections: dict[int, socket.socket] = {}
        self._listener = listener
        self._greetings: dict[asyncio.Task[None], socket.socket] = {}
        self._has_client = asyncio.Event()
        self._failure: OSError | None = None
        self._accepting = asyncio.create_task(self._accept())

    @abc.abstractmethod
    async def _admit(
        self, connection: socket.socket, cleanup: contextlib.ExitStack
    ) -> tuple[int, socket.socket]:
        """Gives the client's name and connection, or raises OSError, and then `cleanup` runs."""

    async def _accept_one(self) -> socket.socket:
        """The loop's `sock_accept` leaves a client waiting if it is cancelled as that arrives."""
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor := self._listener.fileno(), is_readable.set)
        try:
            while True:
                with contextlib.suppress(BlockingIOError):
                    return self._listener.accept()[0]
                is_readable.clear()
                await is_readable.wait()
        finally:
            loop.remove_reader(descriptor)

    async def _next_connection(self) -> socket.socket:
        for tries in range(_MOST_TRIES):
            with contextlib.suppress(OSError):
                return await self._accept_one()
            await asyncio.sleep(_RETRY_SECONDS)
            # A client that has had this long to prove itself is probably a stranger.
            if self._greetings and tries >= _PATIENT_TRIES:
                next(iter(self._greetings)).cancel()
        return await self._accept_one()

    async def _accept(self) -> None:
        while True:
            try:
                connection = await self._next_connection()
            except OSError as error:
                # Closing it turns away the clients that are waiting.
                self._failure = error
                self._listener.close()
                self._has_client.set()
                return
            if len(self._greetings) >= _MOST_GREETINGS:
                next(iter(self._greetings)).cancel()
            connection.setblocking(False)
            greeting = asyncio.create_task(self._greet(connection))
            self._greetings[greeting] = connection
            greeting.add_done_callback(self._on_greeted)
            await asyncio.sleep(0)

    def _on_greeted(self, greeting: "asyncio.Task[None]") -> None:
        connection = self._greetings.pop(greeting)
        # A task that is cancelled before it starts cleans nothing up.
        if greeting.cancelled():
            connection.close()

    async def _greet(self, connection: socket.socket) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(OSError, asyncio.TimeoutError):
            cleanup.enter_context(connection)
            name, admitted = await asyncio.wait_for(
                self._admit(connection, cleanup), _GREETING_SECONDS
            )
            self.connections[name] = admitted
            cleanup.pop_all()
            self._has_client.set()

    def raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure

    async def until_admitted(self, names: Iterable[int]) -> None:
        for name in names:
            while name not in self.connections:
                self.raise_if_failed()
                self._has_client.clear()
                await self._has_client.wait()

    def abandon(self) -> None:
        """Closes an acceptor whose loop has not run since it was made."""
        self._accepting.cancel()
        self._listener.close()

    async def close(self) -> None:
        """Stops listening. The connections that are still listed are closed too."""
        tasks = [self._accepting, *self._greetings]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._listener.close()
        while self.connections:
            self.connections.popitem()[1].close()
