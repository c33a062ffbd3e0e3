"""Functions that TensorFlow exchanges for one another at load time, such as Keras 2's generic and cuDNN LSTM.

Functions with the same `api_implements` form a family. Grappler points each call at the member that prefers the
call's device. It does so separately for a forward and a backward call, although members save different tensors.
"""

from __future__ import annotations

from collections import defaultdict

from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Graph, Node
from mprewrite.ir.model import Model

FAMILY = "api_implements"
DEVICE = "api_preferred_device"
_FORWARD_NAME, _BACKWARD_NAME = _PARTNERS = ("forward_function_name", "backward_function_name")
SWAP_ATTRS = (FAMILY, DEVICE, *_PARTNERS)


def _text(graph: Graph, attr: str) -> bytes:
    return graph.function.attr[attr].s if graph.function is not None and attr in graph.function.attr else b""


def is_swappable(graph: Graph) -> bool:
    return bool(_text(graph, FAMILY))


def prefers_gpu(graph: Graph) -> bool:
    return _text(graph, DEVICE) == b"GPU"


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


def matching_parameters(family: list[Graph]) -> list[tuple[Node, ...]] | None:
    """Return the groups of arguments and results that must share a dtype for every swap to fit.

    Members take and return alike, and a gradient matches its tensor. What a forward member saves, after its ordinary
    results, goes to the backward member for the same device. Return None if the family is not laid out that way.
    """
    forward = [graph for graph in family if _text(graph, _BACKWARD_NAME)]
    backward = [graph for graph in family if _text(graph, _FORWARD_NAME)]
    plain = [graph for graph in family if graph not in (*forward, *backward)]
    if not plain:
        return None
    taken, returned = plain[0].arguments, plain[0].results
    gradient_count = len(_floats(returned))
    alike = [
        [graph.arguments for graph in (*plain, *forward)],
        [*(graph.results for graph in plain), *(graph.results[: len(returned)] for graph in forward)],
        [_floats(taken), *(graph.results for graph in backward)],
        [_floats(returned), *(graph.arguments[:gradient_count] for graph in backward)],
    ]
    for device in dict.fromkeys(_text(graph, DEVICE) for graph in (*forward, *backward)):
        saved = [graph.results[len(returned) :] for graph in forward if _text(graph, DEVICE) == device]
        alike.append(saved + [g.arguments[gradient_count:] for g in backward if _text(g, DEVICE) == device])
    if any(len({tuple(node.type_of("T") for node in each) for each in lists}) > 1 for lists in alike):
        return None
    return [group for lists in alike for group in zip(*lists, strict=True)]


def _floats(parameters: list[Node]) -> list[Node]:
    return [node for node in parameters if node.type_of("T") in FLOATS]
