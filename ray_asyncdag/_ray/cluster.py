"""Looks at a cluster's nodes and demands, with or without being connected to it."""

from typing import Any

import ray

from ray_asyncdag._ray import TESTED_VERSIONS, UnsupportedRayError, private

HEAD = "the head node"


def connected_address() -> str | None:
    return str(ray.get_runtime_context().gcs_address) if ray.is_initialized() else None


def unsupported_message() -> str:
    return f"Ray {ray.__version__} cannot be probed. Install a version from {TESTED_VERSIONS}."


def schedulable_nodes(address: str) -> set[str]:
    """The ids, names and addresses of the nodes in the scheduler's view. It may block or crash."""
    core, messages = private(ray, "_raylet"), private(ray, "core.generated.gcs_pb2")
    try:
        # Only this client tells a wrong token from no answer.
        infos = core.GcsClient(address=address).get_all_node_info(timeout=5)
        options = core.GcsClientOptions.create(
            address, None, allow_cluster_id_nil=True, fetch_cluster_id_if_nil=True
        )
        accessor = core.GlobalStateAccessor(options)
        if not accessor.connect():
            raise ConnectionError
        views = list(map(messages.TotalResources.FromString, accessor.get_all_total_resources()))
    except (AttributeError, TypeError) as error:
        raise UnsupportedRayError(unsupported_message()) from error
    except Exception as error:
        is_refused = type(error).__name__ == "AuthenticationError"
        raise (PermissionError if is_refused else ConnectionError) from error
    resources = {view.node_id: view.resources_total for view in views}
    names = set()
    for info in infos.values():
        if info.state == info.ALIVE and resources.get(info.node_id):
            names |= {
                info.node_id.hex(),
                info.node_name,
                info.node_manager_address,
                info.node_manager_hostname,
            }
            if "node:__internal_head__" in resources[info.node_id]:
                names.add(HEAD)
    return names


def can_grow() -> bool:
    """Whether an autoscaler manages the cluster, and so may add the nodes that are missing."""
    config = private(ray, "_private.state.state.get_cluster_config")()
    return bool(config and any(group.max_count != 0 for group in config.node_group_configs))


def resources_awaited(actor_id: str) -> dict[str, float] | None:
    """What an actor asks for, if Ray has not placed it yet."""
    state = private(ray, "_private.state.state")
    state.actor_table(actor_id)
    accessor = getattr(state, "_global_state_accessor", None) or state.global_state_accessor
    table = private(ray, "core.generated.gcs_pb2.ActorTableData")
    data = table.FromString(accessor.get_actor_info(ray.ActorID.from_hex(actor_id)) or b"")
    return (
        dict(data.required_resources)
        if data.state == data.PENDING_CREATION and not data.pid
        else None
    )


def runtime_env_with(actor_class: Any, variables: dict[str, str]) -> dict[str, Any]:
    """The class's own runtime_env, which `options` would replace, with more variables."""
    own = dict(private(actor_class, "_default_options").get("runtime_env") or {})
    return {**own, "env_vars": {**own.get("env_vars", {}), **variables}}
