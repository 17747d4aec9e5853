"""Arguments with nodes inside them, such as `[a, b]` or `Request(prompt=inp)`."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import Pickler
from ray.dag import DAGNode, MultiOutputNode


class Template(Protocol):
    def fill(self, values: Sequence[Any]) -> Any:
        """Build the argument, with the nodes' values in place of the nodes."""


def split(argument: object) -> tuple[Template, list[DAGNode]]:
    """If there are no nodes, the argument is a constant and needs no template."""
    nodes: list[DAGNode] = []
    return _template_of(argument, nodes, frozenset()), nodes


@dataclass
class _Fixed:
    value: object

    def fill(self, values: Sequence[Any]) -> Any:
        return self.value


@dataclass
class _Hole:
    position: int

    def fill(self, values: Sequence[Any]) -> Any:
        return values[self.position]


@dataclass
class _Container:
    kind: type
    items: list[Template]

    def fill(self, values: Sequence[Any]) -> Any:
        return self.kind([item.fill(values) for item in self.items])


@dataclass
class _Pickled:
    data: bytes
    inserts: list[Template]

    def fill(self, values: Sequence[Any]) -> Any:
        inserts = self.inserts

        class Filler(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return inserts[index].fill(values)

        return Filler(io.BytesIO(self.data)).load()


def _template_of(value: Any, nodes: list[DAGNode], enclosing: frozenset[int]) -> Template:
    if isinstance(value, MultiOutputNode):
        value = list(value.get_args())
    if isinstance(value, DAGNode):
        nodes.append(value)
        return _Hole(len(nodes) - 1)
    if value is None or type(value) in (bool, int, float, str, bytes):
        return _Fixed(value)
    nodes_before = len(nodes)
    template: Template
    if type(value) in (list, tuple, dict) and id(value) not in enclosing:
        items = list(value.items()) if type(value) is dict else value
        inside = enclosing | {id(value)}
        template = _Container(type(value), [_template_of(item, nodes, inside) for item in items])
    else:
        template = _pickled(value, nodes)
    return template if len(nodes) > nodes_before else _Fixed(value)


def _pickled(value: object, nodes: list[DAGNode]) -> Template:
    inserts: list[Template] = []

    class Cutter(Pickler):
        def persistent_id(self, part: object) -> int | None:
            if isinstance(part, DAGNode):
                inserts.append(_template_of(part, nodes, frozenset()))
            elif isinstance(part, ray.ObjectRef | ActorHandle):
                # Ray counts these only if it serializes them itself.
                inserts.append(_Fixed(part))
            else:
                return None
            return len(inserts) - 1

    file = io.BytesIO()
    Cutter(file).dump(value)
    return _Pickled(file.getvalue(), inserts)
