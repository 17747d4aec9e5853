"""The compiler's passes, in order."""

from ray.dag import DAGNode

from ray_asyncdag.compiler.discover import discover
from ray_asyncdag.compiler.edges import connect
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.compiler.schedule import schedule
from ray_asyncdag.compiler.translate import translate
from ray_asyncdag.compiler.verify import verify


def make_plan(dag: DAGNode) -> tuple[Plan, Bindings]:
    nodes = discover(dag)
    plan, bindings = translate(dag, nodes, schedule(nodes))
    plan = connect(plan)
    verify(plan)
    return plan, bindings
