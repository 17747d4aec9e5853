"""Reads Ray's DAG nodes.

An InputNode answers any unknown attribute with a new selector, so state is read through vars().
"""

from typing import Any

from ray.dag import ClassMethodNode, DAGNode, class_node
from ray.dag import InputNode as InputNode
from ray.dag import MultiOutputNode as MultiOutputNode

from ray_asyncdag._ray import actors, private

_OUTPUT_MARK = "is_cgraph_output_node"


def upstream(node: DAGNode) -> list[DAGNode]:
    nodes: list[DAGNode] = private(node, "_upstream_nodes")
    return nodes


def downstream(node: DAGNode) -> list[DAGNode]:
    nodes: list[DAGNode] = private(node, "_downstream_nodes")
    return nodes


def actor_of(node: DAGNode) -> Any:
    """The handle that the method was bound on, or None after `Actor.bind()`."""
    return private(node, "_get_actor_handle")()


def keywords(node: ClassMethodNode) -> dict[str, Any]:
    """Without the one that Ray's tracing adds, which only its own wrapper takes."""
    return {name: value for name, value in node.get_kwargs().items() if name != "_ray_trace_ctx"}


def is_attribute(selector: DAGNode) -> bool:
    """Whether it was written as `inp.key`, not `inp["key"]`."""
    return bool(private(selector, "_accessor_method") == "__getattr__")


def bind_index(node: ClassMethodNode) -> int:
    """Counts from zero for each handle object, even for two handles of one actor."""
    return int(private(node, "_get_bind_index")())


def is_compiled_output(node: DAGNode) -> bool:
    return bool(vars(node).get(_OUTPUT_MARK))


def mark_compiled_output(node: DAGNode) -> None:
    vars(node)[_OUTPUT_MARK] = True


class Router:
    """Stands where a method's node has its actor, in a node of `stage` or `when`."""

    _ray_dag_bind_index = 0

    def __init__(self, stage: Any) -> None:
        """`stage` is None for a `when`."""
        self.stage = stage

    def __reduce__(self) -> tuple[Any, ...]:
        # Ray pickles a node's parts only in order to find other nodes in them.
        return Router, (None,)

    def __getattr__(self, name: str) -> Any:
        """Ray's own `execute` and compiler look a method up here."""
        raise AttributeError(
            f"Ray cannot run `{name}` in a node of `stage` or `when`. Use "
            "ray_asyncdag.compile(dag), or call ray_asyncdag.install() before experimental_compile."
        )


class _RoutedNode(ClassMethodNode):
    def _get_actor_handle(self) -> Any:
        return self._parent_class_node


def routed_node(router: Router, name: str, args: Any, kwargs: Any, num_returns: int = 1) -> Any:
    """Like `bind`, it gives a tuple of nodes if there are several results."""
    make: Any = _RoutedNode
    place = {class_node.PARENT_CLASS_NODE_KEY: router, class_node.BIND_INDEX_KEY: 0}
    call = make(name, args, kwargs, {"num_returns": num_returns}, place)
    if num_returns == 1:
        return call
    place = {**place, class_node.IS_CLASS_METHOD_OUTPUT_KEY: True}
    return tuple(make(name, (call, index), {}, {}, place) for index in range(num_returns))


class IterateNode(DAGNode):
    """Stands for one async iterator over the items of its only argument."""

    def __init__(self, stream: DAGNode) -> None:
        super().__init__((stream,), {}, {}, {})


def is_generator_call(node: Any) -> bool:
    if router := router_of(node):
        return bool(router.stage and router.stage.generates)
    # A collective's node names no method, so Ray cannot tell its `num_returns`.
    return actors.is_generator(actor_of(node), node.get_method_name()) and node.num_returns == 1


def router_of(node: DAGNode) -> Router | None:
    return actor_of(node) if isinstance(node, _RoutedNode) else None


def is_choice(node: Any) -> bool:
    return isinstance(node, _RoutedNode) and actor_of(node).stage is None


def identity_of(actor: Any) -> str:
    """The same for all handles of one actor."""
    return f"router-{id(actor)}" if isinstance(actor, Router) else actors.actor_id(actor)
