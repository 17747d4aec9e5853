"""Runs a method of a traced graph in a span, as a child of its caller's."""

import contextlib
import functools
import inspect
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterator
from typing import Any

from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor.running import current_execution
from ray_asyncdag.base.tracing import Carriers
from ray_asyncdag.compiler.plan import TRACE_KEYWORD


def traced(method: Method, name: str) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        carriers = kwargs.pop(TRACE_KEYWORD)
        if not (carriers and (headers := _flatten(carriers)) and _has_opentelemetry()):
            return method(*args, **kwargs)
        span = _Span(name, headers)
        with span.entered():
            result = method(*args, **kwargs)
        if inspect.iscoroutine(result):
            return span.until_awaited(result)
        if inspect.isgenerator(result):
            return span.around_items(result)
        if inspect.isasyncgen(result):
            return span.around_async_items(result)
        span.end()
        return result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    return call_async if inspect.iscoroutinefunction(method) else call


def _flatten(carriers: Carriers) -> list[dict[str, str]]:
    if isinstance(carriers, list):
        return [headers for each in carriers for headers in _flatten(each)]
    return [carriers] if carriers else []


@functools.cache
def _has_opentelemetry() -> bool:
    """An actor may have an environment of its own."""
    try:
        import opentelemetry.trace  # noqa: F401
    except ImportError:
        return False
    return True


class _Span:
    """A batch's span is a child of its first traced request, and has a link to each."""

    def __init__(self, name: str, headers: list[dict[str, str]]) -> None:
        from opentelemetry import propagate, trace

        parents = [propagate.extract(each) for each in headers]
        callers = [trace.get_current_span(each).get_span_context() for each in parents]
        # A span under a request that was not sampled would be dropped for the whole batch.
        sampled = [each.trace_flags.sampled for each in callers]
        parent = parents[sampled.index(max(sampled))]
        self._span = trace.get_tracer("ray_asyncdag").start_span(
            name,
            parent,
            trace.SpanKind.SERVER,
            attributes={"asyncdag.execution": str(current_execution())},
            links=[trace.Link(each) for each in callers if len(callers) > 1],
        )
        self._context = trace.set_span_in_context(self._span, parent)
        self._has_ended = False

    def end(self) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._span.end()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """An exception ends the span."""
        from opentelemetry import context, trace

        token = context.attach(self._context)
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                self._span.record_exception(error)
                self._span.set_status(trace.StatusCode.ERROR, type(error).__name__)
            self.end()
            raise
        finally:
            context.detach(token)

    async def until_awaited(self, result: Awaitable[Any]) -> Any:
        with self.entered():
            value = await result
        self.end()
        return value

    def around_items(self, items: Generator[Any, Any, Any]) -> Generator[Any, None, None]:
        """Other calls run between two items, so the span is entered anew for each."""
        try:
            while True:
                with self.entered():
                    item = [next(items, self)]
                if item[0] is self:
                    return
                # An item that nothing else refers to is sent without a copy.
                yield item.pop()
        finally:
            with self.entered():
                items.close()
            self.end()

    async def around_async_items(
        self, items: AsyncGenerator[Any, Any]
    ) -> AsyncGenerator[Any, None]:
        try:
            while True:
                with self.entered():
                    item = [await anext(items, self)]
                if item[0] is self:
                    return
                yield item.pop()
        finally:
            with self.entered():
                await items.aclose()
            self.end()
