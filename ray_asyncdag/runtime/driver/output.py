"""What a ref and a future have in common: each stands for one output of one execution."""

from typing import TYPE_CHECKING, Any, NoReturn

from ray_asyncdag._native import Execution

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG


class Output:
    # Ray's classes are mixed in only so that `ray.get` and isinstance accept ours.
    _graph: "CompiledDAG"
    _execution: Execution
    _position: int

    def __del__(self) -> None:
        if (quota := self._graph._quota) is not None:
            quota.release(self._execution.index, self._position)

    def __repr__(self) -> str:
        channel = self._position if self._graph._returns_list else None
        return (
            f"{type(self).__name__}({self._graph.get_id()}, "
            f"execution_index={self._execution.index}, channel_index={channel})"
        )

    __str__ = __repr__

    def _refuse(self, action: str) -> NoReturn:
        raise ValueError(f"{type(self).__name__} cannot be {action}. Get its value first.")

    def __copy__(self) -> NoReturn:
        self._refuse("copied")

    def __deepcopy__(self, memo: Any) -> NoReturn:
        self._refuse("deep copied")

    def __reduce__(self) -> NoReturn:
        self._refuse("pickled")
