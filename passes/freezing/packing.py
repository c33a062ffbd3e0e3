"""pack-weights: give a bias of zeros to each half matmul by a constant that has no bias, for a CPU.

Before:
    y = MatMul(x, w)

After:
    y = BiasAdd(MatMul(x, w), PlaceholderWithDefault(zeros))

oneDNN lays a weight out for its kernel on every run, unless the matmul is fused with a bias: then it does so once.
Only then does it fuse an activation, too. The placeholder keeps Grappler from dropping the zeros.

It leaves alone other targets, variables, and weights too small for the layout to matter.
"""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from mprewrite.analysis.constants import source_of, uniform_value
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.shapes import Shapes
from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import BFLOAT16
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.context import Context, named_pass

_FEWEST_ELEMENTS = 2**14


@named_pass("pack-weights")
def pack_weights(context: Context) -> bool:
    """Add the biases, and keep Grappler from dropping those that hold only zeros."""
    if "flat-matmuls" not in context.recipe.rewrites:
        return False
    flow, frames, shapes, edited = context.analyses.flow, cache(Frames), Shapes(context.model), False
    for matmul in flow.live_nodes:
        if matmul.op != "MatMul" or matmul.output.dtype != BFLOAT16 or matmul.attr("transpose_a").b:
            continue
        weight = matmul.inputs[1]
        if source_of(weight, flow).node.op == "Const" and not frames(matmul.graph).of_node(matmul):
            shape = shapes.of(weight) or (-1,)
            if min(shape) > 0 and math.prod(shape) >= _FEWEST_ELEMENTS:
                edited |= _give_bias(matmul, shape[0 if matmul.attr("transpose_b").b else 1], flow)
    return edited


def _give_bias(matmul: Node, features: int, flow: Flow) -> bool:
    adds = [use.node for use in matmul.output.uses if use.node.op == "BiasAdd" and use.position == 0]
    if adds and uniform_value(adds[0].inputs[1], flow) != 0:
        return False
    zeros = _hidden_zeros(Builder.beside(matmul), features)
    if adds:
        adds[0].set_input(1, zeros)
    else:
        total = Builder.beside(matmul).value("BiasAdd", matmul.output, zeros)
        matmul.output.replace_uses(total, lambda use: use.node is not total.node)
    return True


def _hidden_zeros(builder: Builder, count: int) -> Value:
    return builder.value("PlaceholderWithDefault", builder.constant(np.zeros(count), BFLOAT16), shape=(count,))
