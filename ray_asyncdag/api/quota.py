"""Ray's two counting limits. They apply only to a graph that sets them."""

import functools
import math
import weakref

from ray_asyncdag._ray.compiled_graph import RayCgraphCapacityExceeded
from ray_asyncdag.driver.options import Options


class Quota:
    """An execution counts while its Ticket lives.

    The end of a Ticket changes the dicts at any moment, so they are iterated only as copies. It
    runs no Python, which Ctrl-C could cut short.
    """

    def __init__(self, options: Options) -> None:
        self._most_unfetched = options.max_inflight_executions or math.inf
        self._most_buffered = options.max_buffered_results or math.inf
        self._unfetched: dict[int, weakref.ref[Ticket]] = {}
        self._buffered: dict[int, weakref.ref[Ticket]] = {}

    @staticmethod
    def of(options: Options) -> "Quota | None":
        is_set = options.max_inflight_executions or options.max_buffered_results
        return Quota(options) if is_set else None

    def check_room(self) -> None:
        if len(self._unfetched) >= self._most_unfetched:
            raise RayCgraphCapacityExceeded(
                f"The compiled graph can't have more than {self._most_unfetched} in-flight "
                f"executions, and you currently have {len(self._unfetched)} in-flight executions. "
                "Get or drop a result first, or leave _max_inflight_executions unset to wait "
                "for room instead."
            )

    def ticket(self, execution: int) -> "Ticket":
        return _counted(Ticket(self, execution), self._unfetched)

    def check_buffer(self, execution: int) -> None:
        if execution in self._unfetched and self._most_buffered < math.inf:
            buffered = len(self._buffered) + sum(i < execution for i in list(self._unfetched))
            if buffered >= self._most_buffered:
                raise RayCgraphCapacityExceeded(
                    f"The compiled graph can't have more than {self._most_buffered} buffered "
                    f"results, and you currently have {min(buffered, self._most_buffered)} "
                    "buffered results. Get or drop earlier results first, or raise "
                    "_max_buffered_results."
                )

    def fetch(self, execution: int, with_earlier: bool) -> None:
        """In Ray, a blocking get first moves all earlier executions to a buffer."""
        for index in list(self._unfetched) if with_earlier else [execution]:
            if index > execution:
                break
            if (entry := self._unfetched.pop(index, None)) and (ticket := entry()):
                _counted(ticket, self._buffered)


class Ticket:
    """Shared by the outputs of one execution, until each is read or dropped."""

    __slots__ = ("__weakref__", "execution", "quota")

    def __init__(self, quota: Quota, execution: int) -> None:
        self.quota, self.execution = quota, execution


def _counted(ticket: Ticket, among: dict[int, "weakref.ref[Ticket]"]) -> Ticket:
    among[ticket.execution] = weakref.ref(ticket, functools.partial(among.pop, ticket.execution))
    return ticket
