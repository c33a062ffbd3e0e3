"""Numbers that come from outside the model and have passed no matmul, so that nothing is known of their range."""

from __future__ import annotations

from collections.abc import Iterator

from mprewrite.analysis.constants import uniform_value
from mprewrite.analysis.flow import Flow, carries_numbers
from mprewrite.analysis.numerics import old_ops as ops
from mprewrite.ir.dtypes import BOOL, FLOAT32, FLOATS, HalfFormat
from mprewrite.ir.graph import RESULT, Use, Value
from mprewrite.ir.reachability import closure

_BENIGN_SOURCES = (
    ops.RESOURCE_READS
    | ops.VARIABLES
    | ops.CONTAINER_OPS
    | ops.names("Const ZerosLike OnesLike OneHot RandomUniform RandomStandardNormal StatelessRandomUniformV2")
)
_NORMALIZERS = ops.ADDITIONS | ops.DIVISIONS | ops.FUSED_NORMS | {"Mul"}


class RawInputs:
    """`computed` holds the tensors behind a matmul, and `raw` those that come from outside without one."""

    def __init__(self, flow: Flow, half: HalfFormat) -> None:
        self._flow, self._half, self._nodes = flow, half, flow.live_nodes
        self.computed = flow.downstream(node.output for node in self._nodes if node.op in ops.MATMULS)
        fed = [value for program in flow.model.programs for value in program.fed_values()]
        self.raw = closure(
            [*fed, *(value for node in self._nodes for value in node.outputs if self._is_raw_source(value))],
            lambda value: [v for v in self._targets(value) if v not in self.computed and v.dtype in FLOATS],
        )
        self._holding_raw = flow.copies(value for value in self.raw if value.dtype == FLOAT32)

    def _targets(self, value: Value) -> list[Value]:
        return [target for use in value.uses if carries_numbers(use) for target in self._flow.targets(use)]

    def _is_raw_source(self, value: Value) -> bool:
        node = value.node
        if value.dtype != FLOAT32 or node.op in _BENIGN_SOURCES or value in self._flow.crossed_from:
            return False
        if node.op in ops.PLACEHOLDERS:
            return True
        if node.op == "Cast" and not carries_numbers(Use(node, 0)):
            number = uniform_value(value, self._flow)
            return node.inputs[0].dtype != BOOL and (number is None or abs(number) > self._half.exact_integers)
        return not any(map(carries_numbers, node.reads()))

    def hazards(self) -> Iterator[tuple[Value, str]]:
        yield from self._passed_through()
        yield from self._raw_beside_computed()
        yield from self._unnormalized_arithmetic()

    def _passed_through(self) -> Iterator[tuple[Value, str]]:
        """An id or a class number that is only packed beside the scores must come out as it went in."""
        flow = self._flow
        fetched = {value for program in flow.model.programs for value in program.fetched_values()}
        copies = self._holding_raw

        def is_output(value: Value) -> bool:
            if value.node.graph.is_top_level:
                return value in fetched or not (fetched or value.uses)
            return flow.is_public(value.node.graph) and any(use.node.op == RESULT for use in value.uses)

        for value in flow.upstream(filter(is_output, copies), lambda use: use.value in copies):
            yield value, "it carries an input or an integer unchanged to an output"

    def _raw_beside_computed(self) -> Iterator[tuple[Value, str]]:
        """A raw input that is packed beside a layer's output is still raw to the arithmetic that normalizes both."""

        def normalizes(use: Use) -> bool:
            others = (value for value in use.node.inputs if value is not use.value)
            return use.node.op in _NORMALIZERS and not any(value in self.computed for value in others)

        mixed = [value for value in self._holding_raw if value in self.computed]
        ends = [v for v in self._flow.downstream(mixed, normalizes) if v not in self._holding_raw and v.index == 0]
        for value in self._flow.upstream(ends, lambda use: use.value in self._holding_raw):
            yield value, "it holds a raw input, whose range is unknown"

    def _unnormalized_arithmetic(self) -> Iterator[tuple[Value, str]]:
        for node in self._nodes:
            if node.op in ops.ARITHMETIC and node.outputs:
                if any(value in self.raw for value in node.inputs):
                    yield node.output, "it does arithmetic on a raw input, whose range is unknown"
                elif node.output not in self.computed:
                    yield node.output, "it does arithmetic ahead of any matmul"
