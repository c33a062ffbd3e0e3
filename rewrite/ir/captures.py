"""The tensors that saved functions capture. The object loader passes them by name, where no edge or call shows it."""

from __future__ import annotations

from typing import Any

from mprewrite.ir.graph import Graph, Node, Program, Value
from mprewrite.ir.model import Model

GRADIENT_ATTR = "_gradient_op_type"


def gradient_rules(model: Model) -> list[Graph]:
    """Return the saved custom gradients."""
    return [rule for program in model.programs for rule in _rules(program)]


def gradient_rule(node: Node) -> Graph | None:
    """Return the saved custom gradient that the node names, if there is one."""
    if GRADIENT_ATTR not in node.proto.attr:
        return None
    wanted = node.attr(GRADIENT_ATTR).s.decode(errors="replace")
    return next((rule for rule, name in _rules(node.graph.program).items() if name == wanted), None)


def captures(model: Model) -> dict[Node, Value]:
    """Return each argument that the object loader binds to a tensor, with that tensor.

    It is a top-level constant that was an eager tensor, or one that a custom gradient takes from its forward function.
    A gradient that no op names any longer is never called, and is left out.
    """
    found = {}
    for program in model.programs:
        objects, idle = program.meta.object_graph_def, _idle_rules(program)
        tensors = {i: value for i, item in enumerate(objects.nodes) if (value := _tensor(item, program))}
        for name, saved in sorted(objects.concrete_functions.items()) if tensors else ():
            if (function := program.functions.get(name)) and function not in idle:
                bound = zip(reversed(function.arguments), reversed(saved.bound_inputs), strict=False)
                found.update({argument: tensors[i] for argument, i in bound if i in tensors})
    return found


def _tensor(item: Any, program: Program) -> Value | None:
    if item.HasField("constant"):
        return program.main.find(item.constant.operation)
    function = program.functions.get(item.captured_tensor.concrete_function)
    return function.find(item.captured_tensor.name) if function else None


def _rules(program: Program) -> dict[Graph, str]:
    """Return each saved custom gradient, with the name by which ops refer to it."""
    return {
        program.functions[rule.gradient_func]: rule.registered_op_type
        for rule in program.meta.graph_def.library.registered_gradients
        if rule.gradient_func in program.functions
    }


def _idle_rules(program: Program) -> set[Graph]:
    rules = _rules(program)
    nodes = (node for graph in (program.graphs() if rules else ()) for node in graph)
    named = {node.attr(GRADIENT_ATTR).s for node in nodes if GRADIENT_ATTR in node.proto.attr}
    return {rule for rule, name in rules.items() if name.encode() not in named}
