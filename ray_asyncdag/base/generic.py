"""The type of a result. It is Any where a program does not say."""

from typing import Any

from typing_extensions import TypeVar

T = TypeVar("T", default=Any)
