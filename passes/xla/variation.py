"""Find what differs between two calls whose inputs have the same shapes. XLA must not specialize on any of it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from mprewrite import ops
from mprewrite.analysis.constants import constant_integers, source_of
from mprewrite.analysis.flow import Flow
from mprewrite.analysis.shapes import Shapes
from mprewrite.ir.calls import callees
from mprewrite.ir.captures import captures
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import ARGUMENT, Graph, Node, Use, Value
from mprewrite.ir.reachability import closure
from mprewrite.ops.families import READING_A_SHAPE
from mprewrite.passes.xla.kernels import constant_operands

# Ops that return as many items as they find, and the outputs of parsers that do.
_COUNTING = re.compile(
    r"Where|Unique|NonMaxSuppression|DynamicPartition|ListDiff|Bincount|StringSplit|StringNGrams|UnicodeDecode|Ragged"
    r"|Sparse(Cross|Fill|Retain|Slice|Split)"
)
_COUNTING_OUTPUTS = ("sparse_", "ragged_")
# Ops that gather such items into one row for each example again, and the outputs of others that do.
_REGROUPING = re.compile(
    r"(Sparse|Unsorted)?Segment|(Tensor)?Scatter|(Parallel)?DynamicStitch|RaggedTensorToTensor|SparseToDense"
    r"|SparseTensorDense|SparseReduce"
)
_REGROUPED_OUTPUTS = ("empty_row_indicator",)


class _Change(NamedTuple):
    value: Value
    of_shape: bool  # Otherwise of its elements.


class Variation:
    """Holds the tensors whose `elements` may differ from call to call, and those whose `shapes` may.

    Text that is padded to its longest row, and a decoded image, count as having an input's shape.
    """

    def __init__(self, flow: Flow, shapes: Shapes) -> None:
        self._flow, self._shapes = flow, shapes
        self._captured = {argument for argument, value in captures(flow.model).items() if value.node.op == "Const"}
        starts = [_Change(value, False) for value in flow.model.fed_values()]
        looped = flow.with_callees(g for node in flow.live_nodes if node.op in ops.LOOPS for g in callees(node))
        for graph in flow.live_graphs:
            frames = Frames(graph)
            for node in graph:
                starts += (_Change(value, False) for value in self._varying_outputs(node))
                is_growing = (graph in looped or frames.in_loop(node)) and self._may_grow(node)
                starts += self._of_shapes([value for value in node.outputs if is_growing or _counts_items(value)])
        changes = closure(starts, self._consequences)
        self.elements = {change.value for change in changes if not change.of_shape}
        self.shapes = {change.value for change in changes if change.of_shape}

    def _varying_outputs(self, node: Node) -> list[Value]:
        """Return the outputs that vary whatever the node's operands do."""
        if node.op == ARGUMENT:
            return node.outputs if self._is_given_by_users(node.graph) and node not in self._captured else []
        if node.op in ops.LOOPS and (functions := callees(node)):
            body = functions[-1]
            carried = [i for i, result in enumerate(body.results) if not self._is_invariant(result, body.arguments[i])]
            return [function.arguments[i].output for function in functions for i in carried]
        is_source = node.op in ops.PLACEHOLDERS | ops.MERGES or (node.is_stateful and not callees(node))
        return node.outputs if is_source else []

    def _is_given_by_users(self, function: Graph) -> bool:
        return self._flow.has_fixed_interface(function) or function not in self._flow.sites

    def _is_invariant(self, result: Node, argument: Node) -> bool:
        return source_of(result.inputs[0], self._flow) is source_of(argument.output, self._flow)

    def _may_grow(self, node: Node) -> bool:
        """Return whether the node joins tensors along an axis of unknown size, as a loop does that extends a cache."""
        if node.op != "ConcatV2":
            return False
        shape, axis = self._shapes.of(node.output), constant_integers(node.inputs[-1], self._flow)
        return not shape or not axis or shape[axis[0]] < 0

    def _of_shapes(self, values: list[Value]) -> Iterator[_Change]:
        """Yield a change of shape for each of the tensors whose shape is not settled otherwise."""
        for value in values:
            is_regrouped = _REGROUPING.match(value.node.op) or value.port.argument in _REGROUPED_OUTPUTS
            if not is_regrouped and ((shape := self._shapes.of(value)) is None or -1 in shape):
                yield _Change(value, True)

    def _consequences(self, change: _Change) -> Iterator[_Change]:
        if change.of_shape:
            yield _Change(change.value, False)
        for use in change.value.uses:
            node = use.node
            targets = node.outputs if node.op in ops.BRANCHES and use.position == 0 else self._flow.targets(use)
            if change.of_shape or _sets_size(use):
                yield from self._of_shapes(targets)
            if change.of_shape or node.op not in READING_A_SHAPE:
                yield from (_Change(value, False) for value in targets)


def _counts_items(value: Value) -> bool:
    node = value.node
    is_custom = not node.is_registered and not callees(node)
    return is_custom or bool(_COUNTING.match(node.op)) or value.port.argument.startswith(_COUNTING_OUTPUTS)


def _sets_size(use: Use) -> bool:
    """Return whether the operand's value decides how many elements the node returns."""
    node = use.node
    if node.op == "StridedSlice" and use.position:
        whole = node.attr("begin_mask").i & node.attr("end_mask").i
        fixed = whole | node.attr("shrink_axis_mask").i | node.attr("new_axis_mask").i | node.attr("ellipsis_mask").i
        count = (node.inputs[1].shape or (0,))[0]
        return count < 1 or fixed != 2**count - 1
    if node.op.startswith(("TopK", "Resize")):
        return use.position == 1
    return node.op != "Reshape" and use.port.argument != "begin" and use in constant_operands(node)
