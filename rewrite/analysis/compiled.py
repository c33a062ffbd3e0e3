"""Which functions XLA compiles."""

from __future__ import annotations

from collections.abc import Iterable

from mprewrite.ir.calls import reachable_functions, referenced_functions
from mprewrite.ir.graph import XLA_ATTR, Graph, Node

CLUSTER_ATTR = "_mprewrite_compiled"  # On a call that --xla added. It survives loading and saving again.
STAND_IN_ATTR = "_mprewrite_uncompiled"  # On a top-level node whose work such a call does. It keeps its name fetchable.


def is_marked_for_xla(graph: Graph) -> bool:
    function = graph.function
    return function is not None and XLA_ATTR in function.attr and bool(function.attr[XLA_ATTR].b)


def compiled_entries(nodes: Iterable[Node]) -> dict[Graph, None]:
    """Return the functions that are marked for XLA and hold one of the nodes, or that a marked node calls."""
    found: dict[Graph, None] = {}
    for node in nodes:
        if is_marked_for_xla(node.graph):
            found[node.graph] = None
        if node.attr(XLA_ATTR).b:
            found |= dict.fromkeys(referenced_functions(node))
    return found


def compiled_functions(nodes: Iterable[Node]) -> dict[Graph, None]:
    """Return those functions, and all that they call."""
    return reachable_functions(compiled_entries(nodes))
