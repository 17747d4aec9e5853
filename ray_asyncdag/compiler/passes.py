"""The compiler's passes, in order. Between the two halves, the runtime surveys the actors."""

from dataclasses import replace

from ray.dag import DAGNode

from ray_asyncdag._ray.nodes import router_of
from ray_asyncdag.compiler.branches import find_guards
from ray_asyncdag.compiler.channels import ChannelFacts
from ray_asyncdag.compiler.discover import discover
from ray_asyncdag.compiler.edges import connect
from ray_asyncdag.compiler.outline import outline
from ray_asyncdag.compiler.plan import TRACE_KEYWORD, Bindings, Plan, Step, TraceContext
from ray_asyncdag.compiler.schedule import schedule
from ray_asyncdag.compiler.streams import check_flow, find_origins
from ray_asyncdag.compiler.transfers import add_transfers
from ray_asyncdag.compiler.translate import translate
from ray_asyncdag.compiler.verify import verify


def read_dag(dag: DAGNode, ordered: bool | None = None) -> tuple[Plan, Bindings]:
    nodes = discover(dag)
    origins = find_origins(dag, nodes)
    is_service = origins or any(router and router.stage for router in map(router_of, nodes))
    if ordered and is_service:
        raise ValueError("A graph with a stage or a stream is unordered. Leave ordered=True out.")
    is_ordered = not is_service if ordered is None else ordered
    guards = find_guards(dag, nodes, origins)
    plan, bindings = translate(dag, nodes, schedule(nodes, guards, is_ordered), guards, origins)
    plan = check_flow(replace(plan, is_ordered=is_ordered))
    bindings.outline.extend(outline(dag, nodes, bindings.process_by_actor_id, origins))
    return plan, bindings


def add_trace_context(plan: Plan) -> Plan:
    """It travels as one more input, so nothing else in the engine knows of traces."""

    def add(step: Step) -> Step:
        if step.action or step.is_choice:
            return step
        operands, keywords = (*step.operands, TraceContext()), (*step.keywords, TRACE_KEYWORD)
        return replace(step, operands=operands, keywords=keywords)

    return replace(plan, steps=tuple(map(add, plan.steps)))


def finish_plan(plan: Plan, facts: ChannelFacts) -> Plan:
    plan = connect(add_transfers(plan, facts))
    verify(plan)
    return plan
