"""Sorts a graph's vertices into layers."""

import graphlib
from collections.abc import Collection, Mapping


def depths[VertexT](sources: Mapping[VertexT, Collection[VertexT]]) -> dict[VertexT, int]:
    """The length of the longest path to each, with sources first. Raises graphlib.CycleError."""
    found: dict[VertexT, int] = {}
    for vertex in graphlib.TopologicalSorter(sources).static_order():
        found[vertex] = 1 + max((found[source] for source in sources[vertex]), default=-1)
    return found
