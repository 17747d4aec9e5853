"""Argument checks that options and classes share."""

import numbers
from typing import Any


def whole_number(name: str, value: Any, smallest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < smallest:
        raise ValueError(f"{name} must be an integer of at least {smallest}, not {value!r}.")
    return int(value)
