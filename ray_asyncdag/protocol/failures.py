"""Carries a method's exception to the driver, with its class and traceback."""

import contextlib
import os
import pickle
import traceback

import ray
import ray.cloudpickle
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from ray_asyncdag import _native
from ray_asyncdag.errors import GraphMemoryError, NoReplicaError, fresh_copy, rebuild

# The method's name, the traceback, the process's pid and address, and the pickled exception.
# The native codec writes all of these itself, so a report can always be sent.
Report = tuple[str, str, int, str, bytes]

# Raised as themselves, these would end an iteration or a coroutine as if nothing had failed.
_ENDS_ITERATION = (StopIteration, StopAsyncIteration)


def describe(method: str, error: BaseException) -> Report:
    text = "".join(traceback.format_exception(error))
    if error.__traceback__ is None:
        text = f"Traceback (most recent call last):\n{text}"
    cause = error.cause if isinstance(error, RayTaskError) else error
    return method, text, os.getpid(), ray.util.get_node_ip_address(), _pickled(cause)


class _Rebuilt:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[object, ...]:
        return rebuild, (type(self._error), self._error.args, vars(self._error))


def _pickled(error: BaseException) -> bytes:
    """Pickle rebuilds an exception from its message, which many constructors do not take."""
    bare = None
    with contextlib.suppress(Exception):
        bare = _Rebuilt(rebuild(type(error), (str(error),), {}))
    for candidate in (error, _Rebuilt(error), bare):
        with contextlib.suppress(Exception):
            data: bytes = ray.cloudpickle.dumps(candidate)
            if isinstance(pickle.loads(data), BaseException):
                return data
    return b""


def as_error(failure: Report | BaseException, is_for_plain_get: bool = False) -> BaseException:
    """A new exception to raise for what `Execution.failure` returned."""
    if isinstance(failure, BaseException):
        return fresh_copy(failure)
    method, text, pid, address, pickled = failure
    try:
        cause = pickle.loads(pickled)
    except Exception:
        cause = RayError(f"The exception that {method} raised cannot be unpickled here:\n{text}")
    error = RayTaskError(method, text, cause, proctitle=f"ray::{method}", pid=pid, ip=address)
    if not isinstance(cause, Exception) or (
        isinstance(cause, _ENDS_ITERATION) and not is_for_plain_get
    ):
        return error
    dual: BaseException = error.as_instanceof_cause()
    return dual


def of_loss(stage: str, has_replica_died: bool) -> Exception:
    if not has_replica_died:
        return NoReplicaError(
            f"Every replica of {stage} has died or was removed. Add one with the stage's add()."
        )
    error = ActorDiedError()
    error.error_msg = (
        f"A replica of {stage} died while it held this execution. Give the stage max_retries "
        "to have such executions run again on another replica."
    )
    return error


def out_of_memory(who: str, needed: int, memory: _native.Memory) -> GraphMemoryError:
    limit, in_use = memory.limit, memory.leased_bytes + memory.committed_by_other_graphs
    if needed > limit:
        return GraphMemoryError(
            f"{who} needs {_size(needed)}, which is more than max_memory ({_size(limit)}). "
            "Send less at a time, or compile with a larger max_memory."
        )
    if memory.keeps_free_pages and needed + in_use <= limit:
        return GraphMemoryError(
            f"{who} needs {_size(needed)}, but free blocks of other sizes fill max_memory "
            f"({_size(limit)}), and this sandbox cannot give their pages back. Compile with a "
            "larger max_memory."
        )
    return GraphMemoryError(
        f"{who} needs {_size(needed)}, but {_size(in_use)} of max_memory ({_size(limit)}) is in "
        "use: by the values of unfinished executions, and by results and inputs that are still "
        "referenced. Copy or drop any arrays and refs that you keep, or compile with a larger "
        "max_memory."
    )


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
