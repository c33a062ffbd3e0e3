"""Divide a graph's compilable nodes into as few clusters as can each become one call.

Working back from the graph's ends, a node's *depth* counts the times that a path from it leaves a cluster. Nodes of one
depth may share a call, since no path leads from one of them through another node and back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import reduce
from graphlib import TopologicalSorter
from operator import or_

from mprewrite import ops
from mprewrite.ir.frames import Frames, Loop, loops
from mprewrite.ir.graph import Graph, Node

Edges = dict[Node, list[Node]]


def find_clusters(
    graph: Graph, nodes: Collection[Node], is_compilable: Callable[[Node], bool], ends: Collection[Node] = ()
) -> list[list[Node]]:
    """Return the clusters among `nodes`, each with its producers first.

    `ends` are the top-level nodes that users ask for. A session runs only what it is asked for, so a cluster's members
    must serve the same ends, and need the same inputs.
    """
    frames = Frames(graph)
    before = _predecessors(nodes, frames)
    order = list(TopologicalSorter(before).static_order())
    after: Edges = defaultdict(list)
    for node in order:
        for earlier in before[node]:
            after[earlier].append(node)
    served = _reached(reversed(order), after, ends)
    needed = _reached(order, before, list(filter(_is_source, order)) if graph.is_top_level else ())
    depths: dict[Node, int] = {}
    kinds: dict[Node, Hashable] = {}  # Nodes of different kinds share no cluster.
    places = {node: (frames.of_node(node), node.device) for node in order}
    for node in reversed(order):
        readers = after[node]
        if is_compilable(node) and (node.op != "Identity" or any(reader in kinds for reader in readers)):
            theirs = {(kinds.get(reader), places[reader]) for reader in readers}
            kind, place = theirs.pop() if len(theirs) == 1 and node not in ends else (None, None)
            # What only one cluster reads, such as a mask or a scaled weight, may need fewer inputs than that does.
            kinds[node] = kind if kind and place == places[node] else (places[node], served[node], needed[node])
        depths[node] = max(
            (depths[reader] + (node in kinds and kinds[node] != kinds.get(reader)) for reader in readers),
            default=int(node in kinds),
        )
    clusters: dict[Hashable, list[Node]] = defaultdict(list)
    for node in filter(kinds.__contains__, order):
        clusters[depths[node], kinds[node]].append(node)
    return list(clusters.values())


def _predecessors(nodes: Collection[Node], frames: Frames) -> Edges:
    """Return what each node waits for. A v1 loop's back edges lead to its exits, so that there is no cycle."""
    before = {
        node: [other for other in node.predecessors() if other in nodes and other.op not in ops.NEXT_ITERATIONS]
        for node in nodes
    }
    back_edges: dict[tuple[Loop, ...], list[Node]] = defaultdict(list)
    for node in (node for node in nodes if node.op in ops.NEXT_ITERATIONS):
        back_edges[tuple(loops(frames.of_node(node)))].append(node)
    for node in (node for node in nodes if node.op in ops.EXITS):
        before[node] += back_edges[tuple(loops(frames.of_value(node.inputs[0])))]
    return before


def _reached(order: Iterable[Node], edges: Edges, marked: Collection[Node]) -> dict[Node, int]:
    """Return for each node the marked nodes that its edges lead to, as a set of bits."""
    bits = {node: 1 << i for i, node in enumerate(marked)}
    found: dict[Node, int] = {}
    for node in order:
        found[node] = reduce(or_, (found[other] for other in edges[node]), bits.get(node, 0))
    return found


def _is_source(node: Node) -> bool:
    """Return whether the node has to be fed, or does something that only those who ask for it expect."""
    has_effect = node.is_stateful and node.op not in ops.VARIABLES | ops.RESOURCE_READS
    return has_effect or node.op in ops.PLACEHOLDERS
