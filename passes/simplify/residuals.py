"""Spelling a residual sum as oneDNN makes it a part of the convolution before it, with the activation after it."""

from __future__ import annotations

from functools import cache

from mprewrite.analysis.dimensions import Dimensions
from mprewrite.ir.graph import Value
from mprewrite.passes.simplify.editor import ADDS, Editor


def fuse_residual_sums(editor: Editor) -> None:
    """Add with AddN, wherever the two operands surely have one shape: AddN does not broadcast.

    Before: Relu(AddV2(BiasAdd(Conv2D(x, w), b), shortcut))
    After:  Relu(AddN(BiasAdd(Conv2D(x, w), b), shortcut))
    """
    fed = editor.model.fed_values()
    dimensions = cache(lambda graph: Dimensions(graph, editor.shapes, fed))
    for add in editor.nodes(ADDS):
        if any(_ends_convolution(value, editor) for value in add.inputs) and not any(v.port.is_ref for v in add.inputs):
            first, second = map(dimensions(add.graph).of, add.inputs)
            if first is not None and first == second:
                add.proto.attr["N"].i = 2
                editor.change_op(add, "AddN", add.inputs, keep=("T", "N"))


def _ends_convolution(value: Value, editor: Editor) -> bool:
    bias = editor.producer(value, "BiasAdd")
    return bool(bias and editor.sole_reader(bias.output) and editor.producer(bias.inputs[0], "Conv2D"))
