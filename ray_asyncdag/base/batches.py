"""What stages and pools have in common: their options, and how a batch's results are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray_asyncdag.base.checks import whole_number

# A plain actor then has its next call at hand when one ends.
PLAIN_ACTORS_CALLS = 2
NO_LIMIT = 1 << 30
_LONGEST_WAIT_SECONDS = 1e9


@dataclass(frozen=True)
class Balancing:
    """`in_flight` is None if it depends on the replica, and `batch_size` without batches."""

    in_flight: int | None
    batch_size: int | None
    batch_wait: float
    retries: int

    @staticmethod
    def checked(in_flight: Any, batch_size: Any, batch_wait: Any, retries: Any) -> "Balancing":
        if not batch_wait >= 0 or (batch_wait and batch_size is None):
            raise ValueError("batch_wait_s must be 0 or more seconds, and needs max_batch_size.")
        return Balancing(
            None if in_flight is None else min(whole_number("max_in_flight", in_flight), NO_LIMIT),
            None
            if batch_size is None
            else min(whole_number("max_batch_size", batch_size), NO_LIMIT),
            min(batch_wait, _LONGEST_WAIT_SECONDS),
            min(whole_number("max_retries", retries, 0), NO_LIMIT),
        )

    @property
    def batch_wait_nanoseconds(self) -> int:
        return int(self.batch_wait * 1e9)

    def __str__(self) -> str:
        parts = [f"{self.in_flight} calls at a time on each replica"] if self.in_flight else []
        if self.batch_size:
            parts.append(f"batches of up to {self.batch_size}, within {self.batch_wait:g} s")
        if self.retries:
            parts.append(f"{self.retries} retries")
        return ", ".join(parts) or "no batches"


def rows_of(who: str, result: Any, count: int) -> list[Any]:
    """By position: `[]` takes a label for pandas, and a column for an Arrow table."""
    is_indexed = hasattr(result, "__getitem__") and not isinstance(result, str | bytes | Mapping)
    if not is_indexed or len(result) != count:
        kind = f"{type(result).__name__} of {len(result)}" if is_indexed else type(result).__name__
        raise ValueError(
            f"{who} was given a batch of {count} requests, and must return a list of "
            f"{count} results, one for each in the same order, not this {kind}."
        )
    if hasattr(type(result), "num_columns") and hasattr(result, "to_pylist"):
        return list(result.to_pylist())
    rows = getattr(result, "iloc", result)
    return [rows[position] for position in range(count)]
