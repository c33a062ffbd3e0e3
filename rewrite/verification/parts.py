"""Dividing the half ops behind some outputs into parts, which the search measures and pins as wholes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from mprewrite import ops
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.implementations import alternatives
from mprewrite.analysis.multiply_adds import MultiplyAdds
from mprewrite.analysis.training.steps import Training
from mprewrite.ir.dtypes import BOOL, FLOATS, INTEGERS
from mprewrite.ir.graph import ARGUMENT, Node, NodeKey, Use, Value
from mprewrite.ops.schema import Math
from mprewrite.passes.precision.plan import Plan

_COST_OF_ALL_LIGHT_OPS = 0.25  # Beside 1 for all the matmuls: in float32 they move more bytes, and need casts.
_EXACT = ops.computing(Math.MAXIMUM, Math.MINIMUM, Math.ABSOLUTE, Math.NEGATE)  # Their results need no rounding.
_ONLY_PASS_ON = ops.STORED | ops.SHAPE_READERS | ops.CALLERS | {ARGUMENT}


@dataclass(eq=False)
class Part:
    """A layer's matmul, or else the light ops from there to the next matmuls."""

    layer: int
    is_matmul: bool
    leads_to_choice: bool  # Whether a ranking, a comparison or an index is computed from it.
    keys: list[NodeKey] = field(default_factory=list)
    cost: float = 0.0  # What keeping it in float32 gives up, as a share of the work.


def find_parts(training: Training, plan: Plan, fed: list[Value], outputs: list[Value]) -> list[Part]:
    """Return the parts from inputs to outputs, with those of one branch together."""
    flow = training.flow
    values = _in_order(flow, outputs)
    varying = flow.downstream(fed, _reads_elements)
    chosen_from = flow.upstream((use.value for v in values for use in _choices(v.node)), _reads_elements)
    # One pin in a Keras LSTM or GRU keeps all of its cuDNN form float32, so such a function is a single part.
    fused = {graph: called for called in alternatives(flow.model) for graph in flow.with_callees([called])}
    layers: dict[Value, int] = {}
    parts: dict[object, Part] = {}
    members: dict[NodeKey, tuple[Part, Value]] = {}
    for position, value in enumerate(values, 1):
        node, leads = value.node, value in chosen_from
        is_matmul = node.op in ops.HALF_BY_DEFAULT or node.graph in fused
        inherited = (layers.get(use.value, 0) for use in flow.sources(value) if _reads_elements(use))
        layer = layers[value] = position if is_matmul else max(inherited, default=0)
        # What only moves a weight takes the dtype of the op that reads it.
        rounds = node.op not in _ONLY_PASS_ON and (value in varying or node.op not in ops.MOVEMENT)
        if rounds and plan.is_half(node) and node.key not in members:
            part = parts.setdefault(fused.get(node.graph, (layer, is_matmul, leads)), Part(layer, is_matmul, leads))
            part.keys.append(node.key)
            members[node.key] = part, value
    _add_costs(list(members.values()), MultiplyAdds(flow, training.use))
    return sorted(parts.values(), key=lambda part: (part.layer, not part.is_matmul))


def _add_costs(members: list[tuple[Part, Value]], sizes: MultiplyAdds) -> None:
    """Charge each part for its results: a matmul's by its multiply-adds, and a light op's by its size."""
    heavy = [(part, sizes.of(v.node)) for part, v in members if v.node.op in ops.HALF_BY_DEFAULT]
    light = [(part, sizes.elements(v) * sizes.repeats(v.node)) for part, v in members if not part.is_matmul]
    for amounts, whole in ((heavy, 1.0), (light, _COST_OF_ALL_LIGHT_OPS)):
        total = sum(amount for _, amount in amounts) or 1
        for part, amount in amounts:
            part.cost += whole * amount / total


def rounding_places(nodes: list[Node], plan: Plan, parts: list[Part]) -> list[tuple[int, Value | Use]]:
    """Return the operands and results that these nodes round in half, each with the position of its part."""
    rows = {key: row for row, part in enumerate(parts) for key in part.keys}
    places: list[tuple[int, Value | Use]] = []
    for node in (node for node in nodes if node.key in rows):
        row, slots = rows[node.key], plan.half_slots(node)
        operands = [use for use in node.reads() if use.slot in slots and use.dtype in FLOATS and carries_numbers(use)]
        foreign = [use for use in operands if rows.get(use.value.node.key) != row and not use.value.port.is_ref]
        results = [value for value in node.outputs if value.slot in slots and value.dtype in FLOATS]
        if node.op in _EXACT:
            places += [(row, use) for use in foreign]
        elif node.op not in ops.MOVEMENT:
            places += [*((row, use) for use in foreign), *((row, value) for value in results)]
        elif node.op not in ops.V1_CONTROL_FLOW and (foreign or not operands):
            places += [(row, value) for value in results]  # That spares rounding a whole table for a few rows.
    return places


def _reads_elements(use: Use) -> bool:
    return use.node.op not in ops.SHAPE_READERS


def _choices(node: Node) -> Iterator[Use]:
    """Yield the operands of which the least change may make the node's result jump."""
    op = ops.record(node.op)
    is_discrete = op.math is Math.ROUND or any(v.dtype in INTEGERS or v.dtype == BOOL for v in node.outputs)
    if is_discrete and node.op not in ops.CALLERS | ops.MOVEMENT:
        yield from filter(carries_numbers, node.reads())


def _in_order(flow: Flow, outputs: list[Value]) -> list[Value]:
    """Return all that the outputs are computed from, depth first, each after its operands."""
    ordered, entered = [], set[Value]()
    pending = [(value, False) for value in reversed(outputs)]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            ordered.append(value)
        elif value not in entered:
            entered.add(value)
            operands = [use.value for use in flow.sources(value)]
            pending += [(value, True), *((operand, False) for operand in reversed(operands))]
    return ordered
