"""Calls functions and binds methods on a sequence of ranked actors."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import ray

# Ray puts larger arguments in its object store anyway, and would do so once for each worker.
_LARGEST_INLINE_BYTES = 100_000


def _run(instance: object, call: tuple[Callable[..., Any], Any, Any], *resolved: Any) -> Any:
    """ObjectRefs among the arguments arrive resolved, as in any Ray call."""
    function, args, kwargs = call
    values = iter(resolved)

    def filled(value: Any) -> Any:
        return next(values) if isinstance(value, ray.ObjectRef) else value

    positional = [filled(value) for value in args]
    keywords = {name: filled(value) for name, value in kwargs.items()}
    with _call_context[0]():
        return function(*positional, **keywords)


def _start(actors: list[Any], function: Callable[..., Any], args: Any, kwargs: Any) -> list[Any]:
    refs = [value for value in (*args, *kwargs.values()) if isinstance(value, ray.ObjectRef)]
    call: Any = function, args, kwargs
    if len(actors) > 1 and _rough_bytes(call, depth=4) > _LARGEST_INLINE_BYTES:
        call = ray.put(call)
    # Errors and Ray's dashboard then name the user's function.
    name = getattr(function, "__name__", type(function).__name__)
    return [actor.__ray_call__.options(name=name).remote(_run, call, *refs) for actor in actors]


def _rough_bytes(value: Any, depth: int) -> int:
    """From a glance at the first few items, since serializing would double the cost."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, list | tuple | dict) and value and depth:
        sample = list(itertools.islice(value.values() if isinstance(value, dict) else value, 8))
        return sum(_rough_bytes(item, depth - 1) for item in sample) * len(value) // len(sample)
    if type(value).__name__ in ("ndarray", "Tensor"):
        # A sparse tensor does not know its size.
        with contextlib.suppress(RuntimeError, AttributeError):
            return int(value.nbytes)
    return 8


# In a worker: what its backend wants around the user's functions.
_call_context: list[Callable[[], Any]] = [contextlib.nullcontext]


def use_context(context: Callable[[], Any]) -> None:
    _call_context[0] = context


class Workers(Sequence[Any]):
    """Some of a group's workers, in rank order. Indexing gives an actor handle."""

    def __init__(self, actors: list[Any], resources: dict[str, float]) -> None:
        self._actors, self._resources = actors, resources

    def __len__(self) -> int:
        return len(self._actors)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Workers": ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._running()[index]
        return Workers(chosen, self._resources) if isinstance(index, slice) else chosen

    def __iter__(self) -> Iterator[Any]:
        return iter(self._running())

    def _running(self) -> list[Any]:
        if not self._actors:
            raise RuntimeError("This worker group is empty or has been shut down.")
        return self._actors

    def get_resources_per_worker(self) -> dict[str, float]:
        return dict(self._resources)

    def execute[ResultT](
        self, func: Callable[..., ResultT], /, *args: Any, **kwargs: Any
    ) -> list[ResultT]:
        return ray.get(self.execute_async(func, *args, **kwargs))

    def execute_async(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        return _start(self._running(), func, args, kwargs)

    def execute_single[ResultT](
        self, worker_index: int, func: Callable[..., ResultT], /, *args: Any, **kwargs: Any
    ) -> ResultT:
        result: ResultT = ray.get(self.execute_single_async(worker_index, func, *args, **kwargs))
        return result

    def execute_single_async(
        self, worker_index: int, func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not 0 <= worker_index < len(self._running()):
            raise ValueError(f"worker_index must be from 0 to {len(self) - 1}, not {worker_index}.")
        return _start([self._actors[worker_index]], func, args, kwargs)[0]

    def bind(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """One node a rank. A list of nodes is handed out rank by rank; all else is shared."""
        from ray.dag import DAGNode

        def for_rank(value: Any, rank: int) -> Any:
            if not (
                isinstance(value, list) and value and all(isinstance(v, DAGNode) for v in value)
            ):
                return value
            if len(value) != len(self):
                raise ValueError(
                    f"Got a list of {len(value)} nodes for {len(self)} workers. Give one node for "
                    "each rank, or a tuple to pass all of them to every rank."
                )
            return value[rank]

        return [
            getattr(actor, method).bind(
                *(for_rank(value, rank) for value in args),
                **{name: for_rank(value, rank) for name, value in kwargs.items()},
            )
            for rank, actor in enumerate(self._running())
        ]
