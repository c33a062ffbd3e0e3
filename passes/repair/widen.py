"""widen: turn a model that is mixed already into a float32 one, if it is not mixed in the way that the user asks.

Before:
    variable w                     bfloat16
    a = MatMul(Cast(x), w)         bfloat16
    y = Softmax(Cast(a))           float32

After:
    variable w                     float32, in the checkpoint too
    a = MatMul(x, w)               float32
    y = Softmax(a)                 float32

With --dtype float32 that is the result. Otherwise the next passes plan it like any float32 model.

It leaves alone the dtypes of inputs and outputs, and a model that has the format asked for, unless --keep-float32
selects a half op or weight in it.
"""

from __future__ import annotations

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.analysis.endpoints import find_endpoints
from mprewrite.analysis.work import computes
from mprewrite.edit.retyping import is_fetch_adapter
from mprewrite.edit.variables.changes import retype_variables
from mprewrite.ir.dtypes import FLOAT32, HALVES, dtype_name
from mprewrite.ir.graph import Node
from mprewrite.ir.model import Variable
from mprewrite.options import chosen_dtype
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.precision.marks import drop_outdated_marks
from mprewrite.passes.precision.weights import storage_obstacle
from mprewrite.passes.repair.unmixing import copy_half_methods, inner_half_slots, unmix
from mprewrite.passes.repair.widening import half_slots
from mprewrite.passes.selection import user_choices
from mprewrite.wording import counted


@named_pass("widen")
def widen_model(context: Context) -> bool:
    """Make a mixed model float32 again, ops and weights."""
    model, is_final = context.model, context.options.dtype == "float32"
    if not any(map(half_slots, model.nodes())):
        return False
    obstacles = {v: _obstacle(v, context) for v in model.variables if v.dtype in HALVES}
    variables = [variable for variable, obstacle in obstacles.items() if not obstacle]
    if is_final:
        is_moved = is_needed = bool(variables) or _has_inner_half(context)
    else:
        is_moved = _has_other_format(variables, context)
        is_needed = is_moved or _is_half_kept(variables, context)
    for variable, obstacle in obstacles.items():
        if obstacle and (is_final or variable.dtype != context.half.dtype):
            context.note("warning", variable.name, f"stays {dtype_name(variable.dtype)}: {obstacle}")
    if is_needed:
        _report(_widen(variables, is_moved, context), variables, context)
    return is_needed


def _widen(variables: list[Variable], is_moved: bool, context: Context) -> list[Node]:
    model, interface = context.model, _interface(context)
    _release_fetch_adapters(context)
    copy_half_methods(context.analyses.flow)
    context.drop_analyses()
    working = [node for node in context.analyses.flow.live_nodes if node.outputs and computes(node)]
    born_half = [node for node in working if node.key in context.born_half]
    born_float32 = []
    if not is_moved:  # The user asks for more float32, so all else should stay as it is.
        born_half += [n for n in working if n.op in ops.MATMULS and n.output.dtype == context.half.dtype]
        born_float32 = [n for n in working if n.op not in ops.HALF_BY_DEFAULT and not half_slots(n)]
    retype_variables(model, context.analyses.use, variables, FLOAT32)
    context.drop_analyses()
    widened = unmix(context.analyses.flow, interface)
    drop_outdated_marks(model, chosen_dtype(context.options))
    context.born_half = {node.key for node in born_half}
    context.born_float32 = {node.key for node in born_float32}
    return widened


def _report(widened: list[Node], variables: list[Variable], context: Context) -> None:
    # Casts and copies count only where there was nothing else to widen.
    nodes = {node.key for node in list(filter(computes, widened)) or widened}
    counts = {"half op": len(nodes), "half variable": len(variables)}
    subject = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    detail = "became float32" if context.options.dtype == "float32" else "became float32, to be planned anew"
    if variables or any(map(is_weight, widened)):
        detail += "; weights that were stored in half do not get back the digits that they lost"
    context.note("widened", subject, detail)


def _obstacle(variable: Variable, context: Context) -> str:
    """Return why a half variable cannot become float32, or "" if it can."""
    model, use = context.model, context.analyses.use
    if model.checkpoint and variable.key:
        return storage_obstacle(variable, model, use)
    return variable.fixed_because or ("an unknown op uses it" if use.of[variable].escapes else "")


def _interface(context: Context) -> set[Node]:
    """Return the top-level nodes that are fed or fetched in the normal course."""
    model = context.model
    outputs = (
        model.programs[endpoint.program].main.find(tensor)
        for endpoint in find_endpoints(context.analyses.training, None)
        for tensor in endpoint.outputs.values()
    )
    return model.named_nodes() | {value.node for value in outputs if value}


def _has_inner_half(context: Context) -> bool:
    _release_fetch_adapters(context)
    return bool(inner_half_slots(context.analyses.flow, _interface(context)))


def _release_fetch_adapters(context: Context) -> None:
    """Let the fetch adapters of earlier repairs change dtype. Otherwise every old name would stay half."""
    for node in filter(is_fetch_adapter, context.model.nodes()):
        node.is_added = False


def _has_other_format(variables: list[Variable], context: Context) -> bool:
    """Return whether a matmul or a weight has the other half format. A mere cast to it may be meant to round."""
    others, flow = HALVES - {context.half.dtype}, context.analyses.flow
    heavy = (node for node in flow.live_nodes if node.op in ops.HALF_BY_DEFAULT or is_weight(node))
    return any(v.dtype in others for v in variables) or any(node.output.dtype in others for node in heavy)


def _is_half_kept(variables: list[Variable], context: Context) -> bool:
    """Return whether --keep-float32 selects an op that computes in half, or a weight that is stored so."""
    options, live = context.options, context.analyses.flow.live_graphs
    handles = {handle for variable in variables for handle in variable.handles}
    for node, (is_half, pattern) in user_choices(context.model, options).items():
        if not is_half and node.graph in live:
            is_stored = node in handles or (is_weight(node) and node.output.dtype in HALVES)
            if (computes(node) and half_slots(node)) or (is_stored and (pattern, options.weights) != ("*", "half")):
                return True
    return False
