"""Spelling GELU with the fewest ops, and with those that runtimes have fast kernels for."""

from __future__ import annotations

import math
from typing import NamedTuple

from mprewrite.analysis.attention import SATURATING_ATTR
from mprewrite.edit.builder import Builder
from mprewrite.ir.dtypes import FLOAT32
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.editor import ADDS, Editor, either_way, other_input
from mprewrite.passes.simplify.known import Known

_DEEPEST = 6  # GELU's cubic is four ops deep.
_ROOT_OF_HALF = math.sqrt(0.5)
_ROUNDING = 2**-8  # The most by which bfloat16, the coarser format, changes a number.
Polynomial = dict[int, float]  # The coefficient of each power of one tensor.


class _Product(NamedTuple):
    """`coefficient * operand * gate`, where the gate is a function of the operand."""

    result: Value
    coefficient: float
    operand: Value


class _Gelus:
    def __init__(self, editor: Editor, known: Known) -> None:
        self._editor, self._known = editor, known

    def run(self) -> None:
        editor = self._editor
        for node in editor.nodes({"Erfc", "Tanh"}):
            gate = node.output if node.op == "Erfc" else self._plus_one(node.output)
            if not gate or not (product := self._product(gate)):
                continue
            inner = self._polynomial(node.inputs[0], product.operand, _DEEPEST)
            if inner and (set(inner) == {1} if node.op == "Erfc" else _is_gelu_cubic(inner)):
                spell = _with_erf if node.op == "Erfc" else _with_sigmoid
                editor.replace(product.result, spell(Builder.beside(product.result.node), product, inner))

    def restore(self) -> None:
        editor = self._editor
        for node in editor.nodes({"Erf", "Erfc"}):
            gate, sign = (node.output, -1) if node.op == "Erfc" else (self._plus_one(node.output), 1)
            if not gate or not (product := self._product(gate)):
                continue
            inner = self._polynomial(node.inputs[0], product.operand, _DEEPEST) or {}
            if set(inner) == {1} and math.isclose(inner[1], sign * _ROOT_OF_HALF, rel_tol=_ROUNDING):
                editor.replace(product.result, _for_tflite(Builder.beside(product.result.node), product.operand))

    def _plus_one(self, value: Value) -> Value | None:
        use = self._editor.sole_reader(value)
        return use.node.output if use and use.node.op in ADDS and self._known.number(other_input(use)) == 1 else None

    def _product(self, gate: Value) -> _Product | None:
        """Follow the gate through products, up to the one that brings in a tensor."""
        coefficient, operand = 1.0, None
        while (use := self._editor.sole_reader(gate)) and use.node.op == "Mul":
            factor = other_input(use)
            if (number := self._known.number(factor)) is not None and (not operand or coefficient == 1):
                coefficient *= number
            elif operand:
                break
            else:
                number, operand = self._unscaled(factor)
                coefficient *= number
            gate = use.node.output
        return _Product(gate, coefficient, operand) if operand and coefficient == 0.5 else None

    def _unscaled(self, value: Value) -> tuple[float, Value]:
        """Split a factor of one half off a tensor."""
        if product := self._editor.producer(value, "Mul"):
            for operand, factor in either_way(product):
                if self._known.number(factor) == 0.5 and self._editor.sole_reader(product.output):
                    return 0.5, self._editor.source(operand)
        return 1.0, self._editor.source(value)

    def _polynomial(self, value: Value, variable: Value, depth: int) -> Polynomial | None:
        value = self._editor.source(value)
        if value is variable:
            return {1: 1.0}
        if (number := self._known.number(value)) is not None:
            return {0: number}
        node = self._editor.producer(value, *ADDS, "Mul", "RealDiv", "Neg", "Square", "Pow")
        if not node or not depth:
            return None
        operands = [self._polynomial(operand, variable, depth - 1) for operand in node.inputs]
        return _combined(node, [operand for operand in operands if operand]) if all(operands) else None


def _is_gelu_cubic(inner: Polynomial) -> bool:
    """Return whether it is a*x + b*x**3, and saturates a tanh long before x**2 overflows in half."""
    return set(inner) == {1, 3} and all(0.01 < coefficient < 2 for coefficient in inner.values())


def _combined(node: Node, operands: list[Polynomial]) -> Polynomial | None:
    first, last = operands[0], operands[-1]
    if node.op in ADDS:
        return {power: first.get(power, 0) + last.get(power, 0) for power in first | last}
    if node.op == "Pow":
        return _times(_times(first, first), first) if last == {0: 3} else None
    if node.op == "RealDiv":
        return _times(first, {0: 1 / last[0]}) if set(last) == {0} and last[0] else None
    return _times(first, {0: -1.0} if node.op == "Neg" else last)


def _times(first: Polynomial, second: Polynomial) -> Polynomial:
    product: Polynomial = {}
    for power, coefficient in first.items():
        for other_power, other in second.items():
            product[power + other_power] = product.get(power + other_power, 0) + coefficient * other
    return product


def _with_erf(builder: Builder, product: _Product, inner: Polynomial) -> Value:
    """Return x/2 * (1 + erf(-u)), for x/2 * erfc(u)."""
    x = product.operand
    erf = builder.value("Erf", builder.value("Mul", x, builder.constant(-inner[1], FLOAT32)))
    gate = builder.value("AddV2", erf, builder.constant(1, FLOAT32))
    return builder.value("Mul", gate, builder.value("Mul", builder.constant(0.5, FLOAT32), x))


def _for_tflite(builder: Builder, x: Value) -> Value:
    """Return x/2 * (1 + erf(x / sqrt(2))). TFLite has no Erf, and finds GELU only with the factors in this order."""
    erf = builder.value("Erf", builder.value("Mul", x, builder.constant(_ROOT_OF_HALF, FLOAT32)))
    gate = builder.value("AddV2", erf, builder.constant(1, FLOAT32))
    return builder.value("Mul", builder.value("Mul", x, builder.constant(0.5, FLOAT32)), gate)


def _with_sigmoid(builder: Builder, product: _Product, inner: Polynomial) -> Value:
    """Return x * sigmoid(2u), for x/2 * (1 + tanh(u)). It needs no Pow, and loses no digits where tanh nears -1."""
    x = product.operand

    def step(op: str, first: Value, second: Value) -> Value:
        return builder.value(op, first, second, **{SATURATING_ATTR: True})

    squares = step("Mul", step("Mul", x, x), builder.constant(2 * inner[3], FLOAT32))
    slope = step("AddV2", squares, builder.constant(2 * inner[1], FLOAT32))
    return builder.value("Mul", x, builder.value("Sigmoid", step("Mul", x, slope)))


def respell_gelus(editor: Editor, known: Known) -> None:
    """Respell each GELU that is written with Erfc, or with Tanh and a cube."""
    _Gelus(editor, known).run()


def restore_gelus(editor: Editor, known: Known) -> None:
    """Give each exact GELU the spelling that TFLite's converter takes, and the constant that half had rounded."""
    _Gelus(editor, known).restore()
