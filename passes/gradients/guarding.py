"""Add gradient guards to a finished float16 model, since no loss scale protects a gradient taken through it.

Before:
    y = Cast(MatMul(Cast(x), w))                 a small gradient of y is rounded to zero

After:
    x1, token = IdentityN(x, 0)                  its gradient function divides by the factor, or raises
    y, _ = IdentityN(Cast(MatMul(...)), token)   its gradient function chooses a factor, and returns it for the token

The guards only copy, so TensorFlow removes them from a forward run. They cannot simply raise: an eager tape runs the
backward pass of every call that it recorded, even if nobody asks for those gradients.

It leaves alone bfloat16, which has float32's range, and a model that --weights float32 prepared for fine-tuning.
"""

from __future__ import annotations

from mprewrite.analysis.flow import executed
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.gradient_guards import GUARD_SCOPE, as_guard, set_watched, without_gradient
from mprewrite.edit.retyping import viewed_ref
from mprewrite.ir.dtypes import FLOAT16, FLOAT32
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import FETCH_ONLY_ATTR, Node, Program, Value
from mprewrite.ir.reachability import closure
from mprewrite.passes.context import Context
from mprewrite.passes.gradients.gradient_functions import GradientFunctions, GuardKind
from mprewrite.passes.gradients.regions import Edges, HalfRegion, half_regions


def guard_gradients(context: Context) -> bool:
    """Add the guards to a model that this rewrite changed, or that had them before."""
    model = context.model
    is_wanted = context.options.weights != "float32" if context.report.changed else model.is_guarded
    if not is_wanted or not any(value.dtype == FLOAT16 for node in model.nodes() for value in node.outputs):
        return False
    training = context.analyses.training
    functions = GradientFunctions()
    for region in list(half_regions(training)):
        _guard_region(region, functions)
    for program in model.programs:
        if not (training.trains or program.meta.HasField("object_graph_def")):
            _refuse_gradients(program)
    return True


def _guard_region(region: HalfRegion, functions: GradientFunctions) -> None:
    builder = Builder(region.graph, GUARD_SCOPE)

    def guard(edges: Edges, kind: GuardKind, *token: Value) -> Node:
        """Insert an IdentityN on these edges, with a gradient function of this kind."""
        copied = [*edges, *token]
        node = as_guard(builder.node("IdentityN", copied), functions.for_guard(kind, copied))
        for (value, uses), copy in zip(edges.items(), node.outputs, strict=False):
            if value in region.gathered:  # A saved gradient function takes no IndexedSlices, and a Reshape gives none.
                copy = as_guard(builder.node("Reshape", copy, as_guard(builder.node("Shape", copy)).output)).output
            for use in uses:
                use.node.set_input(use.position, copy)
        return node

    if not region.is_linear:
        guard(region.ends, GuardKind.CHECKING)
        return
    zero = as_guard(builder.constant(0, FLOAT32).node).output
    tokens = [guard(group, GuardKind.UNSCALING, zero).outputs[-1] for group in _groups(region.starts)]
    guard(region.ends, GuardKind.SCALING, state_shape(as_guard(builder.node("AddN", tokens)).output, ()))


def _groups(starts: Edges) -> list[Edges]:
    """Split the starts into groups that one guard can copy together.

    A read that waits for another start gets a guard of its own, as sharing one would make a cycle.
    """
    later = closure((after for value in starts for after in value.node.successors()), Node.successors)
    groups: dict[Value | None, Edges] = {}
    for value, uses in starts.items():
        groups.setdefault(value if value.node in later else None, {})[value] = uses
    return list(groups.values())


def _refuse_gradients(program: Program) -> None:
    """Make any gradient through a TF1 model raise, as no loader would find a gradient function in one."""
    served = executed(value.node for value in program.fetched_values())
    for graph in program.graphs():
        frames = Frames(graph)
        casts = [node for node in graph if node.op == "Cast" and not (frames.in_loop(node) or _is_fetch_only(node))]
        for cast in casts:
            if viewed_ref(cast.inputs[0]):
                continue  # A copy would read the variable ahead of the writes that the cast waits for.
            is_used = cast in served or not served or not all(_is_fetch_only(use.node) for use in cast.output.uses)
            if is_used and {cast.inputs[0].dtype, cast.output.dtype} == {FLOAT16, FLOAT32}:
                cast.set_input(0, without_gradient(cast.inputs[0], cast))
    set_watched(program, False)  # Otherwise a tape would raise even for a frozen model.


def _is_fetch_only(node: Node) -> bool:
    return FETCH_ONLY_ATTR in node.proto.attr
