"""Putting a function's nodes in the place of a call to it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mprewrite.edit.functions import always_run, copy_nodes
from mprewrite.ir.calls import callees, referenced_functions
from mprewrite.ir.graph import Graph, Node, Program, Value


def copy_body(call: Node, known: Mapping[Value, Value]) -> tuple[dict[Node, Node], list[Value]]:
    """Copy the called function into the caller, but for the `known` tensors. Return the copies and its results."""
    (function,), graph = callees(call), call.graph
    values = {argument.output: value for argument, value in zip(function.arguments, call.inputs, strict=True)}
    values |= known
    body = [node for node in function.nodes.values() if not (node.outputs and node.output in values)]
    copies = copy_nodes(body, graph, values)
    for node, copy in copies.items():
        copy.proto.device = node.device or call.device
    for node in function.effects if call in graph.effects else ():
        always_run(copies[node])
    return copies, [values[result.inputs[0]] for result in function.results]


def replace_node(node: Node, outputs: list[Value], awaited: list[Node]) -> None:
    """Remove a node. Its readers get these outputs, and what waited for it waits for these nodes."""
    for old, new in zip(node.outputs, outputs, strict=True):
        old.replace_uses(new)
    for user in node.control_users:
        user.add_control(*awaited)
    node.graph.remove([node])


def remove_uncalled(program: Program, functions: Iterable[Graph]) -> None:
    """Remove those of the functions that no op and no saved object names any longer."""
    saved = program.meta.object_graph_def.concrete_functions
    unused = {function for function in functions if function.name not in saved}
    while True:
        callers = (graph for graph in program.graphs() if graph not in unused)
        named = {function for graph in callers for node in graph for function in referenced_functions(node)}
        if named.isdisjoint(unused):
            break
        unused -= named
    for function in unused:
        del program.functions[function.name]
