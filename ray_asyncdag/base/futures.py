"""A future whose lock Ctrl-C cannot leave taken."""

import concurrent.futures
import operator
import threading


class _Condition(threading.Condition):
    # The standard methods are written in Python, so Ctrl-C in one can leave the lock taken.
    __enter__ = property(operator.attrgetter("_lock.__enter__"))
    __exit__ = property(operator.attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        try:
            return super().wait(timeout)
        except BaseException:
            # Ctrl-C can also come while the lock is given up, and the caller will release it.
            if not self._is_owned():  # type: ignore[attr-defined]
                self.acquire()
            raise


class Future[ResultT](concurrent.futures.Future[ResultT]):
    def __init__(self) -> None:
        super().__init__()
        self._condition.__class__ = _Condition
