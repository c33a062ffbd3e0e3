"""keep-fusions: give oneDNN's fused kernels the operands that they need, even those that change nothing.

Before:
    y = MatMul(x, w)
    z = FusedBatchNorm(...) * ones + zeros

After:
    y = BiasAdd(MatMul(x, w), PlaceholderWithDefault(zeros))
    z = FusedBatchNorm(...) * PlaceholderWithDefault(ones) + PlaceholderWithDefault(zeros)

oneDNN lays a constant weight out on every run, unless its matmul is fused with a bias: then it does so once. It fuses
an activation only behind a bias, and a layer norm only with a gain and an offset. Grappler would drop such operands
if it saw their values, and the placeholders hide them.

It leaves alone other targets, and weights that are variables or too small for their layout to matter.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np

from mprewrite.analysis.constants import source_of, uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.marks import NORM_PART_ATTR
from mprewrite.analysis.shapes import Shapes
from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import HALVES
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Node
from mprewrite.passes.context import Context, named_pass

_FEWEST_ELEMENTS = 2**14
_HIDING_ATTR = "_mprewrite_neutral"


@named_pass("reveal-operands")
def reveal_operands(context: Context) -> bool:
    """Take out the placeholders of an earlier rewrite, so that no pass takes them for inputs."""
    hiding = [node for node in context.model.nodes() if _HIDING_ATTR in node.proto.attr]
    for node in hiding:
        node.output.replace_uses(node.inputs[0])
        node.graph.remove([node])
    return bool(hiding)


@named_pass("keep-fusions")
def keep_fusions(context: Context) -> bool:
    """Add the missing biases, and hide the neutral operands."""
    if "flat-matmuls" not in context.recipe.rewrites:
        return False
    flow, frames, shapes, edited = context.analyses.flow, cache(Frames), Shapes(context.model), False
    for node in flow.live_nodes:
        if NORM_PART_ATTR in node.proto.attr and node.op != "Reshape":
            edited |= _hide_if_neutral(node, 1 if node.op == "Mul" else 0, flow, shapes)
        elif (features := _packed_features(node, flow, shapes)) and not frames(node.graph).of_node(node):
            adds = [use.node for use in node.output.uses if use.node.op == "BiasAdd" and use.position == 0]
            edited |= _hide_if_neutral(adds[0] if adds else _add_zeros(node, features), 0, flow, shapes)
    return edited


def _packed_features(node: Node, flow: Flow, shapes: Shapes) -> int:
    """Return the width of the result, if the node is a half matmul by a large constant, or else 0."""
    if node.op != "MatMul" or node.output.dtype not in HALVES or node.attr("transpose_a").b:
        return 0
    shape = shapes.of(node.inputs[1]) if source_of(node.inputs[1], flow).node.op == "Const" else None
    is_large = shape and min(shape) > 0 and math.prod(shape) >= _FEWEST_ELEMENTS
    return shape[0 if node.attr("transpose_b").b else 1] if shape and is_large else 0


def _add_zeros(matmul: Node, features: int) -> Node:
    builder = Builder.beside(matmul)
    total = builder.node("BiasAdd", matmul.output, builder.constant(np.zeros(features), matmul.output.dtype))
    matmul.output.replace_uses(total.output, lambda use: use.node is not total)
    return total


def _hide_if_neutral(node: Node, neutral: float, flow: Flow, shapes: Shapes) -> bool:
    operand = node.inputs[1]
    if uniform_value(operand, flow) != neutral:
        return False
    attrs: dict[str, Any] = {"shape": shapes.of(operand), _HIDING_ATTR: True}
    node.set_input(1, Builder.beside(node).value("PlaceholderWithDefault", operand, **attrs))
    return True
