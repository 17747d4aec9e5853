"""What a ref and a future have in common: each stands for one output of one execution."""

from typing import TYPE_CHECKING, Any, NoReturn

from ray_asyncdag._native import Execution
from ray_asyncdag.runtime.driver.quota import Claim

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG


class Output:
    # Ray's classes are mixed in only so that `ray.get` and isinstance accept ours.
    _graph: "CompiledDAG"
    _execution: Execution
    _position: int

    _claim: Claim | None = None

    # Replaces Ray's finalizer with a builtin: Python ignores a Ctrl-C that lands in Python code
    # run by a finalizer, and there would be one for every result.
    __del__ = staticmethod(tuple)

    def __repr__(self) -> str:
        channel = self._position if self._graph._returns_list else None
        return (
            f"{type(self).__name__}({self._graph.get_id()}, "
            f"execution_index={self._execution.index}, channel_index={channel})"
        )

    __str__ = __repr__

    def _count_fetch(self, with_earlier: bool = False) -> None:
        if (claim := self._claim) is not None:
            claim.read(with_earlier)
            self._claim = None

    def _refuse(self, action: str) -> NoReturn:
        raise ValueError(f"{type(self).__name__} cannot be {action}. Get its value first.")

    def __copy__(self) -> NoReturn:
        self._refuse("copied")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self._refuse("deep copied")

    def __reduce__(self) -> NoReturn:
        self._refuse("pickled")
