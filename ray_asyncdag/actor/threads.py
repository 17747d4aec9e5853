"""A pool of daemon threads. Those of the standard library would keep a stuck actor from exiting."""

import queue
import threading
from collections.abc import Callable

from ray_asyncdag.actor import thread_settings
from ray_asyncdag.base.background import start_thread


class Threads:
    """Jobs start in order, with the settings of the thread that made the pool."""

    def __init__(self, most: int) -> None:
        self._settings = thread_settings.capture()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unstarted, self._idle = threading.Semaphore(most), threading.Semaphore(0)

    def put(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            start_thread("finisher", self._serve)

    def close(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        thread_settings.apply(self._settings)
        while job := self._jobs.get():
            job()
            del job
            self._idle.release()
        self.close()
