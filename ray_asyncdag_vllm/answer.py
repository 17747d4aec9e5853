"""What vLLM's engine gets in place of a Future."""

import time
from collections.abc import Sized
from typing import Any

import ray_asyncdag
from ray_asyncdag import CompiledDAGRef
from ray_asyncdag_vllm.worker import Refusal

# New requests cannot wake the engine's thread, so during a step it looks for them this often.
_LOOK_SECONDS = 0.001


class Answer:
    def __init__(
        self, method: object, refs: list[CompiledDAGRef], rank: int | None, timeout: float | None
    ) -> None:
        """With a rank the result is that rank's value, and otherwise the list of them all."""
        self._method, self._rank = method, rank
        self._refs = refs if rank is None else [refs[rank]]
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._values: dict[CompiledDAGRef, Any] = {}

    def done(self) -> bool:
        return all(map(CompiledDAGRef.ready, self._refs))

    poll = done

    def wait_briefly(self, pending: Sized, deadline: float) -> None:
        for ref in self._refs:
            while not ref.wait(_LOOK_SECONDS):
                if pending or time.monotonic() >= deadline:
                    return

    def result(self) -> Any:
        # The other ranks may be waiting for one that has refused, so each is read when it is ready.
        unread = [ref for ref in self._refs if ref not in self._values]
        while unread:
            left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
            if len(unread) > 1:
                ready, unread = ray_asyncdag.wait(unread, timeout=left)
            else:
                ready, unread = unread if unread[0].wait(left) else [], []
            if not ready:
                raise TimeoutError(f"The workers did not finish {self._method} in time.")
            if isinstance(value := ready[0].get(), Refusal):
                raise RuntimeError(
                    f"{self._method} failed on rank {value.rank}:\n{value.traceback}"
                )
            self._values[ready[0]] = value
        values = [self._values[ref] for ref in self._refs]
        return values if self._rank is None else values[0]
