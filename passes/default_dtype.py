"""Keep a bfloat16 model in bfloat16 unless the user gives a dtype, as float16 would take its range away."""

from __future__ import annotations

import math
from dataclasses import replace

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.analysis.flow import Flow
from mprewrite.ir.calls import reachable_functions
from mprewrite.ir.dtypes import BFLOAT16, FLOAT16, FLOATS
from mprewrite.ir.model import Model
from mprewrite.options import Options


def with_own_dtype(options: Options, model: Model) -> Options:
    """Return the options with the dtype bfloat16, if they leave the dtype open and the model has that one."""
    return replace(options, dtype="bfloat16") if options.dtype is None and _is_bfloat16(model) else options


def _is_bfloat16(model: Model) -> bool:
    """Return whether a matmul is bfloat16 or, where none is half, most weights are. An input or a cast says nothing."""
    if all(value.dtype != BFLOAT16 for node in model.nodes() for value in node.outputs):
        return False
    # Not only the flow's live graphs, which lack the body of a loop over a dataset until a pass respells it.
    nodes = [node for graph in reachable_functions(filter(Flow(model).is_public, model.graphs())) for node in graph]
    matmuls = {node.output.dtype for node in nodes if node.op in ops.HALF_BY_DEFAULT}
    if matmuls & {BFLOAT16, FLOAT16}:
        return BFLOAT16 in matmuls
    weights = [(variable.dtype, variable.shape) for variable in model.variables if variable.dtype in FLOATS]
    weights += [(node.output.dtype, node.output.shape) for node in nodes if is_weight(node)]
    sizes = [(dtype, abs(math.prod(shape or ()))) for dtype, shape in weights]
    return 2 * sum(size for dtype, size in sizes if dtype == BFLOAT16) > sum(size for _, size in sizes)
