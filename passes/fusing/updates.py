"""Replacing an optimizer's arithmetic with the fused op that computes the same formula."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce

from mprewrite.analysis.training.scaled_region import looks_backward
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.functions import always_run
from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.ir.dtypes import FLOAT32, INT32
from mprewrite.ir.graph import Graph, Node, Shape, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops.families import IN_AN_UPDATE
from mprewrite.passes.fusing.optimizers import Fused, OverRoot, fused_forms
from mprewrite.passes.fusing.scalars import SharedScalars
from mprewrite.passes.fusing.update_formulas import GRADIENT, READ, SIGNS, WEIGHT, NoFormula, Slot, UpdateFormulas
from mprewrite.passes.simplify.editor import Editor

_MOST_CANDIDATES = 48


def fuse_updates(graph: Graph, editor: Editor) -> Iterator[str]:
    """Fuse the updates of a function's trainable weights, and yield the kind of each.

    Only a function states the order of its reads and writes, which tells a slot's old value from its new one.
    """
    variables_at, scalars = editor.context.analyses.use.variables_at, SharedScalars(editor)
    # Slots are written before their weight, and would be taken for weights if they are marked as trainable too.
    for write in reversed([node for node in graph if node.op in SIGNS and node.type_of("dtype") == FLOAT32]):
        weights = variables_at.get(write.inputs[0], []) if write.inputs else []
        if len(weights) == 1 and weights[0].trainable is not False and (shape := weights[0].shape) and min(shape) > 0:
            for update in _readings(write, shape, editor):
                (decay,) = update.coefficients(_terms_with_weight(update.change), WEIGHT) or [None]
                if decay is not None and (kind := _fuse(update, decay, shape, editor, scalars)):
                    yield kind
                    break


def _terms_with_weight(change: Polynomial) -> Polynomial:
    return change - change.factor_of(weight=0)


def _readings(write: Node, shape: Shape, editor: Editor) -> Iterator[UpdateFormulas]:
    """Yield the write's formulas for each tensor that could be the gradient: one that is squared, then the farthest."""
    values = [write.inputs[1]]
    for value in values:  # Grows as it is walked.
        node = value.node
        is_open = node.op in IN_AN_UPDATE and not looks_backward(node)
        before = node.inputs if is_open else [each.inputs[1] for each in node.controls if each.op in SIGNS]
        if len(values) < _MOST_CANDIDATES and (is_open or node.op == READ):
            values += [each for each in before if each not in values and editor.shapes.of(each) != ()]
    squared = [value.node.inputs[0] for value in values if value.node.op == "Square"]
    for gradient in dict.fromkeys([None, *squared, *(value for value in values[::-1] if value.node.op != READ)]):
        try:
            yield UpdateFormulas(write, gradient, editor)
        except NoFormula:
            continue


def _fuse(update: UpdateFormulas, decay: Polynomial, shape: Shape, editor: Editor, scalars: SharedScalars) -> str:
    """Replace the update if an op computes it, and return its kind, or else ""."""
    change = update.change.factor_of(weight=0)
    fused = next(fused_forms(update, change), None)
    is_decay_alone = bool(decay.terms) and not change.terms and not update.slots
    writes = [update.write, *(slot.write for slot in update.slots)]
    region = dict.fromkeys([*writes, *_stateful_steps(update, writes)])
    if not (fused or is_decay_alone) or not _is_private(update, region, writes, shape, editor):
        return ""
    writer = _UpdateWriter(update, shape, editor, scalars)
    awaited = [before for node in region for before in node.controls if before not in region]
    added = [*([writer.decay(decay, awaited)] if decay.terms else []), *([writer.fused(fused)] if fused else [])]
    for node in added:
        node.add_control(*awaited)
        always_run(node)
        awaited = [node]
    for user in [user for node in region for user in node.control_users if user not in region]:
        user.add_control(added[-1])
    operands = [value.node for node in region for value in node.inputs if value.node not in region]
    update.write.graph.remove(region)
    editor.discard_ordered(operands)
    return fused.kind if fused else "weight decay"


