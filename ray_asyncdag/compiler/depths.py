"""Sorts a graph's vertices into layers."""

import graphlib
from collections.abc import Collection, Mapping
from typing import TypeVar

_Vertex = TypeVar("_Vertex")


def depths(sources: Mapping[_Vertex, Collection[_Vertex]]) -> dict[_Vertex, int]:
    """The length of the longest path to each, with sources first. Raises graphlib.CycleError."""
    found: dict[_Vertex, int] = {}
    for vertex in graphlib.TopologicalSorter(sources).static_order():
        found[vertex] = 1 + max((found[source] for source in sources[vertex]), default=-1)
    return found
