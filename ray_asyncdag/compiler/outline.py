"""A graph's nodes as the user bound them, numbered as Ray numbers them in its drawings."""

from collections.abc import Container
from dataclasses import dataclass, replace

from ray.dag import ClassMethodNode, DAGNode, InputAttributeNode, InputNode, MultiOutputNode

from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler.plan import DRIVER


@dataclass(frozen=True)
class Box:
    text: str
    sources: tuple[int, ...]
    process: int = DRIVER
    method: str = ""
    is_call: bool = False
    # For a `when`, the numbers of its condition and its branches, or None for a constant.
    choice: tuple[int | None, ...] = ()

    is_stream: bool = False

    def roles_of(self, source: int) -> list[str]:
        roles = zip(("if", "then", "otherwise"), self.choice, strict=False)
        return [role for role, number in roles if number == source]


def outline(
    dag: DAGNode, nodes: list[DAGNode], processes: dict[str, int], streams: Container[DAGNode]
) -> list[Box]:
    """Breadth first from the input. There is always an output node."""
    order: list[DAGNode] = [node for node in nodes if isinstance(node, InputNode)]
    numbers = {order[0]: 0}
    for node in order:
        for neighbour in (*ray_nodes.downstream(node), *ray_nodes.upstream(node)):
            if numbers.setdefault(neighbour, len(order)) == len(order):
                order.append(neighbour)

    def box_of(node: DAGNode) -> Box:
        sources = tuple(dict.fromkeys(numbers[source] for source in ray_nodes.upstream(node)))
        if isinstance(node, InputAttributeNode):
            return Box(f"InputAttributeNode[{node.key}]", sources)
        if isinstance(node, ray_nodes.IterateNode):
            return Box("iterate", sources, box_of(node.get_args()[0]).process)
        if not isinstance(node, ClassMethodNode):
            return Box(type(node).__name__, sources)
        process = processes[ray_nodes.identity_of(ray_nodes.actor_of(node))]
        method = (node.class_method_call or node).get_method_name()
        if node.is_class_method_output:
            return Box(f"ClassMethodOutputNode[{node.output_idx}]", sources, process, method)
        if ray_nodes.is_choice(node):
            choice = [numbers[arg] if isinstance(arg, DAGNode) else None for arg in node.get_args()]
            return Box("when", sources, process, method, choice=tuple(choice))
        return Box(f"Method: {method}", sources, process, method, is_call=True)

    output = [] if isinstance(dag, MultiOutputNode) else [Box("MultiOutputNode", (numbers[dag],))]
    return [*(replace(box_of(node), is_stream=node in streams) for node in order), *output]
