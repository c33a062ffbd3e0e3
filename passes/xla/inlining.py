"""Put the clusters that an earlier rewrite compiled back in their graphs."""

from __future__ import annotations

from mprewrite.analysis.compiled import CLUSTER_ATTR, STAND_IN_ATTR
from mprewrite.edit.inlining import copy_body, remove_uncalled, replace_node
from mprewrite.ir.calls import callees
from mprewrite.ir.graph import ARGUMENT, Graph, Node, Program, Value
from mprewrite.passes.xla.captured import following_captures


def inline_clusters(program: Program) -> bool:
    """Replace each call of a cluster by its nodes. Return whether there was one."""
    inlined: dict[Graph, None] = {}
    if not _cluster_calls(program):
        return False
    with following_captures(program):
        for call in _cluster_calls(program):
            inlined[callees(call)[0]] = None
            _inline(call)
        remove_uncalled(program, inlined)
    return True


def _cluster_calls(program: Program) -> list[Node]:
    return [node for graph in program.graphs() for node in graph if CLUSTER_ATTR in node.proto.attr and callees(node)]


def _inline(call: Node) -> None:
    (function,), graph = callees(call), call.graph
    known = {node.output: outer for node in function if (outer := _same_constant(node, graph))}
    copies, results = copy_body(call, known)
    for node, copy in copies.items():
        copy.proto.device = call.device
        if node.op != "Const" and all(value.node.op in (ARGUMENT, "Const") for value in node.inputs):
            copy.add_control(*call.controls)
    replace_node(call, results, [*(value.node for value in results), *(copies[node] for node in function.effects)])
    for node, copy in copies.items():
        if (stand_in := graph.nodes.get(node.name)) and STAND_IN_ATTR in stand_in.proto.attr:
            replace_node(stand_in, copy.outputs, [copy])
            graph.rename(copy, node.name)
            copy.is_public = stand_in.is_public
    graph.removed_names -= graph.nodes.keys()


def _same_constant(node: Node, graph: Graph) -> Value | None:
    """Return the constant in `graph` of which the node is a copy, if there is one."""
    outer = graph.nodes.get(node.name)
    return outer.output if outer and node.op == outer.op == "Const" and node.constant == outer.constant else None
