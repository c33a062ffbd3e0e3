"""insert-casts: give ops their planned dtypes, and cast where half meets float32."""

from __future__ import annotations

from typing import ClassVar

from mprewrite import ops
from mprewrite.edit.retyping import retype_ops
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.passes.context import Context
from mprewrite.passes.precision.plan import KEPT_ATTR
from mprewrite.passes.precision.weights import is_stored


class InsertCasts:
    """The pass that applies the plan to everything but the weights."""

    name: ClassVar[str] = "insert-casts"

    def run(self, context: Context) -> bool:
        planned = list(filter(context.plan.is_half, context.model.nodes()))
        if not planned:
            return False
        flow, use = context.analyses.flow, context.analyses.use
        slots = [slot for node in planned if not is_stored(node, use) for slot in context.plan.half_slots(node)]
        retype_ops(flow, slots, context.half.dtype)
        for node in flow.live_nodes:
            if node.op in ops.MATMULS and node.output.dtype == FLOAT32:
                node.proto.attr[KEPT_ATTR].b = True
        return True
