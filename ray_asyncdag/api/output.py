"""What refs and futures add to a Result, in order to behave as Ray's do."""

from typing import Any, NoReturn

from ray_asyncdag._native import ALL_OUTPUTS
from ray_asyncdag.api.quota import Ticket
from ray_asyncdag.driver.live.result import Result


class Output(Result):
    ticket: Ticket | None = None

    # Replaces Ray's finalizer with a builtin: Python ignores a Ctrl-C that lands in Python code
    # run by a finalizer, and there would be one for every result.
    __del__ = staticmethod(tuple)

    def __repr__(self) -> str:
        graph = self.owner.live
        channel = self.output if graph.whole_result == ALL_OUTPUTS else None
        return (
            f"{type(self).__name__}({graph.id}, "
            f"execution_index={self.execution.index}, channel_index={channel})"
        )

    __str__ = __repr__

    def _count_fetch(self, with_earlier: bool = False) -> None:
        if (ticket := self.ticket) is not None:
            ticket.quota.fetch(ticket.execution, with_earlier)
            self.ticket = None

    def _refuse(self, action: str) -> NoReturn:
        raise ValueError(f"{type(self).__name__} cannot be {action}. Get its value first.")

    def __copy__(self) -> NoReturn:
        self._refuse("copied")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self._refuse("deep copied")

    def __reduce__(self) -> NoReturn:
        self._refuse("pickled")
