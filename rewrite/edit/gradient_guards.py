"""Mark and remove gradient guards: the ops that scale or check a gradient taken through a float16 result.

Reading a model removes them, so no analysis or pass meets one. They are added afresh when a result is finished.
"""

from __future__ import annotations

from mprewrite.edit.builder import Builder
from mprewrite.edit.variables.object_graph import remove_where
from mprewrite.ir.calls import callees, reachable_functions, referenced_functions
from mprewrite.ir.captures import GRADIENT_ATTR
from mprewrite.ir.graph import SCOPE, Graph, Node, Program, Value
from mprewrite.ir.model import Model
from mprewrite.ir.variable_collections import TRAINABLE, parse_definition, variable_collections, variable_definitions
from mprewrite.ops import CALLS

GUARD_SCOPE = f"{SCOPE}/gradient_guard"
GUARD_ATTR = "_mprewrite_guard"  # On each op of a guard. It survives loading and saving again, which names may not.
RULE_ATTR = "_mprewrite_gradient_rule"  # On one op of each guard's gradient function.
# TensorFlow's error for a missing gradient shows nothing of ours but the op's name.
_REFUSAL = "gradients_need_mprewrite.function_or_the_original_model"


def as_guard(node: Node, gradient: str = "") -> Node:
    """Mark the node as part of a guard. `gradient` names the function that TensorFlow differentiates it with."""
    node.proto.attr[GUARD_ATTR].b = True
    if gradient:
        node.proto.attr[GRADIENT_ATTR].s = gradient.encode()
    return node


def without_gradient(value: Value, beside: Node) -> Value:
    """Return a copy of the tensor through which any gradient raises, as a guard that is named after `beside`."""
    copy = Builder.beside(beside).node("Identity", value, name=f"{beside.name}/{_REFUSAL}")
    return as_guard(copy, _REFUSAL).output


def remove_guards(model: Model) -> None:
    """Remove the guards, their gradient functions, and the calls of those in a backward pass that was traced later."""
    for program in model.programs:
        gradient_functions = {
            graph: None for graph in program.functions.values() if any(RULE_ATTR in node.proto.attr for node in graph)
        }
        names: set[str] = set()
        for graph in program.graphs():
            guards = [node for node in graph if _is_guard(node, gradient_functions)]
            names.update(node.attr(GRADIENT_ATTR).s.decode() for node in guards)
            _bypass(graph, guards)
            model.is_guarded |= bool(guards)
            if guards and not program.meta.HasField("object_graph_def"):
                set_watched(program, True)
        if gradient_functions:
            _remove_gradient_functions(program, names, gradient_functions)


def _is_guard(node: Node, gradient_functions: dict[Graph, None]) -> bool:
    calls_one = node.op in CALLS and not gradient_functions.keys().isdisjoint(callees(node))
    return calls_one or GUARD_ATTR in node.proto.attr


def _bypass(graph: Graph, guards: list[Node]) -> None:
    """Make the guards' readers read the guards' inputs, and remove the guards that are then unused."""
    for node in guards:
        for output, given in zip(node.outputs, node.inputs if node.op != "Shape" else (), strict=False):
            output.replace_uses(given)
    while idle := [node for node in guards if node.name in graph.nodes and not any(v.uses for v in node.outputs)]:
        graph.remove(idle)


def _remove_gradient_functions(program: Program, names: set[str], gradient_functions: dict[Graph, None]) -> None:
    registered = program.meta.graph_def.library.registered_gradients
    wrappers = [program.functions.get(each.gradient_func) for each in registered if each.registered_op_type in names]
    remove_where(registered, lambda each: each.registered_op_type in names)
    removable = reachable_functions([*gradient_functions, *filter(None, wrappers)])
    others = (graph for graph in program.graphs() if graph not in removable)
    needed = reachable_functions(
        function for graph in others for node in graph for function in referenced_functions(node)
    )
    for graph in removable.keys() - needed.keys():
        del program.functions[graph.name]
        if graph.name in program.meta.object_graph_def.concrete_functions:
            del program.meta.object_graph_def.concrete_functions[graph.name]


def set_watched(program: Program, is_watched: bool) -> None:
    """Set whether a tape automatically watches a TF1 model's trainable resource variables, once they are loaded."""
    trainable = {definition.variable_name for definition in variable_definitions(program, TRAINABLE)}
    for _, items in variable_collections(program):
        for i, definition in enumerate(map(parse_definition, items)):
            if definition.is_resource and (definition.trainable or definition.variable_name in trainable):
                definition.trainable = is_watched and definition.variable_name in trainable
                items[i] = definition.SerializeToString()
