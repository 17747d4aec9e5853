"""A fast drop-in engine for Ray Compiled Graph programs. __init__.pyi lists the public names."""

import lazy_loader

from ray_asyncdag._ray import compiled_graph as _compiled_graph

_compiled_graph.restore_if_gone()

# Names load on first use. An actor that only serves a graph needs neither the driver's half nor
# ray.dag, and importing them would double the time of its first compile.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
