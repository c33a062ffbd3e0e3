"""fuse-training: give a training step's layers and updates spellings with fewer and faster ops.

Before:
    y  = x * rsqrt(variance(x) + epsilon) * gain + ...      and about 30 ops for its gradients
    m += ...;  v += ...;  w -= rate * m / (sqrt(v) + epsilon)

After:
    y  = FusedBatchNormV3(x, gain, offset)                  and one FusedBatchNormGradV3
    ResourceApplyAdam(w, m, v, ...)

It leaves alone a model that does not train, what the user's patterns select, and a layer whose inner tensors have
other readers, as under a second derivative.
"""

from __future__ import annotations

from collections import Counter

from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.analysis.variables.use import is_write
from mprewrite.passes.context import Context, named_pass
from mprewrite.passes.fusing.calls import inline_recorded_calls
from mprewrite.passes.fusing.editor import StepEditor
from mprewrite.passes.fusing.layers import layers_in
from mprewrite.passes.fusing.regions import region_of
from mprewrite.passes.fusing.replacing import replace_region
from mprewrite.passes.fusing.sums import drop_idle_sums
from mprewrite.passes.fusing.updates import fuse_updates
from mprewrite.passes.precision.plan import PLANNING
from mprewrite.passes.simplify.biases import move_biases
from mprewrite.targets.target import FUSED_TRAINING
from mprewrite.wording import counted


@named_pass(FUSED_TRAINING)
def fuse_training(context: Context) -> bool:
    """Replace the layers and updates of each graph that holds part of a step."""
    if FUSED_TRAINING not in context.recipe.rewrites or PLANNING in context.options.skip:
        return False
    nodes = context.analyses.flow.live_nodes
    if not (any(map(looks_backward, nodes)) and any(map(is_write, nodes))):
        return False
    if is_inlined := inline_recorded_calls(StepEditor(context)):
        context.drop_analyses()
    editor, counts = StepEditor(context), Counter[str]()
    backward = {node.graph for node in editor.flow.live_nodes if looks_backward(node)}
    updating = [graph for graph in editor.graphs if not graph.is_top_level]
    editor.graphs = [graph for graph in editor.graphs if graph in backward]
    for forms in layers_in(editor, backward):
        if region := next(filter(None, (region_of(layer, editor) for layer in forms)), None):
            replace_region(region, editor)
            counts[region.layer.kind] += 1
    drop_idle_sums(editor)
    counts.update(fuse_updates(editor, updating))
    move_biases(editor)
    editor.finish()
    for kind, count in counts.items():
        context.note("fused", kind, f"is respelled with fewer ops in {counted(count, 'place')}")
    return is_inlined or bool(counts) or editor.edits > 0