def _stateful_steps(update: UpdateFormulas, writes: list[Node]) -> list[Node]:
    """Return the update's ops that must go with its writes: its reads, and what is computed from them."""
    steps = {value.node for value in update.steps}
    reads = [value.node for value in update.steps if value.node.op == READ]
    # A write's Python function returns a read, which is traced even if nothing takes it.
    unused = [use.node for slot in update.slots for use in slot.handle.uses if use.node not in writes]
    return list(closure([*reads, *unused], lambda node: (each for each in node.successors() if each in steps)))


def _is_private(
    update: UpdateFormulas, region: dict[Node, None], writes: list[Node], shape: Shape, editor: Editor
) -> bool:
    """Return whether the writes can become one op: nothing else sees a slot, and nothing must run between them."""
    variables_at = editor.context.analyses.use.variables_at
    slots = [variable for slot in update.slots for variable in variables_at.get(slot.handle, [])]
    if len(slots) != len(update.slots) or any(slot.shape != shape for slot in slots):
        return False
    if any(editor.is_named(node) or editor.is_selected(node) for node in region):
        return False
    if any(use.node not in region for node in region for value in node.outputs for use in value.uses):
        return False
    waiting = (user for node in region for user in node.control_users if user not in region)
    return closure(waiting, Node.successors).keys().isdisjoint(region)


class _UpdateWriter:
    """Adds the ops of one weight's update."""

    def __init__(self, update: UpdateFormulas, shape: Shape, editor: Editor, scalars: SharedScalars) -> None:
        self._update, self._shape, self._editor, self._scalars = update, shape, editor, scalars
        self._builder, self._handle = Builder.beside(update.write), update.write.inputs[0]

    def decay(self, factor: Polynomial, awaited: list[Node]) -> Node:
        read = self._builder.node(READ, self._handle, dtype=FLOAT32)
        read.add_control(*awaited)
        weight = state_shape(read.output, self._shape)
        return self._builder.node("ResourceApplyGradientDescent", self._handle, self._operand(-factor), weight)

    def fused(self, fused: Fused) -> Node:
        node = self._builder.node(fused.op, self._handle, *map(self._operand, fused.operands), T=FLOAT32, **fused.attrs)
        node.origin = self._update.write.origin
        return node

    def _operand(self, operand: Slot | Polynomial | OverRoot) -> Value:
        if isinstance(operand, Slot):
            return operand.handle
        if isinstance(operand, OverRoot):
            scalar = self._operand(operand.scalar)
            if operand.radicand.is_close(term(), 0):
                return scalar
            return self._step("Mul", scalar, self._step("Rsqrt", self._operand(operand.radicand)))
        return self._gradient() if operand is GRADIENT else self._scalar(operand)

    def _gradient(self) -> Value:
        gradient = self._update.gradient
        assert gradient is not None
        if self._editor.shapes.of(gradient) == self._shape:
            return gradient
        sizes = self._builder.constant(self._shape, INT32)
        return state_shape(self._builder.value("BroadcastTo", gradient, sizes), self._shape)

    def _scalar(self, formula: Polynomial) -> Value:
        tensors = {name: self._scalars.first_like(value) for value, name in self._update.scalars.items()}
        products = []
        for powers, number in formula.terms.items() or [((), 0.0)]:
            factors = [tensors[name] for name, power in powers for _ in range(power)]
            if number != 1 or not factors:
                factors.append(self._scalars.first_like(self._builder.constant(number, FLOAT32)))
            product = reduce(lambda a, b: self._step("Mul", a, b), factors)
            divisors = (tensors[name] for name, power in powers for _ in range(-power))
            products.append(reduce(lambda a, b: self._step("RealDiv", a, b), divisors, product))
        return reduce(lambda a, b: self._step("AddV2", a, b), products)

    def _step(self, op: str, *operands: Value) -> Value:
        return self._scalars.first_like(state_shape(self._builder.value(op, *operands), ()))
