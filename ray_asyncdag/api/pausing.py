"""What `graph.paused()` returns."""

from ray_asyncdag._native import Pause
from ray_asyncdag.driver.live.live_graph import LiveGraph


class Paused:
    def __init__(self, graph: LiveGraph) -> None:
        self._graph = graph
        self._pauses: list[Pause] = []

    def _begin(self) -> None:
        self._graph.life.raise_if_closed()
        self._pauses.append(self._graph.pause())

    def __enter__(self) -> None:
        self._begin()
        try:
            self._graph.wait_until_retired(self._graph.driver.submitted, None)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._graph.resume(self._pauses.pop())

    async def __aenter__(self) -> None:
        self._begin()
        try:
            await self._graph.listeners.here().until(lambda: not self._graph.driver.unfinished)
        except BaseException:
            self.__exit__()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self.__exit__()
