"""Translates ordered Ray nodes into the steps of a Plan, which has no edges yet."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any

from ray.dag import ClassMethodNode, DAGNode, InputAttributeNode, InputNode, MultiOutputNode

from ray_asyncdag._ray import actors, compiled_graph
from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler import nesting
from ray_asyncdag.compiler.branches import Guard, find_conditions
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
    Streaming,
    Value,
)
from ray_asyncdag.compiler.streams import Origins
from ray_asyncdag.compiler.tensor_plan import ORDERED_ONLY, Collective, TensorHint

MOST_ACTORS = 4096


def translate(
    dag: DAGNode,
    nodes: list[DAGNode],
    calls: list[ClassMethodNode],
    guards: dict[DAGNode, list[Guard]],
    origins: Origins,
) -> tuple[Plan, Bindings]:
    signature = _signature(dag, nodes)
    translator = _Translator(signature, calls, find_conditions(nodes), origins)
    steps = tuple(translator.step(call, guards.get(call, [])) for call in calls)
    returns_list = isinstance(dag, MultiOutputNode)
    outputs = tuple(map(translator.output, dag.get_args() if returns_list else [dag]))
    bindings = translator.bindings
    if len(bindings.actors) > MOST_ACTORS:
        raise ValueError(
            f"The graph has {len(bindings.actors):,} actors, and the limit is {MOST_ACTORS:,}. "
            "Split it into several graphs."
        )
    names = _names(translator.processes)
    return Plan(signature, names, steps, outputs, returns_list, hints=translator.hints), bindings


def _names(processes: list[Any]) -> tuple[str, ...]:
    def name_of(each: Any) -> str:
        if not isinstance(each, ray_nodes.Router):
            return actors.class_name(each)
        return str(each.stage.name) if each.stage else "when"

    counts = Counter(map(name_of, processes))
    names = ["driver"]
    for each in processes:
        tag = len(names) if isinstance(each, ray_nodes.Router) else actors.actor_id(each)[:6]
        name = name_of(each)
        names.append(name if counts[name] == 1 else f"{name}[{tag}]")
    return tuple(names)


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
    def __init__(
        self,
        signature: Signature,
        calls: list[ClassMethodNode],
        conditions: set[DAGNode],
        origins: Origins,
    ) -> None:
        self.bindings = Bindings({}, [])
        # The actors' handles and the routers, in order.
        self.processes: list[Any] = []
        self._tested: dict[DAGNode | None, list[int]] = defaultdict(list)
        for node in conditions:
            if isinstance(node, ClassMethodNode):
                self._tested[node.class_method_call or node].append(node.output_idx or 0)
        self._signature = signature
        self._step_ids: dict[object, int] = {call: index for index, call in enumerate(calls)}
        self._origins = origins
        self._streams = {self._step_ids[node] for node in origins if node in self._step_ids}
        self._constants: dict[int, Constant] = {}
        self._collectives: dict[object, Collective] = {}
        self.hints: dict[Value, TensorHint] = {}

    def step(self, call: ClassMethodNode, guards: list[Guard]) -> Step:
        kwargs = ray_nodes.keywords(call)
        arguments = [*call.get_args(), *kwargs.values()]
        may_nest = _may_nest(call)
        operands = tuple(self._operand(argument, may_nest) for argument in arguments)
        router = ray_nodes.router_of(call)
        if is_choice := ray_nodes.is_choice(call):
            operands = _choice_operands(operands, is_tested=call in self._tested)
        collective = self._collective(call)
        step = Step(
            id=self._step_ids[call],
            process=self._process(ray_nodes.actor_of(call)),
            method=collective.kind if collective else call.get_method_name(),
            operands=operands,
            keywords=tuple(kwargs),
            num_returns=len(operands) if collective else max(call.num_returns, 1),
            awaits=tuple(replace(self._value_of(node), truth=truth) for node, truth in guards),
            tested=tuple(sorted(self._tested.get(call, ()))),
            stage=router.stage.balancing if router and router.stage else None,
            is_choice=is_choice,
            action=collective,
        )
        return replace(step, streaming=self._streaming(call, step)) if self._origins else step

    def _streaming(self, call: ClassMethodNode, step: Step) -> Streaming | None:
        inputs = [v for v in step.reads() if isinstance(v, Result) and v.step in self._streams]
        if (origin := self._origins.get(call)) is None and not inputs:
            return None
        return Streaming(
            origin=self._step_ids.get(origin),
            generates=ray_nodes.is_generator_call(call),
            inputs=tuple(inputs),
            nothing=tuple(filter(self._is_none, step.reads() if step.is_choice else ())),
            iterates=any(isinstance(n, ray_nodes.IterateNode) for n in ray_nodes.upstream(call)),
        )

    def _is_none(self, value: Value) -> bool:
        return isinstance(value, Constant) and self.bindings.constants[value.index] is None

    def _collective(self, call: ClassMethodNode) -> Collective | None:
        operation = compiled_graph.collective_of(call)
        if operation is not None and operation not in self._collectives:
            kind, op, handles, communicator = compiled_graph.describe_collective(operation)
            if any(isinstance(handle, ray_nodes.Router) for handle in handles):
                raise ValueError(
                    f"{kind} cannot take the node of a stage or a `when`. {ORDERED_ONLY}"
                )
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
        numbers, identity = self.bindings.process_by_actor_id, ray_nodes.identity_of(handle)
        if identity not in numbers:
            self.processes.append(handle)
            process = numbers[identity] = len(self.processes)
            if not isinstance(handle, ray_nodes.Router):
                self.bindings.actors[process] = handle
            elif handle.stage:
                self.bindings.stages[process] = handle.stage
        return numbers[identity]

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

    def _value_of(self, node: Any) -> Argument | Result:
        if isinstance(node, ray_nodes.IterateNode):
            return self._value_of(node.get_args()[0])
        if isinstance(node, InputNode):
            return Argument(... if self._signature.keys else 0)
        if isinstance(node, InputAttributeNode):
            return Argument(node.key)
        if node.is_class_method_output:
            return Result(self._step_ids[node.class_method_call], node.output_idx)
        return Result(self._step_ids[node])


def _choice_operands(given: tuple[Any, ...], is_tested: bool) -> tuple[Operand, ...]:
    """Pairs of what to pass on if true and if false: the condition, the value, and its truths."""
    if any(isinstance(operand, Nested) for operand in given):
        raise ValueError(
            "A branch of `when` has nodes inside a container. Give each branch one node or a "
            "constant, and use one `when` for each value."
        )
    condition, *branches = given
    tests = [replace(each, truth=truth) for truth in (True, False) for each in branches]
    choice = [replace(condition, truth=truth) for truth in (True, False)]
    return *choice, *branches, *(tests if is_tested else ())


def _is_single_node(argument: object) -> bool:
    return isinstance(argument, DAGNode) and not isinstance(argument, MultiOutputNode)


def _may_nest(call: ClassMethodNode) -> bool:
    """Saves searching constants, which may be large, when every node is positional."""
    return len(ray_nodes.upstream(call)) != sum(map(_is_single_node, call.get_args()))
