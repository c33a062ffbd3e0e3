"""Put the clusters that an earlier rewrite compiled back in their graphs."""

from __future__ import annotations

from mprewrite.analysis.compiled import CLUSTER_ATTR, STAND_IN_ATTR
from mprewrite.edit.functions import always_run, copy_nodes
from mprewrite.ir.calls import callees, referenced_functions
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
        in_use = {function for graph in program.graphs() for node in graph for function in referenced_functions(node)}
        for function in inlined.keys() - in_use:
            del program.functions[function.name]
    return True


def _cluster_calls(program: Program) -> list[Node]:
    return [node for graph in program.graphs() for node in graph if CLUSTER_ATTR in node.proto.attr and callees(node)]


def _inline(call: Node) -> None:
    (function,), graph = callees(call), call.graph
    values = {argument.output: value for argument, value in zip(function.arguments, call.inputs, strict=True)}
    values |= {node.output: outer for node in function if (outer := _same_constant(node, graph))}
    body = [node for node in function.nodes.values() if not (node.outputs and node.output in values)]
    copies = copy_nodes(body, graph, values)
    for node, copy in copies.items():
        copy.proto.device = call.device
        if node.op != "Const" and all(value.node.op in (ARGUMENT, "Const") for value in node.inputs):
            copy.add_control(*call.controls)
    results = [values[result.inputs[0]] for result in function.results]
    last = [*(value.node for value in results), *(copies[node] for node in function.effects)]
    for node in function.effects if call in graph.effects else ():
        always_run(copies[node])
    _replace(call, results, last)
    for node, copy in copies.items():
        if (stand_in := graph.nodes.get(node.name)) and STAND_IN_ATTR in stand_in.proto.attr:
            _replace(stand_in, copy.outputs, [copy])
            graph.rename(copy, node.name)
            copy.is_public = stand_in.is_public
    graph.removed_names -= graph.nodes.keys()


def _same_constant(node: Node, graph: Graph) -> Value | None:
    """Return the constant in `graph` of which the node is a copy, if there is one."""
    outer = graph.nodes.get(node.name)
    return outer.output if outer and node.op == outer.op == "Const" and node.constant == outer.constant else None


def _replace(node: Node, outputs: list[Value], awaited: list[Node]) -> None:
    for old, new in zip(node.outputs, outputs, strict=True):
        old.replace_uses(new)
    for user in node.control_users:
        user.add_control(*awaited)
    node.graph.remove([node])
