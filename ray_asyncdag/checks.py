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
