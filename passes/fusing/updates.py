"""Replacing an optimizer's arithmetic with the fused op that computes the same formula."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Match:
    """An update that decays its weight, or runs a fused op, or does both in that order."""

    update: UpdateFormulas
    decay: Polynomial  # The share of itself that the weight gains.
    fused: Fused | None
    region: dict[Node, None]  # The ops that go: the writes, their reads, and what is computed from those.


def fuse_updates(graph: Graph, editor: Editor) -> Iterator[str]:
    """Fuse the updates of a function's trainable weights, and yield the kind of each.

    Only a function states the order of its reads and writes, which tells a slot's old value from its new one.
    """
    variables_at, scalars = editor.context.analyses.use.variables_at, SharedScalars(editor)
    # Slots are written before their weight, and would be taken for weights if they are marked as trainable too.
    for write in reversed([node for node in graph if node.op in SIGNS and node.type_of("dtype") == FLOAT32]):
        weights = variables_at.get(write.inputs[0], []) if write.inputs else []
        shape = weights[0].shape if len(weights) == 1 and weights[0].trainable is not False else None
        if shape and min(shape) > 0 and (match := _best_match(write, shape, editor)):
            _replace(match, _UpdateWriter(match.update, shape, editor, scalars), editor)
            yield match.fused.kind if match.fused else "weight decay"


def _best_match(write: Node, shape: Shape, editor: Editor) -> _Match | None:
    """Return the match with the most slots. It takes in one factor of the gradient at most: the next may unscale it."""
    matches = []
    for gradient in _possible_gradients(write, editor):
        with suppress(NoFormula):
            if match := _match(UpdateFormulas(write, gradient, editor), shape, editor):
                if len(match.update.slots) > 1 or gradient is None:
                    return match
                matches.append(match)
    return max(matches, key=lambda each: (len(each.update.slots), not each.fused or each.fused.has_rate), default=None)


def _possible_gradients(write: Node, editor: Editor) -> Iterable[Value | None]:
    """Return the tensors that a write may take for its gradient: none, those that are squared, then nearest first."""
    values = [write.inputs[1]]
    for value in values:  # Grows as it is walked.
        node = value.node
        is_open = node.op in IN_AN_UPDATE and not looks_backward(node)
        before = node.inputs if is_open else [each.inputs[1] for each in node.controls if each.op in SIGNS]
        if len(values) < _MOST_CANDIDATES and (is_open or node.op == READ):
            values += [each for each in before if each not in values and editor.shapes.of(each) != ()]
    squared = [value.node.inputs[0] for value in values if value.node.op == "Square"]
    return dict.fromkeys([None, *squared, *(value for value in values if value.node.op != READ)])


def _match(update: UpdateFormulas, shape: Shape, editor: Editor) -> _Match | None:
    rest = update.change.factor_of(weight=0)
    decays, fused = update.coefficients(update.change - rest, WEIGHT), next(fused_forms(update, rest), None)
    if not decays or not (fused or (decays[0].terms and not rest.terms and not update.slots)):
        return None
    writes = [update.write, *(slot.write for slot in update.slots)]
    region = dict.fromkeys([*writes, *_stateful_steps(update, writes)])
    return _Match(update, decays[0], fused, region) if _is_private(update, region, shape, editor) else None


def _replace(match: _Match, writer: _UpdateWriter, editor: Editor) -> None:
    region = match.region
    awaited = [before for node in region for before in node.controls if before not in region]
    added = [writer.decay(match.decay, awaited)] if match.decay.terms else []
    for node in added + ([writer.fused(match.fused)] if match.fused else []):
        node.add_control(*awaited)
        always_run(node)
        awaited = [node]
    for user in [user for node in region for user in node.control_users if user not in region]:
        user.add_control(*awaited)
    operands = [value.node for node in region for value in node.inputs if value.node not in region]
    match.update.write.graph.remove(region)
    editor.discard_ordered(operands)


def _stateful_steps(update: UpdateFormulas, writes: list[Node]) -> list[Node]:
    """Return the update's ops that must go with its writes: its reads, and what is computed from them."""
    steps = {value.node for value in update.steps}
    reads = [value.node for value in update.steps if value.node.op == READ]
    # A write's Python function returns a read, which is traced even if nothing takes it.
    unused = [use.node for slot in update.slots for use in slot.handle.uses if use.node not in writes]
    return list(closure([*reads, *unused], lambda node: (each for each in node.successors() if each in steps)))


def _is_private(update: UpdateFormulas, region: dict[Node, None], shape: Shape, editor: Editor) -> bool:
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
