"""What a model is planned for: a half format, the ops that have kernels for it, and what a cast costs."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from importlib import resources

from mprewrite.ir.dtypes import BFLOAT16, HalfFormat
from mprewrite.ir.graph import ARGUMENT, RESULT, Node, Slot
from mprewrite.ops import CALLERS

_KERNEL_FREE = CALLERS | {ARGUMENT, RESULT}
_LAUNCH = 512  # What starting one more kernel costs, in bytes written.
_OVERRIDE = "in float16; --force-half overrides this"


@cache
def _kernel_table() -> dict[str, dict[str, list[str]]]:
    """Return the table that kernel_table.py wrote. It is shipped so that every build of TensorFlow decides alike."""
    return dict(json.loads(resources.files(__package__).joinpath("half_kernels.json").read_text()))


@dataclass(frozen=True)
class Target:
    """The hardware to plan for: a GPU, provided that a CPU can run the result too. Costs are in bytes written."""

    half: HalfFormat

    def supports(self, slot: Slot) -> bool:
        """Return whether both devices have a kernel with this dtype in half."""
        node = slot.node
        if node.op in _KERNEL_FREE:
            return True
        # A meta graph lists its ops as the TensorFlow that wrote it knew them, and it must still load there.
        written = node.graph.program.custom_ops.get(node.op)
        allowed = written.allowed.get(slot.attr) if written else None
        is_listed = slot.attr in _kernel_table()[self.half.name].get(node.op, [])
        return is_listed and (not allowed or self.half.dtype in allowed)

    def cpu_objection(self, node: Node) -> str | None:
        """Return what is wrong with a listed CPU kernel for this node's attributes, if anything."""
        if self.half.dtype == BFLOAT16:
            return "stops counting at 256 in bfloat16" if node.op == "BiasAddGrad" else None
        if not ("Conv" in node.op or "Pool" in node.op):
            return None
        is_dilated = any(rate != 1 for rate in node.attr("dilations").list.i)
        if node.attr("data_format").s.startswith(b"NC"):
            return f"refuses channels-first data {_OVERRIDE}"
        if is_dilated and node.op not in ("Conv2D", "DepthwiseConv2dNative"):
            return f"refuses dilation {_OVERRIDE}"
        if node.op == "Conv2DBackpropInput":
            produced, kernel = node.output.shape, node.inputs[1].shape
            if produced and kernel and len(kernel) == 4 and produced[-1] > kernel[2] > 0:
                return f"refuses groups {_OVERRIDE}"
        return None

    def saving(self, elements: int) -> int:
        """Return what is saved by writing a tensor in half."""
        return 2 * elements

    def narrowing_cost(self, elements: int) -> int:
        return 2 * elements + _LAUNCH

    def widening_cost(self, elements: int) -> int:
        return 4 * elements + _LAUNCH
