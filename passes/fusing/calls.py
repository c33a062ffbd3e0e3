"""Bringing a layer and its backward pass into one graph, where a tape has recorded the call of a function.

TensorFlow makes two functions of such a one: a forward function that returns its inner tensors too, and a backward
function that takes them. That is how a loaded model is fine-tuned, for example.
"""

from __future__ import annotations

from collections.abc import Container

from mprewrite import ops
from mprewrite.analysis.compiled import is_marked_for_xla
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.edit.builder import Builder
from mprewrite.edit.inlining import copy_body, remove_uncalled, replace_node
from mprewrite.ir.calls import callees
from mprewrite.ir.captures import GRADIENT_ATTR
from mprewrite.ir.graph import XLA_ATTR, Graph, Node
from mprewrite.passes.fusing.editor import StepEditor
from mprewrite.passes.fusing.layers import layers_in


def inline_recorded_calls(editor: StepEditor) -> bool:
    """Inline each forward call that runs a layer, with its backward calls. Return whether there was one."""
    flow, plain = editor.flow, {graph for graph in editor.graphs if _may_inline(graph, editor)}
    backward = flow.with_callers({node.graph for node in flow.live_nodes if looks_backward(node)})
    forward = [graph for graph in plain if graph not in backward]
    if not any(site.graph in backward for graph in forward for site in flow.sites.get(graph, [])):
        return False
    layered = flow.with_callers({forms[0].inner[0].node.graph for forms in layers_in(editor, forward)})
    inlined: dict[Graph, None] = {}
    for graph in (graph for graph in backward if graph in editor.graphs and not graph.is_top_level):
        while calls := _recorded_pairs(graph, plain, layered.keys() - backward.keys(), backward):
            for call in calls:
                inlined[callees(call)[0]] = None
                _inline(call, editor)
    editor.finish()
    for program in editor.model.programs:
        remove_uncalled(program, (function for function in inlined if function.program is program))
    return bool(inlined)


def _may_inline(graph: Graph, editor: StepEditor) -> bool:
    if graph.is_top_level or is_marked_for_xla(graph):
        return False
    return not any(GRADIENT_ATTR in node.proto.attr or editor.is_named(node) for node in graph)


def _recorded_pairs(
    graph: Graph, plain: Container[Graph], forward: Container[Graph], backward: Container[Graph]
) -> dict[Node, None]:
    def calls(node: Node, functions: Container[Graph]) -> bool:
        is_plain = node.op in ops.CALLS - ops.BATCHING_CALLS and not node.attr(XLA_ATTR).b
        return is_plain and all(function in plain and function in functions for function in callees(node))

    found: dict[Node, None] = {}
    for call in (node for node in graph if calls(node, backward)):
        sources = [_before_copies(value.node) for value in call.inputs]
        if recorded := [source for source in sources if calls(source, forward)]:
            found |= dict.fromkeys([*recorded, call])
    return found


def _before_copies(node: Node) -> Node:
    while node.op == "Identity":
        node = node.inputs[0].node
    return node


def _inline(call: Node, editor: StepEditor) -> None:
    copies, results = copy_body(call, {})
    stateful = [copy for copy in copies.values() if copy.is_stateful or copy.op in ops.CALLERS]
    start, end = (Builder.beside(call).node("NoOp") for _ in range(2))
    start.add_control(*call.controls)
    for node in stateful:
        node.add_control(start)
    end.add_control(start, *stateful)
    editor.place_at([call])
    replace_node(call, results, [end])
