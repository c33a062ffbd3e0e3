"""Retyping ops anywhere in a model and leaving it well typed."""

from __future__ import annotations

from mprewrite.analysis import ops
from mprewrite.analysis.containers import find_containers
from mprewrite.analysis.flow import Flow
from mprewrite.ir.graph import RESULT, Slot
from mprewrite.ir.retyping import drop_idle_casts, reconcile, retype


def retype_ops(flow: Flow, slots: list[Slot], dtype: int) -> None:
    if any(slot.node.op in ops.CONTAINER_OPS for slot in slots):
        _forget_element_types(flow, set(slots))
    retype(slots, dtype)
    for graph in dict.fromkeys(slot.node.graph for slot in slots):
        reconcile(graph)
        drop_idle_casts(graph)


def _forget_element_types(flow: Flow, retyped: set[Slot]) -> None:
    """Importers check a list's recorded element type against its ops, and infer it again if there is none."""
    for container in find_containers(flow):
        if any(slot in retyped for slots in container.elements.values() for slot in slots):
            for handle in container.handles:
                for node in (handle.node, *(use.node for use in handle.uses if use.node.op == RESULT)):
                    node.proto.ClearField("experimental_type")
                    if parameter := node.graph.parameters.get(node):
                        parameter.definition.ClearField("handle_data")
                        parameter.definition.ClearField("experimental_full_type")
