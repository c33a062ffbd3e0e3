"""Telling a norm's variables, which may be folded away, from settings such as a temperature, which must stay live."""

from __future__ import annotations

import math

from mprewrite import ops
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.known import Known


def has_scalar_variable(value: Value, known: Known, features: int) -> bool:
    """Return whether a known tensor depends on a variable that holds one number for all of so many features."""
    shapes = (variable.shape or () for variable in known.variables_behind(value))
    return any(not shape or math.prod(shape) == 1 < features for shape in shapes)


def is_norm_factor(value: Value, known: Known) -> bool:
    """Return whether a known tensor is computed from the root of a variable, as a norm's divisor is."""

    def exponent(node: Node) -> float | None:
        return known.number(node.inputs[1]) if node.op == "Pow" else ops.record(node.op).exponent

    return any(exponent(node) in (0.5, -0.5) and known.variables_behind(node.output) for node in known.steps_to(value))


def has_setting(value: Value, known: Known) -> bool:
    """Return whether a known tensor depends on a scalar variable, or on a vector outside any norm."""
    shapes = [variable.shape or () for variable in known.variables_behind(value)]
    lengths = [math.prod(shape) for shape in shapes if math.prod(shape) == max(shape, default=1)]
    return 1 in lengths or (bool(lengths) and not is_norm_factor(value, known))
