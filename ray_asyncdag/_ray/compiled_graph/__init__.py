"""Everything that belongs to Ray's Compiled Graph, which Ray is removing. Import it only from here.

Each name is Ray's own while Ray has it, so that `except` and `isinstance` work in old programs.
Only the collectives are always ours, since importing Ray's loads torch. Both kinds compile.
"""

from typing import TYPE_CHECKING

from ray_asyncdag._ray.compiled_graph.names import find
from ray_asyncdag._ray.compiled_graph.own_nodes import allgather, allreduce, reducescatter
from ray_asyncdag._ray.compiled_graph.reading import (
    collective_of,
    describe_collective,
    is_rays_cpu_communicator,
    rays_method,
    registered_context,
    tensor_hint,
    with_tensor_transport,
)
from ray_asyncdag._ray.compiled_graph.restoring import restore_if_gone, tear_down_at_shutdown

if TYPE_CHECKING:
    # The signature of `ray.get` asks for this class.
    from ray.experimental.compiled_dag_ref import CompiledDAGRef

    from ray_asyncdag._ray.compiled_graph.own import (
        Communicator,
        CompiledDAGFuture,
        CPUCommunicator,
        DAGContext,
        RayCgraphCapacityExceeded,
        RayChannelError,
        RayChannelTimeoutError,
        ReduceOp,
        register_accelerator_context,
    )
else:
    __getattr__ = find
