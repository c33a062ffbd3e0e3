"""Computing, once, the tensors that depend on nothing but constants and settled weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite import ops
from mprewrite.analysis.scratch_graph import build_op
from mprewrite.formats.checkpoints import private_session
from mprewrite.ir.dtypes import BOOL, FLOAT32, WIDE_INTEGERS, Array
from mprewrite.ir.frames import topological_order
from mprewrite.ir.graph import Node, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ir.tensors import constant_array
from mprewrite.ops.families import KEEPING_ORDER, PRECOMPUTABLE
from mprewrite.passes.simplify.editor import Editor
from mprewrite.passes.simplify.view import Constants
from mprewrite.passes.simplify.weights import Weight, Weights

SMALL = 2**16  # Elements. A tensor up to this size may be kept in the graph as a constant.
_DTYPES = WIDE_INTEGERS | {FLOAT32, BOOL}


class Known(Constants):
    """The values of the tensors that are the same on every run, as the model stood when this was made."""

    def __init__(self, editor: Editor, weights: Weights) -> None:
        self._editor, self._weights = editor, weights
        self._arrays: dict[Value, Array] = {}
        self.large: dict[Value, Array] = {}  # Results as large as a weight that they come from.
        self.sources: dict[Value, frozenset[Weight]] = {}  # The weights that each computable tensor depends on.
        with private_session() as session:
            self._tensors: dict[Value, Any] = {}
            self._feeds: dict[Weight, Any] = {}
            for graph in editor.graphs:
                for node in topological_order(graph):
                    self._mirror(node)
            self._compute(session)

    def of(self, value: Value) -> Array | None:
        """Return the elements of a small tensor, if they are the same on every run."""
        value = self._editor.source(value)
        if value not in self._arrays and self._is_small_constant(value):
            self._arrays[value] = constant_array(value.node)
        return self._arrays.get(value)

    def number(self, value: Value) -> float | None:
        """Return the one number in a tensor that does not widen what it is combined with."""
        array = self.of(value)
        return float(array.item()) if array is not None and array.shape in ((), (1,)) else None

    def variables_behind(self, value: Value) -> list[Variable]:
        sources = self.sources.get(self._editor.source(value), ())
        return sorted((weight for weight in sources if isinstance(weight, Variable)), key=lambda weight: weight.name)

    def has_scalar_variable(self, value: Value, features: int) -> bool:
        """Return whether the tensor depends on a variable that holds one number for all of so many features."""
        shapes = (variable.shape or () for variable in self.variables_behind(value))
        return any(not shape or math.prod(shape) == 1 < features for shape in shapes)

    def is_norm_factor(self, value: Value) -> bool:
        """Return whether the tensor is computed from the root of a variable, as a norm's divisor is."""

        def exponent(node: Node) -> float | None:
            return self.number(node.inputs[1]) if node.op == "Pow" else ops.record(node.op).exponent

        return any(self.variables_behind(node.output) for node in self.steps_to(value) if exponent(node) in (0.5, -0.5))

    def has_setting(self, value: Value) -> bool:
        """Return whether the tensor uses a setting, which must stay live: a scalar, or a vector outside any norm."""
        shapes = [variable.shape or () for variable in self.variables_behind(value)]
        lengths = [math.prod(shape) for shape in shapes if math.prod(shape) == max(shape, default=1)]
        return 1 in lengths or (bool(lengths) and not self.is_norm_factor(value))

    def take(self, value: Value) -> None:
        """Record that the tensor's elements went into a constant or another weight."""
        for variable in self.variables_behind(value):
            self._weights.bake(variable)

    def _is_small_constant(self, value: Value) -> bool:
        is_constant = value.node.op == "Const" and value.dtype in _DTYPES and not self._editor.is_fed(value.node)
        return is_constant and math.prod(value.shape or ()) <= SMALL

    def _mirror(self, node: Node) -> None:
        """Repeat a computable node in the session's graph, where TensorFlow works out the size of its result."""
        editor = self._editor
        if not node.outputs or node in editor.retired:
            return
        if weight := self._weights.held_by(node.output):
            self.sources[node.output] = frozenset([weight])
        elif self._is_small_constant(node.output):
            self.sources[node.output] = frozenset()
        elif node.op in PRECOMPUTABLE and all(value in self.sources for value in node.inputs) and editor.is_plain(node):
            sources = frozenset[Weight]().union(*(self.sources[value] for value in node.inputs))
            try:
                results = build_op(node, [self._tensor(value) for value in node.inputs])
            except (ValueError, TypeError):  # It would fail in a run too, and is left to do so there.
                return
            largest = max([SMALL, *map(self._weights.size, sources)])
            for value, result in zip(node.outputs, results, strict=True):
                size = result.shape.num_elements()
                if value.dtype in _DTYPES and size is not None and size <= largest:
                    self._tensors[value], self.sources[value] = result, sources

    def _tensor(self, value: Value) -> Any:
        if value not in self._tensors:
            if weight := self._weights.held_by(value):
                if weight not in self._feeds:
                    self._feeds[weight] = tf.compat.v1.placeholder(tf.float32, self._weights.shape(weight))
                self._tensors[value] = self._feeds[weight]
            else:
                self._tensors[value] = tf.constant(constant_array(value.node))
        return self._tensors[value]

    def _compute(self, session: Any) -> None:
        weights = self._weights
        held = {value: weight for value in self.sources if (weight := weights.held_by(value))}
        small = dict(weights.arrays([w for w in dict.fromkeys(held.values()) if weights.size(w) <= SMALL]))
        self._arrays.update((value, small[weight]) for value, weight in held.items() if weight in small)
        # Tensors that need the same large weights are computed together, so that few of those are in memory at once.
        groups: dict[frozenset[Weight], list[Value]] = {}
        for value in self._tensors:
            if value not in held and value.node.op != "Const" and self._is_wanted(value):
                groups.setdefault(self.sources[value].difference(small), []).append(value)
        for large, values in groups.items():
            needed = frozenset[Weight]().union(*(self.sources[value] for value in values))
            given = {**{weight: small[weight] for weight in needed - large}, **dict(weights.arrays(list(large)))}
            self._run(session, values, {self._feeds[weight]: array for weight, array in given.items()})

    def _is_wanted(self, value: Value) -> bool:
        """Return whether to compute the tensor now. A large one must end a chain that does more than reshape."""
        if self._tensors[value].shape.num_elements() <= SMALL:
            return True
        is_last = any(use.node.outputs[:1] == [] or use.node.output not in self.sources for use in value.uses)
        return is_last and any(node.op not in KEEPING_ORDER for node in self.steps_to(value))

    def steps_to(self, value: Value) -> list[Node]:
        """Return the ops between a computable tensor and the weights and constants that it comes from."""

        def is_step(other: Value) -> bool:
            return other.node.op != "Const" and not self._weights.held_by(other)

        found = closure([value], lambda other: other.node.inputs if is_step(other) else [])
        return [other.node for other in found if is_step(other)]

    def _run(self, session: Any, values: list[Value], feeds: dict[Any, Array]) -> None:
        try:
            results = session.run([self._tensors[value] for value in values], feeds)
        except tf.errors.OpError:  # Find the op that fails, and leave it in the model.
            if len(values) > 1:
                self._run(session, values[: len(values) // 2], feeds)
                self._run(session, values[len(values) // 2 :], feeds)
            return
        for value, result in zip(values, results, strict=True):
            (self._arrays if np.size(result) <= SMALL else self.large)[value] = np.asarray(result)
