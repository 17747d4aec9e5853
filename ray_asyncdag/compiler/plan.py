"""The Plan: what every process of a graph does, as plain data."""

import functools
import html
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import EllipsisType
from typing import Any

from ray_asyncdag.base.batches import Balancing
from ray_asyncdag.compiler.tensor_plan import Action, Group, Route, TensorHint

# A graph's processes are numbered: first the driver, and then the actors in order of first use.
DRIVER = 0

Key = int | str | EllipsisType


def _tested(text: str, truth: bool | None) -> str:
    """A value with a `truth` is None if its source's truth is that, and is otherwise skipped."""
    return text if truth is None else f"{'if' if truth else 'unless'}({text})"


@dataclass(frozen=True, slots=True)
class Argument:
    """What one selector picks from the arguments of `execute`, or with `...` all of them."""

    key: Key
    truth: bool | None = None

    def __str__(self) -> str:
        return _tested("input" if self.key is ... else f"input[{self.key!r}]", self.truth)


@dataclass(frozen=True, slots=True)
class Start:
    """Tells an actor whose first step reads nothing that an execution has begun."""

    def __str__(self) -> str:
        return "start"


@dataclass(frozen=True, slots=True)
class TraceContext:
    """The caller's OpenTelemetry context. In a traced graph each call gets it as TRACE_KEYWORD."""

    def __str__(self) -> str:
        return "context"


TRACE_KEYWORD = "__trace__"


@dataclass(frozen=True, slots=True)
class Constant:
    index: int
    truth: bool | None = None

    def __str__(self) -> str:
        return _tested(f"constant[{self.index}]", self.truth)


@dataclass(frozen=True, slots=True)
class Result:
    step: int
    index: int = 0
    truth: bool | None = None

    def __str__(self) -> str:
        return _tested(f"%{self.step}" + (f".{self.index}" if self.index else ""), self.truth)


@dataclass(frozen=True, slots=True)
class Done:
    """Tells the driver that a step whose results nobody reads has run."""

    step: int

    def __str__(self) -> str:
        return f"done(%{self.step})"


@dataclass(frozen=True, slots=True)
class Receipt:
    """Tells the driver that a step has taken all the items of the streams that it reads."""

    step: int

    def __str__(self) -> str:
        return f"receipt(%{self.step})"


Value = Argument | Start | TraceContext | Constant | Result | Done | Receipt


@dataclass(frozen=True, slots=True)
class Nested:
    """A container or object with nodes inside: a Template, and the values that fill it."""

    template: Constant
    parts: tuple[Value, ...]

    def __str__(self) -> str:
        return f"nested({', '.join(map(str, self.parts))})"


Operand = Value | Nested


@dataclass(frozen=True, slots=True)
class Streaming:
    """What a step that reads or makes a stream does with it."""

    # The step in which the stream of its results begins. Streams with one origin match item by
    # item. It is None if the results are ordinary values.
    origin: int | None
    generates: bool = False
    inputs: tuple[Value, ...] = ()
    # The method gets an iterator for each input, in place of a call for each item.
    iterates: bool = False
    # While the method waits for one iterator, the others take all that comes.
    reads_ahead: bool = False
    # For a `when`: its branches that are None. Chosen for a whole stream, they give no item.
    nothing: tuple[Value, ...] = ()

    @property
    def is_per_item(self) -> bool:
        return bool(self.inputs) and not self.iterates

    def __str__(self) -> str:
        inputs = f"{'iterating over' if self.iterates else 'for each item of'}"
        parts = [f"{inputs} {', '.join(map(str, self.inputs))}"] if self.inputs else []
        return " ".join([*parts, *["yielding items"] * self.generates])


# As a step's method, this stands for the one that each execution names.
ANY_METHOD = "<direct call>"


@dataclass(frozen=True, slots=True)
class Step:
    id: int
    process: int
    method: str
    # The last len(keywords) operands are passed by keyword.
    operands: tuple[Operand, ...]
    keywords: tuple[str, ...] = ()
    num_returns: int = 1
    # Values that must come first, and that skip the step if they are skipped.
    awaits: tuple[Value, ...] = ()
    # The indexes of the results that are conditions.
    tested: tuple[int, ...] = ()
    # A stage's step runs on its replicas, and a `when` only chooses one of its operands.
    stage: Balancing | None = None
    is_choice: bool = False
    # What the engine does in this step, if it is not a call of the actor's method.
    action: Action | None = None
    streaming: Streaming | None = None
    # Its one operand is the method's args and kwargs, with ANY_METHOD after the method's name.
    spreads: bool = False

    @property
    def makes_items(self) -> bool:
        return self.streaming is not None and self.streaming.origin is not None

    @property
    def stream_inputs(self) -> tuple[Value, ...]:
        return self.streaming.inputs if self.streaming else ()

    def passed_values(self) -> Iterator[Value]:
        for operand in self.operands:
            if isinstance(operand, Nested):
                yield operand.template
                yield from operand.parts
            else:
                yield operand

    def reads(self) -> list[Value]:
        """Each value that must exist before the step can run, once."""
        # A router decodes and encodes nothing, so the driver sends it even a constant branch.
        values = [v for v in self.passed_values() if self.is_choice or not isinstance(v, Constant)]
        return list(dict.fromkeys([*self.awaits, *values]))

    def results(self) -> list[Result]:
        tests = [Result(self.id, index, truth) for index in self.tested for truth in (True, False)]
        return [*(Result(self.id, index) for index in range(self.num_returns)), *tests]

    def __str__(self) -> str:
        names = [""] * (len(self.operands) - len(self.keywords)) + [f"{k}=" for k in self.keywords]
        operands = ", ".join(f"{n}{value}" for n, value in zip(names, self.operands, strict=True))
        results = ", ".join(map(str, self.results()[: self.num_returns]))
        conditions = [str(value) for value in self.awaits if value != Start()]
        return " ".join(
            [f"{results} = {self.method}({operands})", *conditions, str(self.streaming or "")]
        ).rstrip()


