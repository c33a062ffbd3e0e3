"""Find the ops that XLA's CPU backend is known to compile wrongly."""

from __future__ import annotations

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.ir.dtypes import BFLOAT16
from mprewrite.ir.graph import Node, Use
from mprewrite.ops.schema import Math, Tag

_REDUCTIONS = ops.computing(
    Math.SUM, Math.NORM, Math.MEAN, Math.LARGEST, Math.SMALLEST, Math.SOFTMAX, Math.LOG_SOFTMAX
) - ops.tagged(Tag.POOL)
_ELEMENTWISE = ops.ARITHMETIC - _REDUCTIONS - ops.tagged(Tag.POOL) | {"Cast", "Identity", "IdentityN"}


def miscompiled_on_a_cpu(flow: Flow) -> set[Node]:
    """Return the reductions that follow two bfloat16 matmuls with only element-wise ops between them.

    From 4,096 elements on, XLA fuses such a reduction with both matmuls, and gives NaN or other numbers.
    """

    def is_fused(use: Use) -> bool:
        return use.node.op in _ELEMENTWISE or flow.crosses(use)

    matmuls = [node for node in flow.live_nodes if node.op in ops.MATMULS and node.output.dtype == BFLOAT16]
    after_one = flow.downstream((node.output for node in matmuls), is_fused)
    seconds = (node.output for node in matmuls if not after_one.keys().isdisjoint(node.inputs))
    return {
        use.node for value in flow.downstream(seconds, is_fused) for use in value.uses if use.node.op in _REDUCTIONS
    }
