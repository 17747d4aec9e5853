"""The Plan of a graph that is one call of one actor, as pools and direct handles use it."""

from ray_asyncdag._ray import actors
from ray_asyncdag.compiler.plan import (
    ANY_METHOD,
    Argument,
    Bindings,
    Plan,
    Result,
    Signature,
    Step,
    Streaming,
)


def plan_one_call(handle: actors.Handle, method: str) -> tuple[Plan, Bindings]:
    """It makes no DAG, since Ray's `bind` would pickle the handle and so pin the actor for good."""
    may_generate = method == ANY_METHOD or actors.is_generator(handle, method)
    streaming = Streaming(origin=0, generates=True) if may_generate else None
    plan = Plan(
        Signature(1, 1, (), takes_other_keywords=False),
        names=("driver", actors.class_name(handle)),
        steps=(Step(0, 1, method, (Argument(0),), streaming=streaming, spreads=True),),
        outputs=(Result(0),),
        returns_list=False,
        is_ordered=not may_generate,
    )
    return plan, Bindings({1: handle}, [], process_by_actor_id={actors.actor_id(handle): 1})