@dataclass(frozen=True, slots=True)
class Edge:
    """Carries one value of each execution from its writer to other processes."""

    id: int
    value: Value
    writer: int
    readers: tuple[int, ...]
    hint: TensorHint | None = None
    # Only for a stream: the step of each reader, or None for the driver. Each step has credit of
    # its own, so `readers` lists a process once for each, and may list the writer.
    reading_steps: tuple[int | None, ...] = ()


@dataclass(frozen=True, slots=True)
class Signature:
    """What `execute` takes. Selectors that were made but never used may be given or left out."""

    fewest_positional: int
    most_positional: int
    keywords: tuple[str, ...]
    takes_other_keywords: bool
    # The keys of the selectors in use, if there are any, and those that were written as `inp.key`.
    keys: frozenset[Key] = frozenset()
    attributes: frozenset[Key] = frozenset()
    has_unused_selectors: bool = False

    @property
    def is_rays(self) -> bool:
        """Whether Ray's Compiled Graph has selectors of these kinds."""
        return not any(key is ... or (isinstance(key, int) and key < 0) for key in self.keys)


@dataclass(frozen=True)
class Plan:
    signature: Signature
    names: tuple[str, ...]
    # In one order that every actor's own order agrees with.
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    returns_list: bool
    is_ordered: bool = True
    edges: tuple[Edge, ...] = ()
    hints: dict[Value, TensorHint] = field(default_factory=dict)
    routes: tuple[Route, ...] = ()
    groups: tuple[Group, ...] = ()

    @functools.cached_property
    def routers(self) -> dict[int, Step]:
        """Each `stage` and `when` node counts as a process, which has that one step."""
        return {step.process: step for step in self.steps if step.stage or step.is_choice}

    @functools.cached_property
    def actors(self) -> list[int]:
        """Without replicas, which come and go."""
        return [each for each in range(DRIVER + 1, len(self.names)) if each not in self.routers]

    def writer_of(self, value: Value) -> int:
        return (
            self.steps[value.step].process if isinstance(value, Result | Done | Receipt) else DRIVER
        )

    def origin_of(self, value: Value) -> int | None:
        """None unless the value is a stream."""
        streaming = self.steps[value.step].streaming if isinstance(value, Result) else None
        return streaming.origin if streaming else None

    def name_of(self, step: int) -> str:
        return f"{self.names[self.steps[step].process]}.{self.steps[step].method}"

    def steps_by_process(self) -> dict[int, list[Step]]:
        steps: dict[int, list[Step]] = {each: [] for each in range(DRIVER + 1, len(self.names))}
        for step in self.steps:
            steps[step.process].append(step)
        return steps

    def __str__(self) -> str:
        lines = []
        for process, steps in self.steps_by_process().items():
            lines += [f"{self.names[process]}:", *(f"  {step}" for step in steps)]
        lines.append("edges:")
        for edge in self.edges:
            readers = ", ".join(self.names[process] for process in edge.readers)
            lines.append(f"  {edge.value}: {self.names[edge.writer]} -> {readers}")
        return "\n".join([*lines, *self.describe_routes(), self.describe_outputs()])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def describe_routes(self) -> list[str]:
        lines = ["tensors:"] if self.routes else []
        for route in self.routes:
            readers = ", ".join(self.names[process] for process in route.readers)
            lines.append(f"  {route.source} -> {readers}: {route.channel}, because {route.reason}")
        return lines

    def describe_outputs(self) -> str:
        return f"outputs: {', '.join(map(str, self.outputs))}"


@dataclass(frozen=True)
class Bindings:
    """The live objects that a Plan refers to by number."""

    actors: dict[int, Any]
    constants: list[Any]
    # For each stage's router, the StageReplicas of compiler/stages.py.
    stages: dict[int, Any] = field(default_factory=dict)
    communicators: list[Any] = field(default_factory=list)
    process_by_actor_id: dict[str, int] = field(default_factory=dict)
    # The Boxes of compiler/outline.py, for drawing. They are made at once, since the DAG can grow.
    outline: list[Any] = field(default_factory=list)

    def number_of(self, communicator: Any) -> int | None:
        if communicator is None:
            return None
        if not any(known is communicator for known in self.communicators):
            self.communicators.append(communicator)
        return [known is communicator for known in self.communicators].index(True)
