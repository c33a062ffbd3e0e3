"""Restating the arithmetic around one call of a square root, Erf or Tanh as polynomials in the layer's input."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from operator import add, mul
from typing import Generic

from mprewrite.idioms.polynomials import Polynomial, term
from mprewrite.idioms.view import FLOAT32_TOLERANCE, Kind, Step, V, View, grows, number_in, only_reader, stays_inside

X, MEAN, MEAN_SQUARE, F = term(x=1), term(mean=1), term(mean_square=1), term(f=1)
VARIANCE = MEAN_SQUARE - MEAN * MEAN

_NO_FORMULA = frozenset({Kind.BATCH_NORM, Kind.REARRANGE, Kind.RESHAPE, Kind.SELECT, Kind.MATMUL})
# These bound the work for each call, which keeps matching linear in the size of the graph.
_DEEPEST, _MOST_STEPS, _MOST_ENDS, _MOST_TERMS = 24, 96, 24, 12
_MOST_MISSES = 4  # From `mean - x`, the way to x leads through the mean's ops.


class Formulas(Generic[V]):
    """States tensors as polynomials, with these unknowns:

    - `x`, the tensor `root`;
    - `mean` and `mean_square`, of x over `axes`;
    - `lag`, the mean less a copy of it that stops gradients. It is zero, but only its square has a gradient of zero;
    - `f`, the square root, Erf or Tanh of `argument`. `call` computes it, or its inverse, an Erfc or a sigmoid;
    - one for each of the `others`: tensors that are neither a number nor arithmetic on x, such as a gain.
    """

    def __init__(self, view: View[V], root: V, call: Step[V]) -> None:
        self._view, self.root, self._call = view, root, call
        self.axes: tuple[int, ...] = ()  # Counted from the end if the rank is known.
        self.tolerance = FLOAT32_TOLERANCE  # How far the numbers may have been rounded.
        self.others: dict[V, str] = {}
        self.argument = term(0)
        self._formulas: dict[V, Polynomial | None] = {root: X}
        self._steps: dict[V, Step[V]] = {}  # Of the tensors that have a formula.

    def of(self, value: V) -> Polynomial | None:
        """Return a tensor's formula, if it is arithmetic on x."""
        if value not in self._formulas and len(self._formulas) < _MOST_STEPS:
            self._formulas[value] = None
            step = _arithmetic(self._view, value)
            formula = self._result(step) if step and any(map(self.of, step.operands)) else None
            if step and formula and len(formula.terms) <= _MOST_TERMS:
                self._formulas[value], self._steps[value] = formula, step
        return self._formulas.get(value)

    def ends(self) -> Iterator[tuple[V, Polynomial]]:
        """Yield the tensors that could end a layer around the call, nearest first, with their formulas."""
        values = [self._call.result]
        for value in values:  # Grows as it is walked.
            if (formula := self.of(value)) and len(values) < _MOST_ENDS:
                yield value, formula
                readers = dict.fromkeys(self._view.readers(value))
                values += [reader for reader in readers if reader is not None and reader not in values]

    def steps_to(self, end: V) -> dict[V, Step[V]]:
        """Return the ops between the root and `end`, by their results."""
        steps, needed = {}, {end}
        for value, step in reversed(self._steps.items()):
            if value in needed:
                steps[value] = step
                needed.update(step.operands)
        return steps

    def is_replaceable(self, end: V, is_shared: bool = False) -> bool:
        """Return whether no operand broadcasts the root and, unless `is_shared`, nothing else reads what follows it."""
        steps, formula = self.steps_to(end), self.of(end) or X
        inner = (value for value in steps if value != end and self._formulas[value] is not X)
        others = {self.others[each] for step in steps.values() for each in step.operands if each in self.others}
        may_grow = others and (others - formula.unknowns or grows(self._view, self.root, end))
        return not may_grow and (is_shared or all(stays_inside(self._view, value, steps) for value in inner))

    def _operand(self, value: V) -> Polynomial:
        if formula := self.of(value):
            return formula
        if (number := number_in(self._view, value, self.root)) is not None and math.isfinite(number):
            self.tolerance = max(self.tolerance, self._view.tolerance(value))
            return term(number)
        return term(**{self.others.setdefault(value, f"other_{len(self.others):02}"): 1})

    def _result(self, step: Step[V]) -> Polynomial | None:
        operands = [self._operand(value) for value in step.operands]
        match step.kind, operands:
            case Kind.COPY, [a]:
                return a
            case Kind.STOP_GRADIENT, [a] if a.is_close(MEAN, self.tolerance):
                return a - term(lag=1)
            case Kind.NEGATE, [a]:
                return -a
            case Kind.ADD, _:
                return reduce(add, operands)
            case Kind.SUBTRACT, [a, b]:
                return a - b
            case Kind.MULTIPLY, [a, b]:
                return _product(a, b)
            case Kind.DIVIDE, [a, b] if inverse := b.inverse():
                return _product(a, inverse)
            case Kind.SQUARED_DIFFERENCE, [a, b]:
                return _product(a - b, a - b)
            case Kind.POWER, [a, *_]:
                return self._power(step, a)
            case Kind.MAXIMUM, _ if sum(bool(each.terms) for each in operands) == 1:
                total = reduce(add, operands)
                return total if self._is_variance(total) else None  # It is never negative.
            case Kind.MEAN | Kind.SUM, [a]:
                return self._reduction(step, a)
            case Kind.ERF | Kind.TANH, [a]:
                return self._called(step, a)
            case Kind.ERFC, [a] if self._called(step, a):
                return term() - F
            case Kind.SIGMOID, [a] if self._called(step, a * term(0.5)):
                return (F + term()) * term(0.5)
        return None

    def _called(self, step: Step[V], argument: Polynomial) -> Polynomial | None:
        if step.result != self._call.result:
            return None
        self.argument = argument
        return F

    def _power(self, step: Step[V], base: Polynomial) -> Polynomial | None:
        exponent = exponent_of(self._view, step, self.root)
        if exponent in (1, 2, 3):
            return _product(*[base] * int(exponent))
        if exponent in (0.5, -0.5) and self._called(step, base):
            return F if exponent > 0 else F.inverse()
        if exponent == 0.5 and base.is_close(VARIANCE, self.tolerance):
            return term(deviation=1)
        return base.inverse() if exponent == -1 else None

    def _is_variance(self, formula: Polynomial) -> bool:
        """Return whether it is a positive multiple of the variance."""
        factor = formula.coefficient(mean_square=1)
        return factor > 0 and formula.is_close(VARIANCE * term(factor), self.tolerance)

    def _reduction(self, step: Step[V], operand: Polynomial) -> Polynomial | None:
        shape = self._view.shape(self.root)
        axes = tuple(sorted({axis % len(shape) - len(shape) if shape else axis for axis in step.axes}))
        if self.axes not in ((), axes) or "x" not in operand.unknowns:
            return None
        mean = operand.substituted(MEAN_SQUARE, x=2).substituted(MEAN, x=1)
        if step.kind is Kind.SUM:
            sizes = [size for axis in axes if shape and isinstance(size := shape[axis], int)]
            if len(sizes) < len(axes):
                return None
            mean *= term(math.prod(sizes))
        if not mean.unknowns <= {"mean", "mean_square", "lag"}:
            return None
        self.axes = axes
        return mean


