"""What the native driver and programs are built from. csrc/engine/specs.h reads these fields."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray_asyncdag.compiler.plan import Key


@dataclass(frozen=True)
class Shape:
    seats: int
    rings: int
    ring_capacity: int


@dataclass(frozen=True)
class OutboxSpec:
    ring: int
    readers: tuple[int, ...]
    landing: str | None = None


@dataclass(frozen=True)
class InputSpec:
    selector: Key | None
    constant: object


@dataclass(frozen=True)
class DriverSpec:
    inputs: list[InputSpec]
    positional: range
    takes_other_keywords: bool
    sinks: int
    outputs: list[int]
    window: int
    has_independent_outputs: bool
    stops_on_error: bool


@dataclass(frozen=True)
class ReceiveSpec:
    inbox: int
    target: int
    is_last_reader: bool
    stays_encoded: bool


@dataclass(frozen=True)
class ResultSpec:
    target: int | None
    outbox: int | None


@dataclass(frozen=True)
class StepSpec:
    id: int
    function: Callable[..., Any]
    keyword_names: tuple[str, ...] | None
    receives: list[ReceiveSpec]
    arguments: list[int]
    last_uses: list[int]
    results: list[ResultSpec]
    leaf_outbox: int | None
    reaches_driver: bool
    takes_lock: bool
    leaves_lock_held: bool


@dataclass(frozen=True)
class ProgramSpec:
    steps: list[StepSpec]
    registers: list[object]
    inboxes: list[int]
    outboxes: list[OutboxSpec]
    alarm: OutboxSpec
    stops_on_error: bool
    deferred_types: tuple[type, ...]


@dataclass(frozen=True)
class ExportSpec:
    ring: int
    hosts: list[int]


@dataclass(frozen=True)
class ImportSpec:
    ring: int
    readers: list[int]
    is_alarm: bool


@dataclass(frozen=True)
class GatewaySpec:
    seat: int
    is_with_driver: bool
    exports: list[ExportSpec]
    imports: list[ImportSpec]
