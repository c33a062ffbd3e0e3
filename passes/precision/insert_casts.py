"""insert-casts: give ops their planned dtypes, and cast where half meets float32."""

from __future__ import annotations

from typing import ClassVar

from mprewrite import ops
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.edit.retyping import retype_ops
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Slot
from mprewrite.passes.context import Context
from mprewrite.passes.precision.pinning import KEPT_ATTR
from mprewrite.passes.precision.weights import is_stored


class InsertCasts:
    """Weights stay float32 behind a cast, which store-weights then removes."""

    name: ClassVar[str] = "insert-casts"

    def run(self, context: Context) -> bool:
        planned = [node for node in context.model.nodes() if node.planned_half]
        if not planned:
            return False
        flow = Flow(context.model)
        use = VariableUse(flow)
        slots = [
            Slot(node, *slot) for node in planned if not is_stored(node, use) for slot in sorted(node.planned_half)
        ]
        retype_ops(flow, slots, context.half.dtype)
        for node in flow.live_nodes:
            if node.op in ops.MATMULS and node.output.dtype == FLOAT32:
                node.proto.attr[KEPT_ATTR].b = True
        return True