def formulas_around(view: View[V], call: Step[V]) -> list[Formulas[V]]:
    """Return the formulas for each tensor that could be the layer's input, the farthest from the call first.

    The call's argument depends on that tensor alone. As a layer reads its input twice, the nearest has two readers.
    """
    found: list[Formulas[V]] = []
    value: V | None = call.operands[0]
    misses = 0
    for _ in range(_DEEPEST):
        if value is None or misses > _MOST_MISSES:
            break
        step = _arithmetic(view, value)
        if (not step or step.kind is not Kind.COPY) and (found or _is_read_twice(view, value)):
            formulas = Formulas(view, value, call)
            if _depends_only_on(view, call, value) and formulas.of(call.result):
                found.insert(0, formulas)
            elif found:
                misses += 1
        value = next((each for each in step.operands if view.constant(each) is None), None) if step else None
    return found


def exponent_of(view: View[V], power: Step[V], beside: V) -> float | None:
    return power.number if len(power.operands) == 1 else number_in(view, power.operands[1], beside)


def _arithmetic(view: View[V], value: V) -> Step[V] | None:
    step = view.producer(value)
    return step if step and step.kind not in _NO_FORMULA else None


def _is_read_twice(view: View[V], value: V) -> bool:
    copy = only_reader(view, value)
    return _is_read_twice(view, copy.result) if copy and copy.kind is Kind.COPY else len(view.readers(value)) > 1


def _depends_only_on(view: View[V], call: Step[V], root: V) -> bool:
    """Return whether the call has only numbers and the root behind it. That is quicker to see than its formula."""
    values = list(call.operands)
    for value in values:  # Grows as it is walked.
        if value != root and number_in(view, value, root) is None:
            if not (step := _arithmetic(view, value)) or len(values) > _MOST_STEPS:
                return False
            values += [each for each in dict.fromkeys(step.operands) if each not in values]
    return True


def _product(*factors: Polynomial) -> Polynomial:
    return reduce(mul, factors).substituted(VARIANCE, deviation=2).substituted(term(0), lag=2)
