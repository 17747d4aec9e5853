"""Checks of arguments and settings that several parts share."""

import numbers
import os
from typing import Any


def whole_number(name: str, value: Any, smallest: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < smallest:
        raise ValueError(f"{name} must be an integer of at least {smallest}, not {value!r}.")
    return int(value)


def is_switched_on(variable: str) -> bool:
    """Reads an environment variable as Ray does."""
    return os.environ.get(variable, "0").lower() in ("1", "true")


def seconds(name: str, value: Any) -> float | None:
    if value is None or value == -1:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be a number of seconds, or -1 for no limit, not {value!r}.")
    return float(value)


def optional_name(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and value):
        raise ValueError(f"name must be a text that is not empty, not {value!r}.")
    return value
