"""Functions that TensorFlow exchanges for one another at load time, such as Keras 2's generic and cuDNN LSTM.

Functions with the same `api_implements` form a family. Grappler points each call at the member that prefers the
call's device. It does so separately for a forward and a backward call, although members save different tensors.
"""

from __future__ import annotations

from collections import defaultdict

from mprewrite.ir.graph import Graph
from mprewrite.ir.model import Model

FAMILY = "api_implements"
_DEVICE = "api_preferred_device"
_PARTNERS = ("forward_function_name", "backward_function_name")
SWAP_ATTRS = (FAMILY, _DEVICE, *_PARTNERS)


def _text(graph: Graph, attr: str) -> bytes:
    return graph.function.attr[attr].s if graph.function is not None and attr in graph.function.attr else b""


def is_swappable(graph: Graph) -> bool:
    return bool(_text(graph, FAMILY))


def prefers_gpu(graph: Graph) -> bool:
    return _text(graph, _DEVICE) == b"GPU"


def families(model: Model) -> list[list[Graph]]:
    """Return the groups of functions that TensorFlow may swap for one another."""
    found: dict[object, list[Graph]] = defaultdict(list)
    for graph in filter(is_swappable, model.graphs()):
        found[graph.program, _text(graph, FAMILY)].append(graph)
    return list(found.values())


def alternatives(model: Model) -> dict[Graph, list[Graph]]:
    """For each swappable function, the others that may run in its place."""

    def role(graph: Graph) -> list[bool]:
        return [bool(_text(graph, attr)) for attr in _PARTNERS]

    return {
        graph: [other for other in family if other is not graph and role(other) == role(graph)]
        for family in families(model)
        for graph in family
    }
