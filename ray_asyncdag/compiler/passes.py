"""The compiler's passes, in order. Between the two halves, the runtime surveys the actors."""

from ray.dag import DAGNode

from ray_asyncdag.compiler.discover import discover
from ray_asyncdag.compiler.edges import connect
from ray_asyncdag.compiler.outline import outline
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.compiler.routing import RoutingFacts
from ray_asyncdag.compiler.schedule import schedule
from ray_asyncdag.compiler.transfers import add_transfers
from ray_asyncdag.compiler.translate import translate
from ray_asyncdag.compiler.verify import verify


def read_dag(dag: DAGNode) -> tuple[Plan, Bindings]:
    nodes = discover(dag)
    plan, bindings = translate(dag, nodes, schedule(nodes))
    bindings.outline.extend(outline(dag, nodes, bindings.process_by_actor_id))
    return plan, bindings


def finish_plan(plan: Plan, facts: RoutingFacts) -> Plan:
    plan = connect(add_transfers(plan, facts))
    verify(plan)
    return plan
