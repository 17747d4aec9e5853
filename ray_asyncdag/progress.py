"""The progress bar of `map` and `amap`."""

import contextlib
from collections.abc import Callable, Iterator, Sized


@contextlib.contextmanager
def counter(items: object, shows_progress: bool) -> Iterator[Callable[[], object]]:
    if not shows_progress:
        yield lambda: None
        return
    from tqdm.auto import tqdm

    with tqdm(total=len(items) if isinstance(items, Sized) else None) as bar:
        yield bar.update
