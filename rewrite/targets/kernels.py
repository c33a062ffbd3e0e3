"""Which dtypes can run in half on both GPU and CPU."""

from __future__ import annotations

import json
from functools import cache
from importlib import resources

from mprewrite.ir.dtypes import BFLOAT16, FLOAT16, HalfFormat
from mprewrite.ir.graph import ARGUMENT, RESULT, Node, Slot
from mprewrite.ops import CALLERS

_KERNEL_FREE = CALLERS | {ARGUMENT, RESULT}


@cache
def _table() -> dict[str, dict[str, list[str]]]:
    """Written by kernel_table.py, so that every build of TensorFlow makes the same decisions."""
    return dict(json.loads(resources.files(__package__).joinpath("half_kernels.json").read_text()))


def has_half_kernels(slot: Slot, half: HalfFormat) -> bool:
    node = slot.node
    if node.op in _KERNEL_FREE:
        return True
    # A meta graph lists its ops as the TensorFlow that wrote it knew them, and it must still load there.
    written = node.graph.program.custom_ops.get(node.op)
    allowed = written.allowed.get(slot.attr) if written else None
    return slot.attr in _table()[half.name].get(node.op, []) and (not allowed or half.dtype in allowed)


def cpu_objection(node: Node, half: HalfFormat) -> str | None:
    """A listed CPU kernel can still refuse some attributes in half, or be unsound."""
    if half.dtype == BFLOAT16:
        return "its bfloat16 CPU kernel stops counting at 256" if node.op == "BiasAddGrad" else None
    if half.dtype != FLOAT16 or not ("Conv" in node.op or "Pool" in node.op):
        return None
    is_dilated = any(rate != 1 for rate in node.attr("dilations").list.i)
    if node.attr("data_format").s.startswith(b"NC"):
        return "the float16 CPU kernel refuses channels-first data; --force-half overrides this"
    if is_dilated and node.op not in ("Conv2D", "DepthwiseConv2dNative"):
        return "the float16 CPU kernel refuses dilation; --force-half overrides this"
    if node.op == "Conv2DBackpropInput":
        produced, kernel = node.output.shape, node.inputs[1].shape
        if produced and kernel and len(kernel) == 4 and produced[-1] > kernel[2] > 0:
            return "the float16 CPU kernel refuses groups; --force-half overrides this"
    return None
