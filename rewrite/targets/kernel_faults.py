"""Half kernels that a device lists, but that refuse some nodes, get them wrong, or add up in half."""

from __future__ import annotations

import math

from mprewrite.ir.data_formats import takes_channels_first
from mprewrite.ir.dtypes import BFLOAT16, FLOAT16, HalfFormat
from mprewrite.ir.einsums import equation_of
from mprewrite.ir.graph import Node, Shape
from mprewrite.ir.tensors import stated_shape

_LONGEST_FILTER = 512  # Up to here a depthwise window's sum stays within 1%, even with no term negative.
_LONGEST_SUM = {FLOAT16: _LONGEST_FILTER, BFLOAT16: 64}  # The same for any running sum in the format itself.
_LONGEST_EINSUM = {FLOAT16: 128, BFLOAT16: 16}  # Beyond this a matmul, which sums in float32, is worth its reshapes.
_MOST_OVERLAPS = 64
_MOST_SHARED_TOTALS = 8192  # With more channels, a GPU adds each element of a bias gradient to its total in half.


def gpu_fault(node: Node, half: HalfFormat) -> str | None:
    """Return what a GPU's kernel would do wrong if the node were half, if anything."""
    longest = _LONGEST_SUM[half.dtype]
    if node.op == "Einsum" and (equation := equation_of(node)).length(equation.summed_alone) > longest:
        return "sums a long axis of one operand"
    if node.op == "BiasAddGrad":
        is_wide = math.prod(node.output.shape or ()) > _MOST_SHARED_TOTALS
        return "sums each channel" if is_wide or half.dtype == BFLOAT16 else None
    if "Depthwise" in node.op and _is_dilated(node):
        return "ignores dilation"
    if node.op == "DepthwiseConv2dNativeBackpropInput":
        window = [size for axis, size in enumerate(_filter_shape(node)) if axis != 2]
        if not window or -1 in window or math.prod(window) > longest:
            return "sums a long window"
    return None


def cpu_fault(node: Node, half: HalfFormat) -> str | None:
    """Return what the CPU's kernel would do wrong if the node were half, if anything."""
    if node.op == "Einsum":
        equation = equation_of(node)
        is_long = equation.length(equation.summed) > _LONGEST_SUM[half.dtype]
        return "sums a long axis" if is_long and not equation.is_matrix_product else None
    if not ("Conv" in node.op or "Pool" in node.op):
        return None
    # In bfloat16 oneDNN takes whatever it takes in float32.
    return _long_sum(node) or (_refusal(node) if half.dtype == FLOAT16 else None)


def needs_matmul(node: Node, half: HalfFormat) -> bool:
    """Return whether it is an Einsum that a CPU would sum in half, and that can be spelled as a matmul."""
    if node.op != "Einsum":
        return False
    equation = equation_of(node)
    return equation.is_matrix_product and equation.length(equation.summed) > _LONGEST_EINSUM[half.dtype]


def _long_sum(node: Node) -> str | None:
    if node.op == "DepthwiseConv2dNativeBackpropFilter":
        return "sums each image"
    if "Depthwise" in node.op and math.prod(_filter_shape(node)[:2]) > _LONGEST_FILTER:
        return "sums a long window"
    if node.op.startswith("AvgPool") and node.op.endswith("Grad"):
        window, step = (math.prod(node.attr(name).list.i) for name in ("ksize", "strides"))
        return "sums overlapping windows" if window > _MOST_OVERLAPS * step else None
    return None


def _refusal(node: Node) -> str | None:
    if takes_channels_first(node):
        return "refuses channels-first data"
    if _is_dilated(node) and node.op != "Conv2D":
        return "refuses dilation"
    if node.op in ("Conv2DBackpropInput", "Conv2DBackpropFilter"):
        image, kernel = (node.inputs[0] if "Filter" in node.op else node.output).shape, _filter_shape(node)
        if image and len(kernel) == 4 and image[-1] > kernel[2] > 0:
            return "refuses groups"
    return None


def _filter_shape(convolution: Node) -> Shape:
    return stated_shape(convolution.output if "Filter" in convolution.op else convolution.inputs[1]) or ()


def _is_dilated(node: Node) -> bool:
    return any(rate != 1 for rate in node.attr("dilations").list.i)
