"""Short spellings of GELU and swish. Each computes its slope going forward, and keeps only that for its gradient."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

from mprewrite.analysis.marks import BOUNDED_ATTR, SATURATING_ATTR
from mprewrite.idioms.gelus import ERF_SLOPE, Gelu
from mprewrite.idioms.swishes import Swish
from mprewrite.ir.graph import Value
from mprewrite.passes.fusing.spelling import NodeWriter, Spelled, T, Write

_SATURATING, _BOUNDED = {SATURATING_ATTR: True}, {BOUNDED_ATTR: True}


@dataclass(frozen=True)
class Gated:
    """An activation x * gate(u), where u = linear * x + cubic * x**3, and the gate is a sigmoid or (1 + erf) / 2."""

    kind: str
    operands: tuple[Value, ...]
    inner: tuple[Value, ...]
    linear: float
    cubic: float = 0
    has_erf: bool = False

    @classmethod
    def of_gelu(cls, gelu: Gelu[Value]) -> Gated:
        if not gelu.cubic:
            return cls("GELU", (gelu.x,), gelu.inner, gelu.stretch * ERF_SLOPE, has_erf=True)
        return cls("GELU", (gelu.x,), gelu.inner, *gelu.sigmoid_terms)

    @classmethod
    def of_swish(cls, swish: Swish[Value]) -> Gated:
        return cls("swish", (swish.x,), swish.inner, swish.stretch)

    def spell(self, write: Write[T], operands: list[T]) -> Spelled[T]:
        (x,) = operands
        gate, rise = (self._with_erf if self.has_erf else self._with_sigmoid)(write, x)
        slope = write("AddV2", gate, rise)
        return Spelled([write("Mul", x, gate)], lambda backward, gradient: [backward("Mul", gradient, slope)])

    def build(self, write: NodeWriter) -> Spelled[Value]:
        return self.spell(write, list(self.operands))

    def _with_erf(self, write: Write[T], x: T) -> tuple[T, T]:
        """Return the gate, and x times the gate's derivative."""
        u, step = write("Mul", x, self.linear), partial(write, **_SATURATING)
        gate = write("AddV2", write("Mul", write("Erf", u), 0.5), 0.5)
        bell = step("Exp", step("Sub", -0.5 * math.log(math.pi), step("Square", u)), **_BOUNDED)
        return gate, write("Mul", u, bell)

    def _with_sigmoid(self, write: Write[T], x: T) -> tuple[T, T]:
        if not self.cubic:
            u = x if self.linear == 1 else write("Mul", x, self.linear)
            gate = write("Sigmoid", u)
            return gate, write("SigmoidGrad", gate, u)
        step = partial(write, **_SATURATING)
        bend = step("Mul", step("Square", x), self.cubic)
        gate = write("Sigmoid", step("Mul", x, step("AddV2", bend, self.linear)))
        growth = step("AddV2", step("Mul", bend, 3.0), self.linear)
        # The second factor is 0 long before the first overflows.
        return gate, write("MulNoNan", growth, write("SigmoidGrad", gate, x), **_BOUNDED)
