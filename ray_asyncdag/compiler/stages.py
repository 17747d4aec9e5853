"""What the nodes of one stage share with each other, and with the graphs that run them."""

from dataclasses import dataclass, field
from typing import Any

from ray_asyncdag._ray import actors
from ray_asyncdag.base.batches import Balancing


@dataclass(frozen=True)
class Replica:
    actor_id: str
    method: str
    handle: actors.Handle = field(compare=False)
    generates: bool = field(compare=False)

    @property
    def name(self) -> str:
        return f"{actors.class_name(self.handle)}[{self.actor_id[:6]}]"

    def check_is_not_this_actor(self) -> None:
        if self.actor_id == actors.own_actor_id():
            raise ValueError(
                f"{self.name} cannot be a replica in a graph that it compiles itself, since its "
                "death would end that graph. Bind its method directly, or compile elsewhere."
            )


@dataclass(eq=False)
class StageReplicas:
    """Only the supervisor changes it."""

    name: str
    balancing: Balancing
    replicas: list[Replica]
    generates: bool
    # A ReplicaGroup (driver/session/replicas.py) for each of its nodes in a running graph.
    groups: set[Any] = field(default_factory=set)
