"""Keep each saved custom gradient's link to the tensors that it captures, while nodes move between functions.

The object loader finds such a tensor by its function and name, and it must lie in the function of the gradient's op.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mprewrite.ir.captures import gradient_rule
from mprewrite.ir.graph import Node, Program, Value

_OBJECTS_ATTR = "_mprewrite_captured"  # The ids of the saved objects that an op's last inputs stand for, for a while.
_HOLDER_ATTR = "_mprewrite_holds"  # The ids of those that a node computes, and that no op's gradient needs any longer.


@contextmanager
def following_captures(program: Program) -> Iterator[set[Node]]:
    """Within this context an op has its gradient's captures as further inputs. On exit the links follow those inputs.

    Yield the nodes that must not move: those of a capture that several ops share.
    """
    objects, captures, pinned = program.meta.object_graph_def.nodes, _captures(program), set[Node]()
    for i, (value, users) in captures.items():
        if len(users) == 1 and users[0].graph is value.node.graph:
            users[0].add_input(value)
            users[0].proto.attr[_OBJECTS_ATTR].list.i.append(i)
        elif users:
            pinned.update([value.node, *users])
        elif value.node.op != "Const":  # A captured constant is only ever copied.
            value.node.proto.attr[_HOLDER_ATTR].list.i.append(i)
    yield pinned
    for node in (node for graph in program.functions.values() for node in graph):
        if ids := list(node.attr(_OBJECTS_ATTR).list.i):
            for i, value in zip(ids, node.inputs[-len(ids) :], strict=True):
                _link(objects[i].captured_tensor, value)
            node.set_inputs(node.inputs[: -len(ids)])
        for i in node.attr(_HOLDER_ATTR).list.i:
            _link(objects[i].captured_tensor, node.outputs[captures[i][0].index])
        node.drop_attr(_OBJECTS_ATTR)
        node.drop_attr(_HOLDER_ATTR)


def _link(captured: Any, value: Value) -> None:
    captured.concrete_function, captured.name = value.node.graph.name, value.name


def _captures(program: Program) -> dict[int, tuple[Value, list[Node]]]:
    """Return each captured tensor with the ops whose gradients capture it, by the id of its saved object."""
    objects, users = program.meta.object_graph_def, defaultdict(list)
    for node in (node for graph in program.functions.values() for node in graph):
        if (rule := gradient_rule(node)) and rule.name in objects.concrete_functions:
            for i in objects.concrete_functions[rule.name].bound_inputs:
                users[i].append(node)
    return {
        i: (value, users[i])
        for i, item in enumerate(objects.nodes)
        if (function := program.functions.get(item.captured_tensor.concrete_function))
        if (value := function.find(item.captured_tensor.name))
    }
