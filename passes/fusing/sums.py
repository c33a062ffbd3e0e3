"""Dropping the sums that a backward pass takes in case an operand was broadcast, where it never is.

Such a sum costs nothing in float32. But sums stay float32, so in a half backward pass it would cost two casts.
"""

from __future__ import annotations

import math
from functools import cache

from mprewrite.analysis.dimensions import Dimension, Dimensions
from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.ir.graph import Graph, Node, Value
from mprewrite.passes.simplify.editor import Editor


def drop_idle_sums(editor: Editor) -> None:
    """Bypass each sum that adds nothing up.

    Before: Reshape(Sum(gradient, axes), shape)
    After:  Reshape(gradient, shape)
    """
    fed = set(editor.model.fed_values())

    @cache
    def dimensions(graph: Graph) -> Dimensions:
        return Dimensions(graph, editor.shapes, fed)

    def sizes_in(shape: Value) -> tuple[Dimension, ...] | None:
        if (stated := editor.shapes.integers(shape)) is not None:
            return tuple(stated.tolist())
        node = shape.node
        return dimensions(node.graph).of(node.inputs[shape.index]) if node.op in ("Shape", "ShapeN") else None

    def is_idle(total: Node, reshape: Node) -> bool:
        before, after = map(editor.shapes.of, (total.inputs[0], reshape.output))
        if before is not None and after is not None and -1 not in (*before, *after):
            return math.prod(before) == math.prod(after)
        axes = total.inputs[1]
        if axes.node.op != "BroadcastGradientArgs":
            return False
        own, other = (sizes_in(axes.node.inputs[position]) for position in (axes.index, 1 - axes.index))
        if own is None or other is None:
            return False
        padded = (1,) * (len(other) - len(own)) + own
        pairs = zip(padded[::-1], other[::-1], strict=False)
        return all(size in (1, mine) or (isinstance(mine, int) and mine > 1) for mine, size in pairs)

    readers = ((each, use.node) for each in filter(looks_backward, editor.nodes({"Sum"})) for use in each.output.uses)
    idle = [(total, reader) for total, reader in readers if reader.op == "Reshape" and is_idle(total, reader)]
    for total, reshape in idle:
        editor.set_input(reshape, 0, total.inputs[0])
