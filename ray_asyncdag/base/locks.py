"""Locks that Ctrl-C cannot leave taken, for whatever a user's main thread may run."""

import operator
import threading
from collections.abc import Iterator


class Lock:
    """Re-entrant, and only for `with`.

    Python 3.14 may raise KeyboardInterrupt between a built-in `__enter__` and its block, and any
    version may do so at the start of an `__exit__` that is written in Python.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._acquisitions = iter(self._lock.acquire, None)

    def __enter__(self) -> bool:
        # This acquires it once. Python looks for signals after a call, but not after an operator.
        return True in self._acquisitions

    __exit__ = property(operator.attrgetter("_lock.__exit__"))


class Condition(threading.Condition):
    __enter__ = Lock.__enter__
    __exit__ = Lock.__exit__

    @property
    def _acquisitions(self) -> Iterator[bool]:
        return iter(self.acquire, None)

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            # Ctrl-C can also come while the lock is given up, and the caller will release it.
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise
