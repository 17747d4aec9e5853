"""Finds the OpenTelemetry context that goes with a request. It imports nothing unasked."""

import contextlib
import contextvars
import sys
from collections.abc import Iterator

# The headers of one request, or of each in a pool's batch. None is a request outside any trace.
Carrier = dict[str, str] | None
Carriers = Carrier | list[Carrier]

_kept = contextvars.ContextVar[Carriers]("trace context")


def is_on() -> bool:
    """Whether this process has set a tracer provider."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


def current() -> Carrier:
    context = sys.modules.get("opentelemetry.context")
    if context is None or not context.get_current():
        return None
    from opentelemetry import propagate

    carrier: dict[str, str] = {}
    propagate.inject(carrier)
    return carrier or None


def context_to_send() -> Carriers:
    try:
        return _kept.get()
    except LookupError:
        return current()


@contextlib.contextmanager
def sending(kept: Carriers) -> Iterator[None]:
    """For a request that has waited, and is submitted outside its caller's context."""
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
