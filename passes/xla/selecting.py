"""Choose the clusters to compile: in each graph that users call, and in what that calls from outside its clusters."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass

from mprewrite.analysis.analyses import Analyses
from mprewrite.analysis.endpoints import find_endpoints
from mprewrite.analysis.flow import executed, is_composite
from mprewrite.analysis.implementations import is_swappable
from mprewrite.analysis.work import computes, is_heavy
from mprewrite.edit.gradient_guards import remove_guards
from mprewrite.ir.calls import callees, reachable_functions
from mprewrite.ir.captures import GRADIENT_ATTR
from mprewrite.ir.cloning import clone_model
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Graph, Node, Program
from mprewrite.passes.xla.clusters import find_clusters
from mprewrite.passes.xla.kernels import KERNELS
from mprewrite.passes.xla.obstacles import Obstacles

_FEWEST_FUSED = 2


@dataclass
class Selection:
    """One graph's clusters, with the nodes that a call of it may run, and the top-level ones that users ask for."""

    graph: Graph
    served: dict[Node, None]
    ends: dict[Node, None]
    clusters: list[list[Node]]


def select(analyses: Analyses, program: Program, obstacles: Obstacles, barred: Container[Graph]) -> Iterator[Selection]:
    """Yield the selection for each graph that runs uncompiled, other than the `barred` ones."""
    graphs = [graph for graph in program.graphs() if analyses.flow.is_public(graph) or is_swappable(graph)]
    if program.meta.HasField("object_graph_def"):  # Its top level only calls its signatures.
        graphs.remove(program.main)
    seen, captured = set(graphs), set(program.captured_nodes())
    for graph in graphs:  # It grows.
        if graph in barred or is_composite(graph):
            continue
        served, ends = _at_top_level(analyses, program) if graph.is_top_level else (_in_function(graph, captured), {})
        found = find_clusters(graph, served, lambda node: not obstacles.of(node), ends)
        clusters = [cluster for cluster in found if _is_worth_a_call(cluster, obstacles)]
        yield Selection(graph, served, ends, clusters)
        members = {node for cluster in clusters for node in cluster}
        called = dict.fromkeys(f for node in served if node not in members for f in callees(node) if f not in seen)
        graphs += called
        seen.update(called)


def with_called(cluster: list[Node]) -> list[Node]:
    """Return the cluster's nodes, and those of the functions that it calls."""
    called = reachable_functions(function for node in cluster for function in callees(node))
    return [*cluster, *(node for function in called for node in function)]


def _in_function(graph: Graph, captured: Container[Node]) -> dict[Node, None]:
    """Return the nodes that a call may run, or that a saved gradient relies on."""
    kept = (node for node in graph if node.is_stateful or GRADIENT_ATTR in node.proto.attr or node in captured)
    needed = executed([*graph.arguments, *graph.results, *graph.effects, *kept])
    return {node: None for node in needed if node.graph is graph}


def _at_top_level(analyses: Analyses, program: Program) -> tuple[dict[Node, None], dict[Node, None]]:
    """Return the nodes that the endpoints run, and those that they fetch."""
    unguarded = clone_model(analyses.model)  # A guard would hide a loose end, or pass for one.
    remove_guards(unguarded)
    index = analyses.model.programs.index(program)
    own = [each for each in find_endpoints(Analyses(unguarded).training, None) if each.program == index]
    names = (name.partition(":")[0] for endpoint in own for name in (*endpoint.outputs.values(), *endpoint.targets))
    served = {node: None for endpoint in own for node in endpoint.nodes(program) if node.graph is program.main}
    return served, {program.main.nodes[name]: None for name in names}


def _is_worth_a_call(cluster: list[Node], obstacles: Obstacles) -> bool:
    """Return whether the cluster multiplies matrices or has ops to fuse. A lone call is compiled from within."""
    busy = [node for node in cluster if node.op != "Identity"]
    if len(busy) == 1 and callees(busy[0]):
        return False
    on_data = (node for node in with_called(cluster) if node.outputs and node.output in obstacles.variation.elements)
    arithmetic = [node for node in on_data if computes(node) and node.output.dtype in FLOATS and node.op in KERNELS]
    return any(map(is_heavy, arithmetic)) or len(arithmetic) >= _FEWEST_FUSED
