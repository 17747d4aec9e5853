"""Translates ordered Ray nodes into the steps of a Plan, which has no edges yet."""

from collections import Counter
from typing import Any

from ray.dag import ClassMethodNode, DAGNode, InputAttributeNode, InputNode, MultiOutputNode

from ray_asyncdag._ray import actors, compiled_graph
from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler import nesting
from ray_asyncdag.compiler.plan import (
    Argument,
    Bindings,
    Constant,
    Nested,
    Operand,
    Plan,
    Result,
    Signature,
    Step,
    Value,
)
from ray_asyncdag.compiler.tensor_plan import Collective, TensorHint

MOST_ACTORS = 4096


def translate(
    dag: DAGNode, nodes: list[DAGNode], calls: list[ClassMethodNode]
) -> tuple[Plan, Bindings]:
    signature = _signature(dag, nodes)
    translator = _Translator(signature, calls)
    steps = tuple(translator.step(call) for call in calls)
    returns_list = isinstance(dag, MultiOutputNode)
    outputs = tuple(map(translator.output, dag.get_args() if returns_list else [dag]))
    bindings = translator.bindings
    if len(bindings.actors) > MOST_ACTORS:
        raise ValueError(
            f"The graph has {len(bindings.actors):,} actors, and the limit is {MOST_ACTORS:,}. "
            "Split it into several graphs."
        )
    names = _names(list(bindings.actors.values()))
    return Plan(signature, names, steps, outputs, returns_list, hints=translator.hints), bindings


def _names(handles: list[Any]) -> tuple[str, ...]:
    classes = [actors.class_name(handle) for handle in handles]
    counts = Counter(classes)
    return "driver", *(
        name if counts[name] == 1 else f"{name}[{actors.actor_id(handle)[:6]}]"
        for name, handle in zip(classes, handles, strict=True)
    )


def _signature(dag: DAGNode, nodes: list[DAGNode]) -> Signature:
    (whole,) = (node for node in nodes if isinstance(node, InputNode))
    selectors = [node for node in nodes if isinstance(node, InputAttributeNode)]
    used = [node.key for node in selectors if node is dag or ray_nodes.downstream(node)]
    users = ray_nodes.downstream(whole)
    is_used_whole = whole is dag or not all(isinstance(user, InputAttributeNode) for user in users)
    if is_used_whole and not used:
        return Signature(1, 1, (), takes_other_keywords=False)

    def count(keys: list[int | str]) -> int:
        return max((max(key + 1, -key) for key in keys if isinstance(key, int)), default=0)

    return Signature(
        fewest_positional=count(used),
        most_positional=count([node.key for node in selectors]),
        keywords=tuple(sorted(key for key in used if isinstance(key, str))),
        takes_other_keywords=True,
        keys=frozenset([*used, ...] if is_used_whole else used),
        attributes=frozenset(node.key for node in selectors if ray_nodes.is_attribute(node)),
        has_unused_selectors=len(used) < len(selectors),
    )


class _Translator:
    def __init__(self, signature: Signature, calls: list[ClassMethodNode]) -> None:
        self.bindings = Bindings({}, [])
        self._signature = signature
        self._step_ids = {call: index for index, call in enumerate(calls)}
        self._constants: dict[int, Constant] = {}
        self._collectives: dict[object, Collective] = {}
        self.hints: dict[Value, TensorHint] = {}

    def step(self, call: ClassMethodNode) -> Step:
        kwargs = ray_nodes.keywords(call)
        arguments = [*call.get_args(), *kwargs.values()]
        may_nest = _may_nest(call)
        operands = tuple(self._operand(argument, may_nest) for argument in arguments)
        collective = self._collective(call)
        return Step(
            id=self._step_ids[call],
            process=self._process(ray_nodes.actor_of(call)),
            method=collective.kind if collective else call.get_method_name(),
            operands=operands,
            keywords=tuple(kwargs),
            num_returns=len(operands) if collective else max(call.num_returns, 1),
            action=collective,
        )

    def _collective(self, call: ClassMethodNode) -> Collective | None:
        operation = compiled_graph.collective_of(call)
        if operation is not None and operation not in self._collectives:
            kind, op, handles, communicator = compiled_graph.describe_collective(operation)
            self._collectives[operation] = Collective(
                len(self._collectives),
                kind,
                op,
                tuple(map(self._process, handles)),
                self.bindings.number_of(communicator),
            )
        return self._collectives.get(operation)

    def output(self, argument: object) -> Value:
        operand = self._operand(argument, may_nest=True)
        if isinstance(operand, Nested):
            raise ValueError(
                f"An output is a {type(argument).__name__} with nodes inside it. "
                "List each node directly in one MultiOutputNode."
            )
        return operand

    def _process(self, handle: Any) -> int:
        processes = self.bindings.process_by_actor_id
        process = processes.setdefault(actors.actor_id(handle), len(processes) + 1)
        self.bindings.actors.setdefault(process, handle)
        return process

    def _operand(self, argument: object, may_nest: bool) -> Operand:
        if _is_single_node(argument):
            return self._value(argument)
        if may_nest:
            template, nodes = nesting.split(argument)
            if nodes:
                return Nested(self._constant(template), tuple(map(self._value, nodes)))
        return self._constant(argument)

    def _constant(self, value: object) -> Constant:
        if id(value) not in self._constants:
            self._constants[id(value)] = Constant(len(self.bindings.constants))
            self.bindings.constants.append(value)
        return self._constants[id(value)]

    def _value(self, node: Any) -> Value:
        value = self._value_of(node)
        if hint := compiled_graph.tensor_hint(node):
            hint["communicator"] = self.bindings.number_of(hint["communicator"])
            self.hints[value] = TensorHint(**hint)
        return value

    def _value_of(self, node: Any) -> Value:
        if isinstance(node, InputNode):
            return Argument(... if self._signature.keys else 0)
        if isinstance(node, InputAttributeNode):
            return Argument(node.key)
        if node.is_class_method_output:
            return Result(self._step_ids[node.class_method_call], node.output_idx)
        return Result(self._step_ids[node])


def _is_single_node(argument: object) -> bool:
    return isinstance(argument, DAGNode) and not isinstance(argument, MultiOutputNode)


def _may_nest(call: ClassMethodNode) -> bool:
    """Saves searching constants, which may be large, when every node is positional."""
    return len(ray_nodes.upstream(call)) != sum(map(_is_single_node, call.get_args()))
