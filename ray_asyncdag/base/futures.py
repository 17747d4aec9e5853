"""A future whose lock Ctrl-C cannot leave taken."""

import concurrent.futures

from ray_asyncdag.base.locks import Condition


class Future[ResultT](concurrent.futures.Future[ResultT]):
    def __init__(self) -> None:
        super().__init__()
        self._condition.__class__ = Condition
