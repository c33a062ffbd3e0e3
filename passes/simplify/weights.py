"""The weights whose values are settled: who reads each one, and how to give it other values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from mprewrite import ops
from mprewrite.analysis.constants import is_weight
from mprewrite.edit.builder import Builder, set_constant, state_shape
from mprewrite.edit.retyping import is_released
from mprewrite.edit.variables.changes import add_variables, handle_in
from mprewrite.formats.checkpoints import read_tensors
from mprewrite.ir.dtypes import FLOAT32, Array
from mprewrite.ir.graph import ARGUMENT, OWN_READ, SCOPE, Node, Shape, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.ir.naming import distinct
from mprewrite.ir.tensors import constant_array
from mprewrite.passes.precision.weights import storage_obstacle
from mprewrite.passes.simplify.editor import COPIES, Editor, divided_by

Weight = Variable | Node  # A variable, or a Const.


class Weights:
    """Knows the float32 weights that nothing writes and that may be stored in half. Without `may_change`, none."""

    def __init__(self, editor: Editor, may_change: bool) -> None:
        self._editor, self._model, self.may_change = editor, editor.model, may_change
        keys = Counter(variable.key for variable in self._model.variables)
        self._settled = {v for v in self._model.variables if may_change and keys[v.key] == 1 and self._is_settled(v)}
        self.changed: dict[Weight, str] = {}  # With what each one took in.

    def _is_settled(self, variable: Variable) -> bool:
        use, checkpoint = self._editor.context.analyses.use, self._model.checkpoint
        accesses = use.of[variable]
        if accesses.writes or accesses.has_setter or self.is_fetched(variable):
            return False
        if variable.dtype != FLOAT32 or storage_obstacle(variable, self._model, use):
            return False
        assert checkpoint is not None
        is_whole = variable.key in checkpoint.stored and variable.key not in checkpoint.slices
        is_free = not any(self._editor.is_kept(node) or self._editor.is_fed(node) for node in variable.handles)
        return is_whole and is_free

    def read_at(self, value: Value) -> Weight | None:
        """Return the weight that `value` is a read of, or the Const itself."""
        node = value.node
        if self._editor.is_fed(node) or self._editor.is_kept(node):
            return None
        if node.op == "Const":
            return node if self.may_change and value.dtype == FLOAT32 and is_weight(node) else None
        if node.op != "ReadVariableOp" and node.op not in ops.VARIABLES:
            return None
        handle = node.inputs[0] if node.inputs else value
        variables = self._editor.context.analyses.use.variables_at.get(handle, [])
        is_settled = len(variables) == 1 and variables[0] in self._settled
        return variables[0] if is_settled and value.dtype == FLOAT32 else None

    def held_by(self, value: Value) -> Weight | None:
        """Return the weight that `value` holds unchanged, even if it was read in a calling function."""
        node, flow = value.node, self._editor.flow
        if node.op in COPIES and not self._editor.is_fed(node):
            return self.held_by(node.inputs[0])
        if node.op != ARGUMENT:
            return self.read_at(value)
        calls = flow.crossed_from.get(value, [])
        if flow.has_fixed_interface(node.graph) or not all(call.node.op in ops.CALLS for call in calls):
            return None
        weights = {self.held_by(call.value) for call in calls}
        return weights.pop() if len(weights) == 1 else None

    def readers(self, weight: Weight) -> list[Use]:
        """Return every use that computes with the weight, or lets it out of sight."""
        return [use for use, passes_on in self._uses(weight) if not passes_on]

    def _uses(self, weight: Weight) -> Iterator[tuple[Use, bool]]:
        """Yield each use of the weight's elements, and whether it merely passes them on."""
        editor = self._editor
        if isinstance(weight, Node):
            waiting = editor.readers(weight.output)
        else:
            waiting = [use for use in self._reads(weight) if use.node not in editor.retired]
        seen = set()
        while waiting:
            if (use := waiting.pop()) in seen:
                continue
            seen.add(use)
            is_copy = use.node.op in COPIES or use.node.op == "ReadVariableOp"
            onward = use.node.outputs if is_copy else editor.flow.crossed_to.get(use, [])
            passes_on = bool(onward) and all(
                self.held_by(value) is weight and not editor.is_named(value.node) for value in onward
            )
            yield use, passes_on
            if passes_on:
                waiting += [reader for value in onward for reader in editor.readers(value)]

    def _reads(self, variable: Variable) -> list[Use]:
        """Return the variable's reads, but for those that only initialize another of its handles, as in Keras 3."""
        accesses = self._editor.context.analyses.use.of[variable]
        loads = {load.node for load in accesses.loads}

        def initializes(read: Node) -> bool:
            users = set(read.successors())
            return bool(users) and users <= loads and not self._editor.is_named(read)

        return [use for use in accesses.reads if not initializes(use.node)]

    def is_fetched(self, weight: Weight) -> bool:
        return any(map(self._editor.is_named, [weight] if isinstance(weight, Node) else weight.handles))

    def shape(self, weight: Weight) -> Shape:
        if isinstance(weight, Node):
            return weight.output.shape or ()
        assert self._model.checkpoint and weight.key
        return self._model.checkpoint.stored[weight.key][1]

    def size(self, weight: Weight) -> int:
        return math.prod(self.shape(weight))

    def arrays(self, weights: list[Weight]) -> Iterator[tuple[Weight, Array]]:
        """Yield the weights' present values, one at a time."""
        yield from ((weight, constant_array(weight)) for weight in weights if isinstance(weight, Node))
        by_key = {weight.key: weight for weight in weights if isinstance(weight, Variable) and weight.key}
        if by_key:
            assert self._model.checkpoint
            yield from ((by_key[key], array) for key, array in read_tensors(self._model.checkpoint, by_key))

    def can_scale(self, weight: Weight, factor: Array) -> bool:
        """Return whether the old values could be had back wherever a user may fetch them."""
        return bool(np.all(factor != 0)) or not self._top_level_copies(weight)

    def scale(self, weight: Weight, factor: Array, took_in: str) -> None:
        """Multiply the weight by `factor`, which broadcasts to its shape. Names that held it keep their meaning."""
        factor = factor.astype(np.float32)
        for value in self._top_level_copies(weight):
            self._editor.change_meaning(value, divided_by(factor))
        if isinstance(weight, Node):
            set_constant(weight, constant_array(weight) * factor, FLOAT32)
        else:
            assert self._model.checkpoint and weight.key
            factors = self._model.checkpoint.factors
            factors[weight.key] = factors[weight.key] * factor if weight.key in factors else factor
        self._record(weight, took_in)

    def bake(self, weight: Weight) -> None:
        """Record that the weight's values went into a constant or another weight, where no assignment reaches them."""
        if isinstance(weight, Variable):
            assert self._model.checkpoint and weight.key
            self._model.checkpoint.baked.add(weight.key)

    def can_overwrite(self, variable: Variable) -> bool:
        return not self._top_level_copies(variable)

    def overwrite(self, variable: Variable, array: Array, took_in: str) -> None:
        """Store other elements in the variable, in its own shape."""
        assert self._model.checkpoint and variable.key
        self._model.checkpoint.factors.pop(variable.key, None)
        self._model.checkpoint.added[variable.key] = array.reshape(self.shape(variable))
        self._record(variable, took_in)

    def can_stack(self, weights: Sequence[Weight]) -> bool:
        """Return whether the weights can give way to one that holds them all, with no name left to need them."""
        if any(map(self._top_level_copies, weights)):
            return False
        programs = self._model.programs
        return isinstance(weights[0], Node) or (len(programs) == 1 and programs[0].meta.HasField("object_graph_def"))

    def stack(self, weights: Sequence[Weight], array: Array, beside: Node) -> Callable[[Node], Value]:
        """Add a weight that takes the place of these. Return a function that reads it beside any node."""
        if isinstance(weights[0], Node):
            return lambda node: Builder.beside(node).constant(array, FLOAT32)
        assert self._model.checkpoint
        names = [variable.name for variable in self._model.variables]
        (name,) = distinct([f"{SCOPE}/stacked"], besides=names)
        (stacked,) = add_variables(self._model, beside.graph.program, {name: (array, FLOAT32)}, "")
        assert stacked.key
        self._model.checkpoint.stored[stacked.key] = FLOAT32, array.shape
        self._model.checkpoint.unsaved.add(stacked.key)
        for weight in weights:
            self.bake(weight)

        def read(node: Node) -> Value:
            handle = handle_in(node.graph, stacked, self._editor.flow)
            return state_shape(Builder.beside(node).read(handle, FLOAT32), array.shape)

        return read

    def _record(self, weight: Weight, took_in: str) -> None:
        self._editor.edits += 1
        self.changed[weight] = f"{self.changed[weight]} and {took_in}" if weight in self.changed else took_in

    def _top_level_copies(self, weight: Weight) -> list[Value]:
        """Return the tensors that hold the weight, and that a name or a retired node relies on."""
        if isinstance(weight, Node):
            copies = [weight.output]
        else:
            reads = self._reads(weight)
            copies = [use.node.output for use in reads if use.node.op in COPIES or use.node.op == "ReadVariableOp"]
            # Freezing tools take this tensor for the variable's content, so it has to show what is stored.
            own = {handle.name + OWN_READ for handle in weight.handles}
            copies = [value for value in copies if value.node.name not in own or value.uses]
        retired = self._editor.retired
        for value in copies:  # Grows as it is walked.
            copies += [use.node.output for use in value.uses if use.node.op in COPIES and use.node not in retired]
        return [v for v in copies if v.node.is_public or is_released(v.node) or any(u.node in retired for u in v.uses)]
