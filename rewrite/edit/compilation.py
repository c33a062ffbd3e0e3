"""Take XLA compilation off a model."""

from __future__ import annotations

from mprewrite.analysis.compiled import compiled_entries
from mprewrite.ir.graph import XLA_ATTR
from mprewrite.ir.model import Model

_FUNCTIONS = ("function", "bare_concrete_function")


def drop_compilation(model: Model) -> bool:
    """Remove every mark that `jit_compile` or --xla left. Return whether there was one."""
    entries = compiled_entries(model.nodes())
    for graph in model.graphs():
        if graph.function is not None:
            graph.function.attr.pop(XLA_ATTR, None)
            if graph in entries:  # This comes with the mark, and would keep Grappler from fusing across the call.
                graph.function.attr.pop("_noinline", None)
    for node in model.nodes():
        node.drop_attr(XLA_ATTR)
    # The object loader compiles a saved method that this field marks.
    objects = (item for program in model.programs for item in program.meta.object_graph_def.nodes)
    specs = [getattr(item, kind).function_spec for item in objects if (kind := item.WhichOneof("kind")) in _FUNCTIONS]
    marked = [spec for spec in specs if spec.jit_compile == spec.ON]
    for spec in marked:
        spec.ClearField("jit_compile")
    return bool(entries or marked)
