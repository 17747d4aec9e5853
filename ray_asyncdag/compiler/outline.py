"""A graph's nodes as the user bound them, numbered as Ray numbers them in its drawings."""

from dataclasses import dataclass

from ray.dag import ClassMethodNode, DAGNode, InputAttributeNode, InputNode, MultiOutputNode

from ray_asyncdag._ray import actors
from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler.plan import DRIVER


@dataclass(frozen=True)
class Box:
    text: str
    sources: tuple[int, ...]
    process: int = DRIVER
    method: str = ""
    is_call: bool = False


def outline(dag: DAGNode, nodes: list[DAGNode], processes: dict[str, int]) -> list[Box]:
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
        if not isinstance(node, ClassMethodNode):
            return Box(type(node).__name__, sources)
        process = processes[actors.actor_id(ray_nodes.actor_of(node))]
        method = (node.class_method_call or node).get_method_name()
        if node.is_class_method_output:
            return Box(f"ClassMethodOutputNode[{node.output_idx}]", sources, process, method)
        return Box(f"Method: {method}", sources, process, method, is_call=True)

    output = [] if isinstance(dag, MultiOutputNode) else [Box("MultiOutputNode", (numbers[dag],))]
    return [*map(box_of, order), *output]
