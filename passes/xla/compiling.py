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

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mprewrite.analysis.compiled import compiled_functions
from mprewrite.analysis.endpoints import find_endpoints
from mprewrite.analysis.flow import executed, is_composite
from mprewrite.analysis.implementations import is_swappable
from mprewrite.analysis.shapes import Shapes
from mprewrite.analysis.work import Work, computes, is_heavy
from mprewrite.edit.compilation import drop_compilation
from mprewrite.ir.calls import callees, reachable_functions
from mprewrite.ir.captures import GRADIENT_ATTR, gradient_rules
from mprewrite.ir.dtypes import FLOATS
from mprewrite.ir.graph import Graph, Node, Program
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.swapping import settle_swaps
from mprewrite.passes.xla.captured import following_captures
from mprewrite.passes.xla.clusters import find_clusters
from mprewrite.passes.xla.inlining import inline_clusters
from mprewrite.passes.xla.miscompiled import miscompiled_on_a_cpu
from mprewrite.passes.xla.obstacles import Obstacle, Obstacles
from mprewrite.passes.xla.outlining import Outliner
from mprewrite.passes.xla.variation import Variation
from mprewrite.wording import counted

_FEWEST_FUSED = 2


@named_pass("inline-compiled")
def inline_compiled(context: Context) -> bool:
    """Undo an earlier --xla, so that the other passes see the layers side by side."""
    return any([inline_clusters(program) for program in context.model.programs])  # noqa: C419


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
        report.compiled_work_share = Work(context.analyses.flow).share_of(lambda node: node.graph in by_author)
    if is_edited:
        settle_swaps(context)
    return is_edited


@dataclass
class _Part:
    """One graph with the nodes that are served, the top-level ones that users ask for, and its clusters."""

    graph: Graph
    nodes: dict[Node, None]
    ends: dict[Node, None]
    clusters: list[list[Node]]


def _compile(context: Context) -> bool:
    """Outline every cluster that is worth a call, and report on the rest. Return whether there was one."""
    flow, model = context.analyses.flow, context.model
    shapes, work = Shapes(model), Work(flow)
    variation, shares = Variation(flow, shapes), work.shares()
    by_author = compiled_functions(model.nodes())
    compiled = {node for function in by_author for node in function}
    known = dict.fromkeys(miscompiled_on_a_cpu(flow) if context.recipe.target.runs_on_cpu else (), Obstacle.MISCOMPILED)
    known |= {value.node: Obstacle.NAMED for value in model.fed_values()}
    reasons: dict[Node, str] = {}
    count = 0
    for program in model.programs:
        with following_captures(program) as pinned:
            obstacles = Obstacles(variation, known | dict.fromkeys(pinned, Obstacle.NAMED))
            parts = list(_parts(context, program, obstacles, variation, {*by_author, *gradient_rules(model)}))
            clusters = [cluster for part in parts for cluster in part.clusters]
            compiled.update(node for cluster in clusters for node in _with_called(cluster))
            reasons |= {n: o.value for part in parts for n in part.nodes if n in shares and (o := obstacles.of(n))}
            count += len(clusters)
            for part in (part for part in parts if part.clusters):
                Outliner(part.graph, part.nodes, part.ends, shapes).outline(part.clusters)
        _drop_idle_constants(program, [part.graph for part in parts if part.clusters and not part.graph.is_top_level])
    context.report.compiled_work_share = work.share_of(compiled.__contains__, shares)
    _note(context, count, bool(by_author), {node: reason for node, reason in reasons.items() if node not in compiled})
    return count > 0


def _parts(
    context: Context, program: Program, obstacles: Obstacles, variation: Variation, barred: set[Graph]
) -> Iterator[_Part]:
    """Yield each graph that users call, and each function that one of those calls from outside its clusters."""
    flow, is_object = context.analyses.flow, program.meta.HasField("object_graph_def")
    # A saved object's top level only calls its signatures, and tf.saved_model.load does without it.
    graphs = [
        g for g in program.graphs() if (flow.is_public(g) or is_swappable(g)) and not (is_object and g.is_top_level)
    ]
    seen, captured = set(graphs), set(program.captured_nodes())
    for graph in graphs:  # It grows.
        if graph in barred or is_composite(graph):
            continue
        nodes, ends = _served(context, graph, captured)
        found = find_clusters(graph, nodes, lambda node: not obstacles.of(node), ends)
        clusters = [cluster for cluster in found if _is_worth_a_call(cluster, variation)]
        yield _Part(graph, nodes, ends, clusters)
        members = {node for cluster in clusters for node in cluster}
        called = dict.fromkeys(f for node in nodes if node not in members for f in callees(node) if f not in seen)
        graphs += called
        seen.update(called)


def _served(context: Context, graph: Graph, captured: set[Node]) -> tuple[dict[Node, None], dict[Node, None]]:
    """Return the graph's nodes that a call may run, and at the top level also those that users ask for."""
    if not graph.is_top_level:
        named = (node for node in graph if node.is_stateful or GRADIENT_ATTR in node.proto.attr or node in captured)
        roots = [*graph.arguments, *graph.results, *graph.effects, *named]
        return {node: None for node in executed(roots) if node.graph is graph}, {}
    endpoints = find_endpoints(context.analyses.training, None)
    own = [endpoint for endpoint in endpoints if context.model.programs[endpoint.program] is graph.program]
    names = (name.partition(":")[0] for endpoint in own for name in (*endpoint.outputs.values(), *endpoint.targets))
    nodes = {node: None for endpoint in own for node in endpoint.nodes(graph.program) if node.graph is graph}
    return nodes, {graph.nodes[name]: None for name in names}


def _with_called(cluster: list[Node]) -> list[Node]:
    called = reachable_functions(function for node in cluster for function in callees(node))
    return [*cluster, *(node for function in called for node in function)]


def _is_worth_a_call(cluster: list[Node], variation: Variation) -> bool:
    """Return whether the cluster multiplies matrices or has ops to fuse. A lone call is compiled from within."""
    busy = [node for node in cluster if callees(node) or node.op != "Identity"]
    if len(busy) == 1 and callees(busy[0]):
        return False
    on_data = [node for node in _with_called(cluster) if node.outputs and node.output in variation.elements]
    arithmetic = [node for node in on_data if node.inputs and computes(node) and node.output.dtype in FLOATS]
    return any(map(is_heavy, arithmetic)) or len(arithmetic) >= _FEWEST_FUSED


def _drop_idle_constants(program: Program, functions: list[Graph]) -> None:
    captured = set(program.captured_nodes())
    for graph in functions:
        constants = (
            node for node in graph if node.op == "Const" and node not in captured and node not in graph.effects
        )
        graph.remove([node for node in constants if not any(node.successors())])


def _note(context: Context, count: int, has_compiled_input: bool, reasons: dict[Node, str]) -> None:
    by_reason: dict[str, list[Node]] = defaultdict(list)
    for node, reason in reasons.items():
        by_reason[reason].append(node)
    for reason, (first, *others) in by_reason.items():
        subject = f"{first.origin} ({first.op}){f', like {len(others)} more,' if others else ''}"
        context.note("not-compiled", subject, f"stays uncompiled, as {reason}")
    if count:
        context.note("compiled", counted(count, "part"), "will be compiled once for each shape of the inputs")
    elif not has_compiled_input:
        context.note("warning", "--xla", "compiled nothing, as the model has no arithmetic that XLA can safely take")
