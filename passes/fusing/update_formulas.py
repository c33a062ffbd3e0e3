"""Stating what a write does to a weight and its optimizer slots, as polynomials in their values and a gradient."""

from __future__ import annotations

from mprewrite import ops
from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import RESULT, Node, Value
from mprewrite.ops.families import IN_AN_UPDATE
from mprewrite.passes.fusing.layers import Literals
from mprewrite.passes.simplify.editor import Editor

READ, ASSIGN = "ReadVariableOp", "AssignVariableOp"
SIGNS = {ASSIGN: 0, "AssignAddVariableOp": 1, "AssignSubVariableOp": -1}
GRADIENT, WEIGHT, ROOT = term(gradient=1), term(weight=1), term(root=1)
_MOST_STEPS, _MOST_TERMS, _MOST_SLOTS = 64, 12, 3


class NoFormula(Exception):
    """The update is not arithmetic on the gradient, the weight, its slots and scalars alone."""


def accesses_to(handle: Value) -> list[Node]:
    """Return the ops that take a variable. A loop's body also hands it on to the next iteration, which is no access."""
    return [use.node for use in handle.uses if use.node.op != RESULT]


class OptimizerSlot:
    """A variable that one op of the graph writes, and that only the update reads."""

    def __init__(self, write: Node, number: int) -> None:
        self.write, self.handle = write, write.inputs[0]
        self.old, self.new = term(**{f"old_{number}": 1}), term(**{f"new_{number}": 1})
        self.formula = term(0)  # Of its new value.


class UpdateFormulas:
    """States the `change` that a write makes to its weight. Raises NoFormula if it cannot. The unknowns are:

    - `gradient`, the given tensor, and `weight`, the variable before the write;
    - the old and the new value of each of the `slots`;
    - `root`, the square root of `radicand`, and `divisor`, which stands for the sum `divided_by`;
    - one for each of the `scalars` that is no constant.
    """

    def __init__(self, write: Node, gradient: Value | None, editor: Editor) -> None:
        self.write, self.gradient, self._editor, self._literals = write, gradient, editor, Literals(editor)
        self.handle = write.inputs[0]
        self.slots: list[OptimizerSlot] = []
        self.scalars: dict[Value, str] = {}
        self.radicand = self.divided_by = term(0)
        self.steps: dict[Value, Polynomial] = {}  # The tensors that the writes compute, reads included.
        self._visits = 0
        self.change = self._change(write)

    def coefficients(self, formula: Polynomial, *products: Polynomial) -> list[Polynomial] | None:
        """Return what multiplies each product of tensors, if the formula is the sum of such terms. One may be 0."""
        tensors = formula.unknowns.union(*(each.unknowns for each in products)) - set(self.scalars.values())
        found = [formula.factor_of(**dict.fromkeys(tensors, 0) | dict(*each.terms)) for each in products]
        return found if sum(len(each.terms) for each in found) == len(formula.terms) else None

    def _change(self, write: Node) -> Polynomial:
        """Return what is added to the weight. Taking the weight from its new value would lose a weak decay."""
        value, sign = write.inputs[1], SIGNS[write.op]
        total = self._computed(value)
        if sign:
            return total * term(sign)
        if value.node.op not in ("Sub", "Add", "AddV2") or self._of(value.node.inputs[0]) is not WEIGHT:
            raise NoFormula
        return self._of(value.node.inputs[1]) * term(-1 if value.node.op == "Sub" else 1)

    def _of(self, value: Value) -> Polynomial:
        if value is not self.gradient and self._editor.shapes.of(value) != ():
            writes = (use.node for use in value.uses if use.node.op == ASSIGN and use.node is not self.write)
            if (write := next(writes, None)) and write.inputs[0] is not self.handle:
                return self._slot(write.inputs[0]).new
        return self._computed(value)

    def _computed(self, value: Value) -> Polynomial:
        if value is self.gradient:
            return GRADIENT
        if self._editor.shapes.of(value) == ():
            number = self._literals.of(value)
            if number is None:
                return term(**{self.scalars.setdefault(value, f"scalar_{len(self.scalars):02}"): 1})
            return term(float(number))
        if value not in self.steps:
            self._visits += 1
            node = value.node
            if self._visits > _MOST_STEPS or value.dtype != FLOAT32 or self._editor.is_selected(node):
                raise NoFormula
            self.steps[value] = self._read(node) if node.op == READ else self._arithmetic(node)
            if len(self.steps[value].terms) > _MOST_TERMS:
                raise NoFormula
        return self.steps[value]

    def _read(self, read: Node) -> Polynomial:
        """A function orders each read after the latest write of its variable, and before the next."""
        handle = read.inputs[0]
        if handle is self.handle:
            earlier = [each for each in self.write.controls if each.op != READ and handle in each.inputs]
            if read in self.write.controls and set(earlier) <= set(read.controls):
                return WEIGHT
            raise NoFormula
        slot = self._slot(handle)
        if (read in slot.write.controls) == (slot.write in read.controls):
            raise NoFormula
        return slot.old if read in slot.write.controls else slot.new

    def _slot(self, handle: Value) -> OptimizerSlot:
        if known := next((slot for slot in self.slots if slot.handle is handle), None):
            return known
        others = [node for node in accesses_to(handle) if node.op != READ]
        if len(others) != 1 or others[0].op not in SIGNS or len(self.slots) == _MOST_SLOTS:
            raise NoFormula
        self.slots.append(slot := OptimizerSlot(others[0], len(self.slots)))
        value, sign = self._computed(slot.write.inputs[1]), SIGNS[slot.write.op]
        slot.formula = slot.old + value * term(sign) if sign else value
        return slot

    def _arithmetic(self, node: Node) -> Polynomial:
        if node.op not in IN_AN_UPDATE:
            raise NoFormula
        operands = list(map(self._of, node.inputs))
        exponent = operands[1].coefficient() if node.op == "Pow" else ops.record(node.op).exponent
        match node.op, operands:
            case "Identity", [a]:
                return a
            case "Neg", [a]:
                return -a
            case "Add" | "AddV2", [a, b]:
                return a + b
            case "Sub", [a, b]:
                return a - b
            case "Mul", [a, b]:
                return a * b
            case "RealDiv", [a, b]:
                return a * self._inverse(b)
            case _, [a, *rest] if not any(each.unknowns for each in rest):
                return self._power(a, exponent)
        raise NoFormula

    def _power(self, base: Polynomial, exponent: float | None) -> Polynomial:
        if exponent == 2:
            return base * base
        if exponent == -1:
            return self._inverse(base)
        if exponent not in (0.5, -0.5) or self.radicand.terms:
            raise NoFormula
        self.radicand = base
        return term(root=int(2 * exponent))

    def _inverse(self, formula: Polynomial) -> Polynomial:
        if inverse := formula.inverse():
            return inverse
        if self.divided_by.terms or not formula.terms:
            raise NoFormula
        self.divided_by = formula
        return term(divisor=-1)
