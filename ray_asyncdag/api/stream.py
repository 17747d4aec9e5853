"""What `graph.stream`, `pool.stream` and a direct call of a generator return."""

from typing import Any, Generic, NoReturn, Protocol

from ray_asyncdag import _native
from ray_asyncdag._native import NO_VALUE, STREAM, Execution
from ray_asyncdag._ray.compiled_graph import RayChannelTimeoutError
from ray_asyncdag.base import tracing
from ray_asyncdag.base.generic import T
from ray_asyncdag.driver.live import submitting
from ray_asyncdag.driver.live.result import CANCELLED, Owner, Result


class Start(Protocol):
    """Gives a stream its execution, which may have to wait for room first."""

    def wait(self) -> Result: ...
    async def wait_async(self) -> Result: ...
    def close(self) -> None: ...


class Stream(Generic[T]):
    """An execution's items, for `for` and `async for`. An error comes after the items before it.

    Closing it, leaving its `with` block or dropping it stops the methods that make the items.
    """

    _execution: Execution | None = None

    def __init__(self, source: Result | Start) -> None:
        # None once it is over.
        self._source: Result | Start | None = source
        self._output = 0
        self._timeout: float | None = None
        if isinstance(source, Result):
            self._follow(source)

    def _follow(self, result: Result) -> None:
        if self._source is None:
            result.execution.close(CANCELLED)
            return
        self._source, self._output = result, result.output
        self._timeout = result.owner.live.options.get_timeout
        self._execution = result.execution

    def __iter__(self) -> "Stream[T]":
        return self

    def __next__(self) -> T:
        item: T
        while (execution := self._execution) is not None:
            if (item := execution.next_item(self._output, self._timeout)) is not NO_VALUE:
                return item
            if execution.has_run_out():
                raise self._end(StopIteration)
            if not execution.has_item_or_end() and self._timeout is not None:
                raise RayChannelTimeoutError(
                    f"The stream had no item within {self._timeout} s. It is still open: read it "
                    "again, or raise RAY_CGRAPH_get_timeout."
                )
        if (start := self._source) is None or isinstance(start, Result):
            raise StopIteration
        try:
            self._follow(start.wait())
        except Exception:
            self._give_up_start()
        return next(self)

    def __aiter__(self) -> "Stream[T]":
        return self

    async def __anext__(self) -> T:
        item: T
        while (source := self._source) is not None:
            if (execution := self._execution) is not None:
                if (item := execution.next_item_within_turn(self._output)) is not NO_VALUE:
                    return item
                if execution.has_run_out():
                    raise self._end(StopAsyncIteration)
                assert isinstance(source, Result)
                listener = source.owner.live.listeners.here()
                await listener.until(execution.has_item_or_end, execution.index)
            elif not isinstance(source, Result):
                try:
                    self._follow(await source.wait_async())
                except Exception:
                    self._give_up_start()
        raise StopAsyncIteration

    def _give_up_start(self) -> None:
        """Call while handling its error, which does not matter if the stream was closed."""
        if self._source is not None:
            self.close()
            raise

    def _end(self, stop: type[Exception]) -> BaseException:
        """A variable in the frame that raises it would hold the execution's memory in a cycle."""
        result = self._source
        error = result.error() if isinstance(result, Result) else None
        self.close()
        return stop() if error is None else error

    def close(self) -> None:
        """Any thread may call this. Whoever is waiting for an item then sees the end."""
        source, self._source, self._execution = self._source, None, None
        if isinstance(source, Result):
            source.execution.close(CANCELLED)
        elif source is not None:
            source.close()

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> "Stream[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> "Stream[T]":
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A stream cannot be pickled or sent. Read it here, and send its items.")


class _WaitForRoom:
    """A full graph takes the execution when the stream is first read."""

    def __init__(self, owner: Owner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._owner, self._arguments = owner, _native.capture((args, kwargs))
        self._trace = tracing.current()

    def _result(self, execution: Execution) -> Result:
        return Result(self._owner, execution, self._owner.live.whole_result)

    def wait(self) -> Result:
        args, kwargs = self._arguments.decode()
        with tracing.sending(self._trace):
            return self._result(submitting.submit(self._owner.live, args, kwargs, STREAM))

    async def wait_async(self) -> Result:
        args, kwargs = self._arguments.decode()
        with tracing.sending(self._trace):
            execution = await submitting.submit_async(self._owner.live, args, kwargs, STREAM)
        return self._result(execution)

    def close(self) -> None:
        """Nothing has been sent."""


def check_streams(owner: Owner) -> None:
    plan = owner.live.session.plan
    if len(origins := set(map(plan.origin_of, plan.outputs))) != 1 or None in origins:
        raise TypeError(
            "stream() needs a graph whose output is a stream, or whose outputs all have one item "
            "for each item of the same generator. Use execute() for this graph."
        )


def start_stream(owner: Owner, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream:
    check_streams(owner)
    graph = owner.live
    if isinstance(execution := graph.driver.submit(args, kwargs, STREAM), Execution):
        return Stream(Result(owner, execution, graph.whole_result))
    graph.life.raise_if_closed()
    return Stream(_WaitForRoom(owner, args, kwargs))
