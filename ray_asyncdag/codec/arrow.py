"""Sends Arrow tables in Arrow's own stream format. Ray's reducer walks each column in Python."""

import sys
from collections.abc import Callable
from typing import Any

from ray_asyncdag._ray import serialization

# The stream is up to two more copies, which for a larger table cost more than the walk.
_LARGEST_BYTES = 4 << 20


def reducers() -> dict[type, Callable[[Any], Any]]:
    """Ray has imported pyarrow by now, if it is installed."""
    kind: Any = getattr(sys.modules.get("pyarrow"), "Table", None)
    return {kind: _reduce} if kind else {}


def _reduce(table: Any) -> Any:
    reducer = serialization.RAY_REDUCERS.get(type(table))
    if not serialization.is_rays_arrow_reducer(reducer) or not _suits_a_stream(table):
        return reducer(table) if reducer else table.__reduce__()
    import pyarrow

    def written_to(sink: Any) -> Any:
        with pyarrow.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return sink

    stream = pyarrow.allocate_buffer(written_to(pyarrow.MockOutputStream()).size())
    written_to(pyarrow.FixedSizeBufferWriter(stream))
    return _read, (stream,)


def _suits_a_stream(table: Any) -> bool:
    return (
        table.get_total_buffer_size() <= _LARGEST_BYTES
        # Before version 21, Arrow aligns a stream's buffers to only 8 bytes.
        and hasattr(sys.modules["pyarrow"].ipc, "Alignment")
        # A stream loses an extension type that the reader has not imported yet.
        and b"ARROW:extension:name" not in table.schema.serialize().to_pybytes()
        # Its format has no dictionaries of dictionaries.
        and not any("values=dictionary<" in str(kind) for kind in table.schema.types)
    )


def _read(stream: Any) -> Any:
    import pyarrow

    options = pyarrow.ipc.IpcReadOptions(ensure_alignment=pyarrow.ipc.Alignment.At64Byte)
    return pyarrow.ipc.open_stream(stream, options=options).read_all()
