"""Following constants and weights that half cannot hold, until something brings them back into range."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Mapping

from mprewrite.analysis.constants import Spread, source_of
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.numerics import old_ops as ops
from mprewrite.ir.dtypes import FLOAT32, VARIANT, HalfFormat
from mprewrite.ir.graph import Use, Value

# Next to an offset this large, such as an attention mask, half cannot tell ordinary values apart.
LARGE_OFFSET = 4096.0
_MOST_VISITS = 4  # A loop would otherwise grow a magnitude without end.
_FORGETFUL = (
    ops.BOUNDED | ops.LOGARITHMS | ops.RECIPROCALS | ops.FUSED_NORMS | ops.names("Exp Pow ClipByValue")
) | ops.names("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits")
_MIXERS = ops.ADDITIONS | ops.names("Maximum Minimum Select SelectV2 Concat ConcatV2 Pack PadV2 Merge")


class Magnitudes:
    """`extreme` maps each tensor that is too large or too small to its estimated size and the constant to blame."""

    def __init__(
        self,
        flow: Flow,
        half: HalfFormat,
        spreads: Mapping[Value, Spread],
        raw: Container[Value],
        ignored: Container[Value],
    ) -> None:
        self._flow, self._half, self._spreads, self._raw = flow, half, spreads, raw
        self.extreme: dict[Value, tuple[float, Value]] = {}
        self._ignored, self._visits = ignored, Counter[Value]()
        for value, spread in spreads.items():
            limit = LARGE_OFFSET if math.prod(value.shape or ()) == 1 else half.largest
            if spread.vanishes or abs(spread.extreme) > limit:
                self.extreme[value] = (spread.extreme, value)
                self._follow(value)

    def _follow(self, cause: Value) -> None:
        pending = [cause]
        for value in pending:
            size = self.extreme[value][0]
            for use in filter(carries_numbers, value.uses):
                result = self._through(use, size)
                if not self._is_extreme(result) and not (use.node.op in ops.MOVEMENT and result == size):
                    continue
                for target in self._flow.targets(use):
                    known = self.extreme.get(target)
                    is_new = known is None or (abs(result) > 2 * abs(known[0]) and self._visits[target] < _MOST_VISITS)
                    if is_new and target.dtype in (FLOAT32, VARIANT) and target not in self._ignored:
                        self.extreme[target] = (result, cause)
                        self._visits[target] += 1
                        pending.append(target)

    def _is_extreme(self, size: float) -> bool:
        return abs(size) > LARGE_OFFSET or 0 < abs(size) < self._half.smallest_normal

    def breaks_matmul(self, size: float) -> bool:
        return not 1 < abs(size) < self._half.largest / 4

    def _through(self, use: Use, size: float) -> float:
        """The size that the consumer's output takes from this operand; 1 stands for ordinary."""
        op, inputs = use.node.op, use.node.inputs
        other = inputs[-1 if use.position < len(inputs) - 1 else 0]
        if op == "Conv2DBackpropInput":
            other = inputs[3 - use.position]
        known = self._spreads.get(source_of(other, self._flow))
        is_tiny = abs(size) < 1
        if op in _FORGETFUL or (is_tiny and op in _MIXERS):
            return 1.0
        if op in ops.MATMULS:
            gain = known.gain if known else self.extreme.get(other, (1.0,))[0]
            return abs(size * gain) if self.breaks_matmul(size) else 1.0
        if op in ops.DIVISIONS and use.position == 1:
            op, size, is_tiny = "Mul", 1 / size, not is_tiny
        elif op in ops.DIVISIONS:
            return size / known.extreme if known and known.extreme else 1.0
        if op in ("Mul", "MulNoNan"):
            # Shrinking a raw input, or multiplying by an inverse norm, is normalization.
            if (is_tiny and other in self._raw) or self._is_inverse_norm(other):
                return 1.0
            return size * (known.extreme if known else self.extreme.get(other, (1.0,))[0] if is_tiny else 1.0)
        if op == "Neg" or (op == "Sub" and use.position == 1):
            return -size
        if (op in ("Maximum", "Relu") and size < 0) or (op == "Minimum" and size > 0):
            return 1.0
        if op in ("Sqrt", "Square"):
            return math.sqrt(abs(size)) if op == "Sqrt" else size * size
        return size

    def _is_inverse_norm(self, value: Value) -> bool:
        node = source_of(value, self._flow).node
        return any(n.op in ops.RECIPROCALS for n in (node, *(node.predecessors() if node.op == "Mul" else ())))
