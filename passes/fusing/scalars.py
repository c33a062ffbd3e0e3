"""Computing an optimizer's scalars once, where its code computes them again for each weight."""

from __future__ import annotations

from mprewrite.ir.graph import Node, Value
from mprewrite.ops.families import PRECOMPUTABLE
from mprewrite.passes.fusing.update_formulas import READ
from mprewrite.passes.simplify.editor import Editor

_DEEPEST = 24


class SharedScalars:
    """Finds equal scalars in one function. TensorFlow does not, since each starts from a read of its own."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._first: dict[object, Value] = {}
        self._known: dict[Value, Value] = {}

    def first_like(self, value: Value) -> Value:
        """Return the first scalar asked for that is computed in the same way. Discard this one if it is new."""
        first = self._find(value, _DEEPEST)
        if first is not value and value.node.is_added and not value.uses:
            self._editor.discard([value.node])
        return first

    def _find(self, value: Value, depth: int) -> Value:
        node = value.node
        is_pure = node.op in PRECOMPUTABLE or node.op in (READ, "Const")
        if not (depth and is_pure and self._editor.shapes.of(value) == ()):
            return value
        if value not in self._known:
            operands = tuple(self._find(each, depth - 1) for each in node.inputs)
            attrs = tuple(attr.SerializeToString() for attr in node.defined_attrs().values())
            # Reads see the same value if they follow the same write.
            key = node.op, node.device, value.index, operands, attrs, frozenset(node.controls)
            if key not in self._first or not _is_in_graph(self._first[key].node):
                self._first[key] = value
            self._known[value] = self._first[key]
        return self._known[value] if _is_in_graph(self._known[value].node) else value


def _is_in_graph(node: Node) -> bool:
    return node.graph.nodes.get(node.name) is node
