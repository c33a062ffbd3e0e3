"""Replacing an optimizer's arithmetic with the fused ops that compute the same formula."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

from mprewrite.analysis.training.backward_passes import in_build_order
from mprewrite.analysis.training.scaled_region import looks_backward, tainted_by
from mprewrite.analysis.training.temporary_changes import TemporaryChanges
from mprewrite.edit.builder import Builder, state_shape
from mprewrite.edit.functions import always_run
from mprewrite.idioms.polynomials import Polynomial
from mprewrite.ir.dtypes import FLOAT32, INT32
from mprewrite.ir.graph import Graph, Node, Shape, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ops.families import IN_AN_UPDATE
from mprewrite.passes.fusing.editor import StepEditor
from mprewrite.passes.fusing.optimizers import Call, Fused, fused_forms
from mprewrite.passes.fusing.scalars import SharedScalars
from mprewrite.passes.fusing.update_formulas import GRADIENT, READ, SIGNS, NoFormula, UpdateFormulas, accesses_to

_MOST_CANDIDATES = 48


@dataclass(frozen=True)
class _Match:
    update: UpdateFormulas
    fused: Fused
    region: dict[Node, None]  # The ops that go: the writes, their reads, and what is computed from those.


def fuse_updates(editor: StepEditor, graphs: Iterable[Graph]) -> Iterator[str]:
    """Fuse the updates of trainable weights in these functions, and yield the kind of each.

    Only a function states the order of its reads and writes, which tells a slot's old value from its new one.
    """
    editor.settle()
    variables_at, fusable = editor.context.analyses.use.variables_at, _Fusable(editor)
    for graph in graphs:
        scalars = SharedScalars(editor)
        # Slots are written before their weight, and would be taken for weights if they are marked as trainable too.
        for write in reversed([node for node in graph if node.op in SIGNS and node.type_of("dtype") == FLOAT32]):
            weights = variables_at.get(write.inputs[0], []) if write.inputs else []
            shape = weights[0].shape if len(weights) == 1 and weights[0].trainable is not False else None
            match = _best_match(write, shape, editor) if shape and min(shape) > 0 else None
            if shape and match and fusable.allows(match, weights[0]):
                _Replacer(match, shape, editor, scalars).replace()
                yield match.fused.kind


class _Fusable:
    """Tells updates from writes that only look like them. A skipped step would hold those back once they are fused."""

    def __init__(self, editor: StepEditor) -> None:
        flow, use = editor.flow, editor.context.analyses.use
        writes = use.live_writes()
        order = {node: place for place, node in enumerate(in_build_order(flow))}
        pairs = TemporaryChanges(flow, use, writes, order).pairs
        self._temporary = {write for pair in pairs for write in (pair.change, pair.undo)}
        backward = (value for node in flow.live_nodes if looks_backward(node) for value in node.outputs)
        self._gradients = tainted_by(backward, flow)
        self._trained = {v for write, each in writes.items() if write.inputs[-1] in self._gradients for v in each}

    def allows(self, match: _Match, weight: Variable) -> bool:
        """Return whether it is a lasting change to a weight that a gradient or an optimizer's slots train."""
        update = match.update
        if update.gradient in self._gradients or len(update.slots) > 1:
            self._trained.add(weight)
        return weight in self._trained and self._temporary.isdisjoint(match.region)


def _best_match(write: Node, shape: Shape, editor: StepEditor) -> _Match | None:
    """Return the match with the most slots. It takes in one factor of the gradient at most: the next may unscale it."""
    matches = []
    for gradient in _possible_gradients(write, editor):
        with suppress(NoFormula):
            update = UpdateFormulas(write, gradient, editor)
            fused = next(fused_forms(update), None)
            if fused and _is_private(update, region := _region(update), shape, editor):
                matches.append(_Match(update, fused, region))
                if len(update.slots) > 1 or gradient is None:
                    break
    return max(matches, key=lambda each: (len(each.update.slots), each.fused.has_rate), default=None)


def _possible_gradients(write: Node, editor: StepEditor) -> Iterable[Value | None]:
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


def _region(update: UpdateFormulas) -> dict[Node, None]:
    """Return the update's writes, every read of its slots, its own reads of the weight, and the steps after those."""
    steps = {value.node for value in update.steps}
    accesses = [node for slot in update.slots for node in accesses_to(slot.handle)]
    accesses += [update.write, *(value.node for value in update.steps if value.node.op == READ)]
    return closure(accesses, lambda node: (each for each in node.successors() if each in steps))


def _is_private(update: UpdateFormulas, region: dict[Node, None], shape: Shape, editor: StepEditor) -> bool:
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


class _Replacer:
    """Puts the fused ops in the place of one weight's update."""

    def __init__(self, match: _Match, shape: Shape, editor: StepEditor, scalars: SharedScalars) -> None:
        self._match, self._shape, self._editor, self._scalars = match, shape, editor, scalars
        self._builder, region = Builder.beside(match.update.write), match.region
        self._awaited = [before for node in region for before in node.controls if before not in region]

    def replace(self) -> None:
        region, old = self._match.region, self._match.update.write
        for call in self._match.fused.writes:
            write = self._builder.node(call.op, *map(self._operand, call.operands), T=FLOAT32, **call.attrs)
            write.origin = old.origin
            write.add_control(*self._awaited)
            always_run(write)
            self._awaited = [write]
        for user in [user for node in region for user in node.control_users if user not in region]:
            user.add_control(*self._awaited)
        self._editor.place_at([old])
        operands = [value.node for node in region for value in node.inputs if value.node not in region]
        old.graph.remove(region)
        self._editor.discard_ordered(operands)

    def _operand(self, operand: Value | Polynomial | Call) -> Value:
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, Polynomial):
            return self._gradient() if operand is GRADIENT else self._scalar(operand)
        operands = list(map(self._operand, operand.operands))
        if operand.op != READ:
            return self._step(operand.op, *operands)
        read = self._builder.node(READ, *operands, dtype=FLOAT32)
        read.add_control(*self._awaited)
        return state_shape(read.output, self._shape)

    def _gradient(self) -> Value:
        gradient = self._match.update.gradient
        assert gradient is not None
        if self._editor.shapes.of(gradient) == self._shape:
            return gradient
        return self._step("BroadcastTo", gradient, self._builder.constant(self._shape, INT32))

    def _scalar(self, formula: Polynomial) -> Value:
        tensors = {name: self._scalars.first_like(value) for value, name in self._match.update.scalars.items()}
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
        is_scalar = all(self._editor.shapes.of(each) == () for each in operands)
        result = state_shape(self._builder.value(op, *operands), () if is_scalar else self._shape)
        return self._scalars.first_like(result)
