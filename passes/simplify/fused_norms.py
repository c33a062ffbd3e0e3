"""Spelling a layer norm as Keras 2 does: a batch norm in which each row is a channel.

cuDNN computes that in one kernel. oneDNN makes one kernel of it together with the gain and the offset.
"""

from __future__ import annotations

import numpy as np

from mprewrite import ops
from mprewrite.analysis.compiled import compiled_functions
from mprewrite.analysis.marks import NORM_PART_ATTR
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.idioms.norms import Norm, Product, norms_at
from mprewrite.idioms.view import Kind
from mprewrite.ir.dtypes import FLOAT32, INT32
from mprewrite.ir.graph import Shape, Value
from mprewrite.passes.simplify.biases import as_vector, is_per_feature
from mprewrite.passes.simplify.dense import as_rows, with_leading_axes
from mprewrite.passes.simplify.editor import Editor
from mprewrite.passes.simplify.known import Known
from mprewrite.passes.simplify.view import TensorFlowView

_NARROWEST = 8


def fuse_layer_norms(editor: Editor, known: Known) -> None:
    """Respell each norm over the last axis.

    Before: d * rsqrt(mean(square(d)) + epsilon) * gain + offset, where d = x - mean(x)
    After:  Reshape(FusedBatchNorm(Reshape(x, [1, rows, width, 1]), ones, zeros)) * gain + offset
    """
    is_for_cpu = editor.context.recipe.target.device == "cpu"
    if not is_for_cpu and any("Conv" in node.op and node.op in ops.MATMULS for node in editor.flow.live_nodes):
        return  # Among half convolutions, Grappler would transpose the batch norm's data on a GPU.
    view, compiled = TensorFlowView(editor, known), compiled_functions(editor.model.nodes())
    for root in (step for step in view.steps(Kind.POWER) if step.result.node.graph not in compiled):
        if norms := [norm for norm in norms_at(view, root) if _is_layer_norm(norm, editor)]:
            longest = max(norms, key=lambda norm: len(norm.inner))
            editor.replace(longest.end, _fused(longest, editor, is_for_cpu))


def _is_layer_norm(norm: Norm[Value], editor: Editor) -> bool:
    shape = editor.shapes.of(norm.x)
    if not (norm.is_centered and norm.axes == (-1,) and shape and shape[-1] >= _NARROWEST) or norm.x.port.is_ref:
        return False

    def is_vector(product: Product[Value]) -> bool:
        tensors = [tensor for tensor, power in product.factors if power == 1 and not tensor.port.is_ref]
        is_one_tensor = product.number == 1 and len(tensors) == len(product.factors) == 1
        return is_one_tensor and is_per_feature(tensors[0], norm.x, editor.shapes)

    has_gain = norm.gain != (Product(1, ()),)
    return all(len(each) <= 1 and all(map(is_vector, each)) for each in (norm.gain if has_gain else (), norm.offset))


def _fused(norm: Norm[Value], editor: Editor, is_for_cpu: bool) -> Value:
    builder, shape = Builder.beside(norm.end.node), editor.shapes.of(norm.x) or ()
    width = shape[-1]
    rows = as_rows(builder, norm.x, width)  # oneDNN takes no more than three axes.
    value = as_rows(builder, _normalized(builder, rows, width, norm.epsilon, is_for_cpu), width)
    parts = [value.node]
    for op, products, neutral in (("Mul", norm.gain, 1), ("AddV2", norm.offset, 0)):
        if products and products[0].factors:
            vector = as_vector(products[0].factors[0][0], editor.shapes)
        elif is_for_cpu:
            vector = builder.constant(np.full(width, neutral), FLOAT32)
        else:
            continue
        value = state_shape(builder.value(op, value, vector), (-1, width))
        parts.append(value.node)
    for node in parts if is_for_cpu else ():
        editor.mark(node, NORM_PART_ATTR)
    return with_leading_axes(builder, value, (width,), norm.x, shape)


def _normalized(builder: Builder, rows: Value, width: int, epsilon: float, is_for_cpu: bool) -> Value:
    shape: Shape = (1, -1, width, 1)
    channels = state_shape(builder.value("Reshape", rows, builder.constant(shape, INT32)), shape)
    bounds = (builder.constant([number], INT32) for number in (0, 1, 1))
    count = builder.value("StridedSlice", builder.value("Shape", rows), *bounds)
    numbers = (builder.constant(number, FLOAT32) for number in (1, 0))
    # oneDNN takes whatever product and sum follow a Fill's norm for vectors, which only the CPU's spelling ensures.
    ones, zeros = (
        builder.value("Fill", count, number) if is_for_cpu else builder.value("BroadcastTo", number, count)
        for number in numbers
    )
    unused = builder.constant([], FLOAT32)
    settings = {"epsilon": epsilon, "data_format": "NCHW", "is_training": True}
    return builder.value("FusedBatchNormV3", channels, ones, zeros, unused, unused, **settings)
