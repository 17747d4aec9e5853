"""The exceptions that ray_asyncdag adds to Ray's own."""

from ray.exceptions import ActorDiedError, RayError

from ray_asyncdag._ray.compiled_graph import RayChannelError


class GraphClosedError(RayChannelError, RuntimeError):
    """The graph has ended; compile a new one.

    Ray raises RayChannelError from `execute` and RuntimeError from `execute_async`.
    """


class GraphDiedError(GraphClosedError, ActorDiedError):
    """The graph has ended because one of its actors died."""

    def __init__(self, message: str, cause: ActorDiedError) -> None:
        vars(self).update(vars(cause))
        GraphClosedError.__init__(self, message)
        self.args = (message, cause)


class GraphMemoryError(RayError, MemoryError):
    """A value does not fit in the graph's `max_memory`. The graph stays usable."""


class GraphDeadlockError(RayError, RuntimeError):
    """A wait could never end, because the graph needs the very thread or lock that waits."""


class BacklogFullError(RuntimeError):
    """A pool has as many waiting requests as it allows. A server would answer 503."""


class NoReplicaError(RuntimeError):
    """A pool or a stage has no replica left, and none that is coming back."""


class MultipleInputsError(ValueError, AssertionError):
    """A graph has more than one InputNode. Ray raises AssertionError for this."""


class TransferError(RayError):
    """A transfer failed half way. Its peers cannot be brought back in step, so the graph ends."""


class IpcTrialError(RayError):
    """The graph is routed again. Its one arg lists each failure's writer, reader and cause."""


def rebuild[ErrorT: BaseException](
    kind: type[ErrorT], args: tuple[object, ...], state: dict[str, object]
) -> ErrorT:
    """Make an exception without calling its constructor, which may take other arguments."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error


def fresh_copy[ErrorT: BaseException](error: ErrorT) -> ErrorT:
    """Raising one object many times would chain its tracebacks and keep their frames alive."""
    copy = rebuild(type(error), error.args, vars(error))
    if error.__cause__ is not None:
        copy.__cause__ = error.__cause__
    return copy
