"""Reserves room for all of a group's workers at once, or says why there is none."""

from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from ray_asyncdag._ray import cluster


def place(count: int, resources: dict[str, float], strategy: str, timeout: float) -> Any:
    for name, amount in resources.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not amount >= 0:
            raise ValueError(f"resources_per_worker[{name!r}] must be 0 or more, not {amount!r}.")
    # Ray refuses an empty bundle.
    bundle = {name: amount for name, amount in resources.items() if amount} or {"memory": 1}
    group = placement_group([bundle] * count, strategy)
    try:
        if not cluster.can_grow():
            _check_fits(count, bundle, strategy)
        if not group.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise TimeoutError(
                f"{count} workers with {bundle} each were not placed within {timeout} s. Only "
                f"{free} is free. End what holds the rest, add nodes, or raise `timeout`."
            )
    except BaseException:
        remove_placement_group(group)
        raise
    return group


def _check_fits(count: int, bundle: dict[str, float], strategy: str) -> None:
    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Ray counts resources in ten-thousandths.
    room = [
        min(int(total.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
        for total in totals
    ]
    most = {"STRICT_PACK": max(room), "STRICT_SPREAD": sum(map(bool, room))}.get(
        strategy, sum(room)
    )
    if most < count:
        whole = {name: sum(total.get(name, 0) for total in totals) for name in bundle}
        raise ValueError(
            f"{count} workers with {bundle} each can never fit: the cluster's {len(totals)} nodes "
            f"have {whole} in all, which is room for {most}. Ask for less, or add nodes first."
        )
