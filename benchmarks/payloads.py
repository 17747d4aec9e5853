"""Values of many kinds to send, and how to compare them."""

import collections
import datetime
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import ray


def is_same(result: Any, expected: Any) -> bool:
    if isinstance(expected, dict):
        return list(result) == list(expected) and all(
            map(is_same, result.values(), expected.values())
        )
    if hasattr(expected, "equals"):
        return result.equals(expected)
    is_equal = result == expected
    return is_equal if isinstance(is_equal, bool) else bool(is_equal.all())


def chat(messages: int) -> dict[str, Any]:
    return {
        "model": "small",
        "stream": False,
        "messages": [
            {"role": "user", "content": f"Question {i}: " + "why " * 20, "weight": i / 7}
            for i in range(messages)
        ],
    }


def arrays(count: int, size: int) -> dict[str, np.ndarray]:
    return {f"layer.{i}": np.full(size // 4, i, np.float32) for i in range(count)}


def _frame(rows: int) -> Any:
    import pandas as pd

    numbers = np.arange(rows)
    return pd.DataFrame({"id": numbers, "score": numbers / 3, "name": numbers.astype(str)})


def _table(rows: int) -> Any:
    import pyarrow as pa

    return pa.Table.from_pandas(_frame(rows))


def _square(side: int) -> np.ndarray:
    return np.arange(side * side, dtype=float).reshape(side, side)


def _events(count: int) -> list[Any]:
    start = datetime.datetime(2024, 1, 1)
    return [
        collections.OrderedDict(id=uuid.UUID(int=i), at=start + datetime.timedelta(i))
        for i in range(count)
    ]


# Each kind of value at a small and a large size.
ASSORTED: dict[str, tuple[Callable[[int], Any], int, int]] = {
    "text, characters": (lambda n: "größe " * (n // 6), 600, 3_000_000),
    "bytes": (bytes, 2000, 20_000_000),
    "bytearray": (bytearray, 2000, 5_000_000),
    "JSON request, messages": (chat, 4, 5000),
    "list of integers": (lambda n: list(range(1000, 1000 + n)), 100, 100_000),
    "list of strings": (lambda n: [f"word{i}" for i in range(n)], 100, 100_000),
    "dates and UUIDs, records": (_events, 2, 2000),
    "dict of 4 kB arrays": (lambda n: arrays(n, 4000), 8, 2000),
    "strided array, side": (lambda n: _square(2 * n)[::2, ::2], 20, 1000),
    "Fortran array, side": (lambda n: _square(n).T, 20, 1000),
    "pandas, rows": (_frame, 100, 500_000),
    "Arrow, rows": (_table, 100, 500_000),
    "list of ObjectRefs": (lambda n: [ray.put(i) for i in range(n)], 1, 100),
}
