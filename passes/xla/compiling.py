"""xla: compile the largest parts of a finished model that XLA can take, or take compilation off.

Before:
    ids = StringToHashBucketFast(x)
    y = MatMul(Tanh(ResourceGather(table, ids)), ReadVariableOp(w))

After:
    ids = StringToHashBucketFast(x)
    y = PartitionedCall(ResourceGather(table, ids), ReadVariableOp(w))      compiled; it holds the Tanh and the MatMul

The gradient guards stay outside, where they can raise. So do all writes, which leaves a training step's order as it is.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from mprewrite.analysis.compiled import compiled_functions
from mprewrite.analysis.shapes import Shapes
from mprewrite.analysis.work import Work
from mprewrite.edit.compilation import drop_compilation
from mprewrite.edit.gradient_guards import set_watched
from mprewrite.ir.captures import gradient_rules
from mprewrite.ir.graph import Graph, Node
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.swapping import settle_swaps
from mprewrite.passes.xla.captured import following_captures
from mprewrite.passes.xla.inlining import inline_clusters
from mprewrite.passes.xla.miscompiled import miscompiled_on_a_cpu
from mprewrite.passes.xla.obstacles import Obstacle, Obstacles
from mprewrite.passes.xla.outlining import Outliner
from mprewrite.passes.xla.selecting import select, with_called
from mprewrite.passes.xla.variation import Variation
from mprewrite.wording import counted


@named_pass("inline-compiled")
def inline_compiled(context: Context) -> bool:
    """Undo an earlier --xla, so that the other passes see the layers side by side."""
    return sum(map(inline_clusters, context.model.programs)) > 0


@named_pass("xla")
def compile_with_xla(context: Context) -> bool:
    """Compile the model, or take compilation off, as the options say. Without either, an earlier --xla is repeated."""
    wanted, report = context.options.xla, context.report
    if is_edited := inline_compiled.run(context):
        context.drop_analyses()
    was_compiled = is_edited or inline_compiled.name in context.edited_by
    if wanted is False:
        is_edited |= drop_compilation(context.model)
        report.changed |= is_edited or was_compiled
    elif wanted or was_compiled:
        is_compiled = _compile(context)
        report.changed |= is_compiled != was_compiled
        is_edited |= is_compiled
    elif by_author := compiled_functions(context.model.nodes()):
        compiled = {node for function in by_author for node in function}
        report.compiled_work_share = _share(compiled, Work(context.analyses.flow).shares())
    if is_edited:
        settle_swaps(context)
    return is_edited


def _compile(context: Context) -> bool:
    """Outline every cluster that is worth a call, and report on the rest. Return whether there was one."""
    analyses, flow, model = context.analyses, context.analyses.flow, context.model
    shapes, shares, by_author = Shapes(model), Work(flow).shares(), compiled_functions(model.nodes())
    variation = Variation(flow, shapes)
    known = {value.node: Obstacle.NAMED for value in model.fed_values()}
    if context.recipe.target.runs_on_cpu:
        known |= dict.fromkeys(miscompiled_on_a_cpu(flow), Obstacle.MISCOMPILED)
    compiled = {node for function in by_author for node in function}
    with ExitStack() as stack:
        for program in model.programs:
            known |= dict.fromkeys(stack.enter_context(following_captures(program)), Obstacle.NAMED)
        obstacles, barred = Obstacles(variation, known), {*by_author, *gradient_rules(model)}
        selections = [each for program in model.programs for each in select(analyses, program, obstacles, barred)]
        clusters = [cluster for each in selections for cluster in each.clusters]
        compiled.update(node for cluster in clusters for node in with_called(cluster))
        idle = {node for each in selections for node in each.graph if node not in each.served}
        shares = {node: share for node, share in shares.items() if node not in idle}
        left = {node: obstacles.of(node) for node in shares if node not in compiled}
        for each in (each for each in selections if each.clusters):
            if each.graph.is_top_level and not analyses.training.trains:
                set_watched(each.graph.program, False)  # Otherwise a tape would raise even for a frozen model.
            Outliner(each.graph, each.served, each.ends, shapes).outline(each.clusters)
    _hide_layer_norms(compiled_functions(model.nodes()))
    context.report.compiled_work_share = _share(compiled, shares)
    _note(context, len(clusters), bool(by_author), left)
    return bool(clusters)


def _hide_layer_norms(functions: Iterable[Graph]) -> None:
    """Use the older batch norm op in Keras 2's layer norms. oneDNN would make a kernel of the newer that XLA lacks."""
    for node in (node for function in functions for node in function if node.op == "FusedBatchNormV3"):
        if node.attr("is_training").b and node.attr("data_format").s == b"NCHW" and not node.outputs[-1].uses:
            node.drop_attr("_output_shapes")
            node.become("FusedBatchNormV2", keep=node.proto.attr)


def _share(compiled: set[Node], shares: dict[Node, float]) -> float:
    return sum(share for node, share in shares.items() if node in compiled) / (sum(shares.values()) or 1)


def _note(context: Context, count: int, has_compiled_input: bool, left: dict[Node, Obstacle | None]) -> None:
    for obstacle in Obstacle:
        if nodes := [node for node in left if left[node] is obstacle]:
            subject = f"{nodes[0].origin} ({nodes[0].op}){f', like {len(nodes) - 1} more,' if nodes[1:] else ''}"
            context.note("not-compiled", subject, f"stays uncompiled, as {obstacle.value}")
    if count:
        context.note("compiled", counted(count, "part"), "will be compiled once for each shape of the inputs")
    elif not has_compiled_input:
        context.note("warning", "--xla", "compiled nothing, as the model has no arithmetic that XLA can safely take")
