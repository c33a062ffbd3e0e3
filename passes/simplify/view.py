"""A TensorFlow model as the matchers in `idioms/` see it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from mprewrite import ops
from mprewrite.idioms.view import FLOAT32_TOLERANCE, Dimensions, Kind, Step
from mprewrite.ir.data_formats import takes_channels_last
from mprewrite.ir.dtypes import FLOAT32, Array
from mprewrite.ir.graph import Node, Value
from mprewrite.passes.simplify.editor import Editor

_OPS = {
    Kind.COPY: "Identity Snapshot",
    Kind.STOP_GRADIENT: "StopGradient",
    Kind.ADD: "Add AddV2 AddN BiasAdd",
    Kind.SUBTRACT: "Sub",
    Kind.NEGATE: "Neg",
    Kind.MULTIPLY: "Mul",
    Kind.DIVIDE: "RealDiv Div",
    Kind.POWER: "Pow Square Sqrt Rsqrt Reciprocal Inv",
    Kind.SQUARED_DIFFERENCE: "SquaredDifference",
    Kind.MAXIMUM: "Maximum Relu",
    Kind.ERF: "Erf",
    Kind.ERFC: "Erfc",
    Kind.TANH: "Tanh",
    Kind.SIGMOID: "Sigmoid",
    Kind.MEAN: "Mean",
    Kind.SUM: "Sum",
    Kind.BATCH_NORM: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
    Kind.REARRANGE: "Transpose BatchToSpaceND",  # The second ends a dilated convolution.
    Kind.RESHAPE: "Reshape Squeeze ExpandDims",
    Kind.SELECT: "Select SelectV2",
}
_KINDS = {op: kind for kind, names in _OPS.items() for op in names.split()}


class Constants(ABC):
    """The tensors whose values are known."""

    @abstractmethod
    def of(self, value: Value) -> Array | None:
        """Return the elements of a small tensor, if they are the same on every run."""

    def integers(self, value: Value) -> list[int] | None:
        array = self.of(value)
        return None if array is None else [int(element) for element in array.ravel()]


class TensorFlowView:
    """Shows the float32 ops that the editor may rewrite, and the constants that are known."""

    def __init__(self, editor: Editor, known: Constants) -> None:
        self._editor, self._known = editor, known

    def producer(self, value: Value) -> Step[Value] | None:
        node, kind = value.node, _KINDS.get(value.node.op)
        if not kind or value.index or value.dtype != FLOAT32 or not self._editor.is_plain(node):
            return None
        match kind:
            case Kind.COPY if node.inputs[0].port.is_ref:  # It is a snapshot, which a later write does not change.
                return None
            case Kind.ADD if node.op == "BiasAdd" and not takes_channels_last(node):
                return None
            case Kind.SELECT if node.op == "Select" and len({self._editor.shapes.rank(v) for v in node.inputs}) > 1:
                return None  # Its condition picks whole rows.
            case Kind.BATCH_NORM:
                return self._batch_norm(node)
            case Kind.MEAN | Kind.SUM:
                axes = self._known.integers(node.inputs[1]) if self._keeps_axes(node) else None
                return Step(kind, (node.inputs[0],), value, tuple(axes)) if axes else None
            case Kind.REARRANGE:
                return Step(kind, (node.inputs[0],), value, self._source_axes(node))
            case Kind.RESHAPE:
                return Step(kind, (node.inputs[0],), value)
        return Step(kind, tuple(node.inputs), value, number=ops.record(node.op).exponent)

    def steps(self, *kinds: Kind) -> Iterator[Step[Value]]:
        """Yield the ops of these kinds, producers first. Those that are removed meanwhile are skipped."""
        nodes = self._editor.nodes(op for kind in kinds for op in _OPS[kind].split())
        return filter(None, (self.producer(node.output) for node in nodes))

    def readers(self, value: Value) -> list[Value | None]:
        results = [use.node.output if use.node.outputs else None for use in self._editor.readers(value)]
        return [*results, None] if self._editor.is_named(value.node) else results

    def constant(self, value: Value) -> Array | None:
        return self._known.of(value)

    def shape(self, value: Value) -> Dimensions | None:
        shape = self._editor.shapes.of(value)
        return None if shape is None else tuple(None if size < 0 else size for size in shape)

    def tolerance(self, value: Value) -> float:
        return FLOAT32_TOLERANCE

    def _keeps_axes(self, reduction: Node) -> bool:
        return bool(reduction.attr("keep_dims").b)

    def _batch_norm(self, norm: Node) -> Step[Value] | None:
        programs = self._editor.model.programs if self._editor.is_named(norm) else []
        fetched = {value for program in programs for value in program.fetched_values()}
        shows_statistics = any(value.uses or value in fetched for value in norm.outputs[1:])
        if norm.attr("is_training").b or not takes_channels_last(norm) or shows_statistics:
            return None
        return Step(Kind.BATCH_NORM, tuple(norm.inputs), norm.output, (-1,), norm.attr("epsilon").f)

    def _source_axes(self, move: Node) -> tuple[int, ...]:
        if (setting := self._known.integers(move.inputs[1])) is None:
            return ()
        if move.op == "Transpose":
            return tuple(axis % len(setting) - len(setting) for axis in setting)
        rank = self._editor.shapes.rank(move.inputs[0]) or 0
        return tuple(axis - rank if axis > len(setting) else 0 for axis in range(rank))
