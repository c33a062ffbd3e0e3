"""Tensors that must stay float32, judged from values and dataflow and never from names."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mprewrite.analysis.constants import Spread, source_of, spread_of, uniform_value
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.numerics import old_ops as ops
from mprewrite.analysis.numerics.accumulations import long_sums
from mprewrite.analysis.numerics.fragile_matmuls import fragile_matmuls
from mprewrite.analysis.numerics.magnitudes import Magnitudes
from mprewrite.analysis.numerics.raw_inputs import RawInputs
from mprewrite.analysis.numerics.statistics import Statistics
from mprewrite.analysis.training.steps import Training
from mprewrite.ir.dtypes import FLOAT32, WIDE_INTEGERS, HalfFormat
from mprewrite.ir.graph import Node, NodeKey, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.tensors import stored_elements
from mprewrite.reasons import Reason, Rule

_LARGEST_GUARD = 1e-3
_SAFE_ROOT_GUARD = 1e-6  # Its inverse root, 1000, leaves room below half's limit.
_VARIED = 0.01
_MOST_GAIN = 8
_SUM_PATH = ops.ADDITIONS | ops.names("Identity Reshape Maximum Square SquaredDifference")
_GUARDS = ops.names("Add AddV2 Sub Maximum Minimum ClipByValue")
_TAMERS = ops.BOUNDED | ops.LOGARITHMS | ops.RECIPROCALS | ops.SOFTMAXES | ops.MATMULS | {"Sqrt"}
_SATURATING = ops.names("Tanh Sigmoid Erf Erfc") | ops.MATMULS
_SINGULAR = ops.LOGARITHMS | ops.RECIPROCALS | {"Atanh"}
_RANKERS = re.compile(r"^ArgM(ax|in)$|TopK|NonMaxSuppression")
_SCORE_PATH = ops.MOVEMENT | ops.names("Mul Max")
_SENSITIVITY_ENDS = ops.REDUCTIONS | ops.SOFTMAXES | ops.names("Exp Sigmoid Tanh Abs Relu BiasAdd Max")


class _Found(NamedTuple):
    """The op that makes `value` stays float32, and so do the ops that read it, if `spreads`."""

    value: Value
    reason: str
    spreads: bool = True
    beats_matmuls: bool = False


def _not_matmul(use: Use) -> bool:
    return carries_numbers(use) and use.node.op not in ops.MATMULS


class Hazards:
    def __init__(self, flow: Flow, half: HalfFormat, spreads: Mapping[Value, Spread], scaled: Container[Value]) -> None:
        """`scaled` holds the gradients, whose range is the business of loss scaling."""
        self._flow, self._half, self._spreads, self._scaled = flow, half, spreads, scaled
        self._nodes, self._inputs = flow.live_nodes, RawInputs(flow, half)
        self._raw, self._computed = self._inputs.raw, self._inputs.computed

    def __iter__(self) -> Iterator[_Found]:
        yield from self._extreme_values()
        yield from self._exact_integers()
        yield from self._ranked_scores()
        yield from self._wide_values()
        yield from self._sensitive_values()
        yield from (_Found(value, reason, spreads=False) for value, reason in self._inputs.hazards())
        yield from (_Found(value, ops.LONG_SUM, spreads=False) for value in long_sums(self._flow))
        for value, reason in fragile_matmuls(self._flow):
            yield _Found(value, reason, beats_matmuls=True)

    def _extreme_values(self) -> Iterator[_Found]:
        magnitudes = Magnitudes(self._flow, self._half, self._spreads, self._raw, self._scaled)
        for value, (size, cause) in magnitudes.extreme.items():
            held = self._spreads[cause].extreme
            kind = "small" if abs(held) < 1 else "large"
            reason = f"it involves {cause.node.name} ({held:.3g}), which is too {kind} for half"
            yield _Found(value, reason, beats_matmuls=magnitudes.breaks_matmul(size))

    def _exact_integers(self) -> Iterator[_Found]:
        flow = self._flow
        periodic = [value for node in self._nodes if node.op in ops.PERIODIC for value in node.inputs]
        rounded = [
            node.inputs[0]
            for node in self._nodes
            if node.op in ops.ROUNDING or (node.op == "Cast" and node.output.dtype in WIDE_INTEGERS)
        ]
        for ends, reason, is_phase in (
            (periodic, "it reaches a periodic function, which needs exact input", True),
            (rounded, "it is rounded to an integer, such as a size or an index", False),
        ):
            for value in flow.upstream((value for value in ends if value.dtype == FLOAT32), _not_matmul):
                if value.node.op not in ops.MATMULS:
                    yield _Found(value, reason, spreads=False, beats_matmuls=is_phase)
                    continue
                factors = flow.upstream(value.node.inputs, _not_matmul)
                given = [factor for factor in factors if factor not in self._computed]
                if any(map(self._is_position if is_phase else self._is_index, given)):
                    yield from (_Found(exact, reason, False, True) for exact in (value, *factors))

    def _ranked_scores(self) -> Iterator[_Found]:
        """In half a sigmoid of anything above 8 is 1, so confident scores would tie."""
        flow = self._flow

        def keeps_order(use: Use) -> bool:
            return carries_numbers(use) and (use.node.op in _SCORE_PATH or flow.crosses(use))

        ranked = flow.upstream((v for n in self._nodes if _RANKERS.search(n.op) for v in n.inputs), keeps_order)
        saturated = [value for value in ranked if value.node.op in ("Sigmoid", "Tanh")]
        for value in flow.downstream(saturated, keeps_order):
            if value in ranked:
                yield _Found(value, "it holds scores that are ranked, and that half would tie", spreads=False)

    def _is_index(self, value: Value) -> bool:
        return value.node.op in ("Range", "Const") and self._holds_integers(value.node)

    def _is_position(self, value: Value) -> bool:
        """An integer, a fed time or coordinate, or a frequency so high that it turns any input into many periods."""
        is_coordinate = value in self._raw and (value.shape or ())[-1:] in ((1,), (2,), (3,))
        is_high = value in self._spreads and len(value.shape or ()) != 0 and self._spreads[value].gain > _MOST_GAIN
        return is_coordinate or is_high or self._holds_integers(value.node)

    def _holds_integers(self, node: Node) -> bool:
        if node.op == "Const":
            elements = stored_elements(node)
            return bool(np.abs(elements).max(initial=0) > 16 and (elements == np.round(elements)).all())
        return node.op in ("Range", "LinSpace", "Cumsum") or (
            node.op == "Cast" and node.inputs[0].dtype in WIDE_INTEGERS
        )

    def _guard(self, node: Node) -> float | None:
        """The small term that keeps this op's output off 0 or 1."""
        for value in node.inputs if node.op in _GUARDS else []:
            source = source_of(value, self._flow)
            if source.node.op == "Sub" and uniform_value(source.node.inputs[0], self._flow) == 1:
                source = source.node.inputs[1]
            if source in self._spreads and source.shape in ((), (1,)):
                term = abs(self._spreads[source].extreme)
                if 0 < (term := min(term, abs(1 - term))) <= _LARGEST_GUARD * 1.001:
                    return term
        return None

    def _wide_values(self) -> Iterator[_Found]:
        powers, inverses, guarded = [], [], []
        for node in self._nodes:
            if not node.outputs or node.output.dtype != FLOAT32 or node.output in self._scaled:
                continue
            is_square = node.op == "Mul" and node.inputs[0] is node.inputs[1]
            if is_square or node.op in ops.POWERS or (node.op in ops.REDUCTIONS and "Mean" not in node.op):
                powers.append(node.output)
            elif node.op in ops.RECIPROCALS:
                if node.op != "Rsqrt" or not self._stays_off_zero(node.inputs[0]):
                    inverses.append(node.output)
            elif self._guard(node):
                guarded.append(node.output)
        # Data times its inverse norm is normalized, and so of ordinary size again.
        inverse = self._spread_out(inverses, self._is_data)

        def is_inverse(value: Value) -> bool:
            return value in inverse or value.node.op in ops.RECIPROCALS

        for reason, values in (
            ("it holds squares, exponentials or sums that half may not", self._spread_out(powers, is_inverse)),
            ("it holds an inverse that half may not", inverse),
            ("it holds a guard term that half would round away", self._spread_out(guarded, self._is_data)),
        ):
            yield from (_Found(value, reason) for value in self._needed(values))

    def _stays_off_zero(self, variance: Value) -> bool:
        """A large epsilon ensures that. So does a varied bias in the rows, without which padding is all zeros."""
        if (self._guard(variance.node) or 0) >= _SAFE_ROOT_GUARD:
            return True
        terms = self._flow.upstream([variance], lambda use: use.node.op in _SUM_PATH)
        means = [term.node for term in terms if term.node.op == "Mean"]
        if not all(map(self._reduces_last_axis, means)):
            return False
        addends = self._flow.upstream((mean.inputs[0] for mean in means), lambda use: use.node.op in _SUM_PATH)
        return any(value in self._spreads and self._spreads[value].span > _VARIED for value in addends)

    def _reduces_last_axis(self, mean: Node) -> bool:
        axes = source_of(mean.inputs[1], self._flow).node
        last = {-1, len(mean.inputs[0].shape or ()) - 1}
        return axes.op == "Const" and not last.isdisjoint(stored_elements(axes).tolist())

    def _is_data(self, value: Value) -> bool:
        return value in self._computed or value in self._raw

    def _spread_out(self, starts: Iterable[Value], is_taming_factor: Callable[[Value], bool]) -> dict[Value, None]:
        def stays_wide(use: Use) -> bool:
            node = use.node
            if not carries_numbers(use) or node.op in _TAMERS or any(v in self._scaled for v in node.outputs[:1]):
                return False
            if node.op in ops.DIVISIONS:
                return use.position == 0 and not self._is_data(node.inputs[1])
            return node.op != "Mul" or not is_taming_factor(node.inputs[1 - use.position])

        return self._flow.downstream(starts, stays_wide)

    def _needed(self, wide: dict[Value, None]) -> dict[Value, None]:
        """Leave out those that only feed a tanh or the like, where an overflow still gives the right result."""

        def ends_here(use: Use) -> bool:
            targets = self._flow.targets(use)
            return carries_numbers(use) and use.node.op not in _SATURATING and not any(v in wide for v in targets)

        ends = [value for value in wide if not value.uses or any(map(ends_here, value.uses))]
        return self._flow.upstream(ends, lambda use: use.value in wide)

    def _sensitive_values(self) -> Iterator[_Found]:
        starts = []
        for node in self._nodes:
            if node.op in _SINGULAR:
                starts.append(node.inputs[-1])
            elif node.op in ops.DIVISIONS and node.inputs[1] in self._computed:
                starts.append(node.inputs[1])
                yield _Found(node.output, "it divides by a computed value, which may be tiny", spreads=False)
        for value in self._flow.upstream(starts, lambda use: _not_matmul(use) and use.node.op not in _SENSITIVITY_ENDS):
            yield _Found(value, "it reaches a logarithm or a divisor, where a flush to zero is fatal", spreads=False)


class Hazard(NamedTuple):
    value: Value
    reason: Reason
    covers_readers: bool = False
    covers_matmuls: bool = False


def find_hazards(
    training: Training, half: HalfFormat, stored: Mapping[Variable, Statistics], sizes: Mapping[NodeKey, float]
) -> list[Hazard]:
    spreads = {}
    for node in training.flow.live_nodes:
        if node.op == "Const" and node.output.dtype == FLOAT32:
            elements, shape = stored_elements(node), node.output.shape or ()
            is_whole = len(shape) > 1 and shape[-1] > 0 and elements.size % shape[-1] == 0
            spreads[node.output] = spread_of(elements.reshape(-1, shape[-1]) if is_whole else elements, half)
        elif node.key in sizes:
            spreads[node.output] = Spread(max(sizes[node.key], half.largest + 1), 1.0, False)
    for variable, statistics in stored.items():
        spreads.update(dict.fromkeys(training.use.values_read(variable), statistics[half.name]))
    scaled = {value for step in training.steps for value in step.region.values}
    return [
        Hazard(h.value, Rule.COST(h.reason), h.spreads, h.beats_matmuls)
        for h in Hazards(training.flow, half, spreads, scaled)
    ]
