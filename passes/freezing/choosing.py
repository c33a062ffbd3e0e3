"""Which variables may become constants, and why the others may not."""

from __future__ import annotations

import math
from collections import Counter
from functools import cache

import tensorflow as tf

from mprewrite import ops
from mprewrite.analysis.variables.optimizer_state import variables_with_slots
from mprewrite.edit.variables.moving import needed_by_name
from mprewrite.ir.calls import callees
from mprewrite.ir.frames import Frames
from mprewrite.ir.graph import RESULT, Node, Use, Value
from mprewrite.ir.model import Variable
from mprewrite.passes.context import Context
from mprewrite.passes.precision.weights import storage_obstacle
from mprewrite.passes.selection import user_choices

# TensorFlow copies a graph's constants some 20 times as it loads and optimizes it.
MOST_FROZEN_BYTES = 2**30  # Half of what a graph file may hold.
_MOST_BYTES_UNASKED = 2**28  # If only the target implies freezing.
_LARGE_TABLE_BYTES = 2**23


class Choice:
    """Sorts the variables that the model reads and never writes.

    `frozen` has those that become constants, each with its reads, and `kept` the others, each with the reason.
    `by_name` has the nodes that something refers to by name, and that must stay.
    """

    def __init__(self, context: Context) -> None:
        self._model = model = context.model
        self._flow, self._use = context.analyses.flow, context.analyses.use
        self._choices = user_choices(model, context.options)
        self.by_name = {node for each in model.programs for node in (*needed_by_name(each), *each.captured_nodes())}
        self._fed = {value.node for value in model.fed_values()}
        self._keys = Counter(variable.key for variable in model.variables)
        self._frames, self._is_asked = cache(Frames), bool(context.options.freeze)
        self.slots = variables_with_slots(model)
        self.frozen: dict[Variable, list[Use]] = {}
        self.kept: dict[Variable, str] = {}
        baked = model.checkpoint.baked if model.checkpoint else set()
        for variable in filter(self._is_settled, model.variables):
            if (reads := self._reads(variable)) or variable.key in baked:
                if obstacle := self._obstacle(variable, reads):
                    self.kept[variable] = obstacle
                else:
                    self.frozen[variable] = reads
        self._keep_largest()

    def _is_settled(self, variable: Variable) -> bool:
        accesses = self._use.of[variable]
        return not (accesses.writes or accesses.has_setter or variable.dtype == tf.string.as_datatype_enum)

    def _reads(self, variable: Variable) -> list[Use]:
        """Return the uses of the variable's elements or shape, other than for saving or initializing it."""
        accesses = self._use.of[variable]
        loads = {load.node for load in accesses.loads}

        def is_idle(node: Node) -> bool:
            is_copy = node.graph.is_top_level and node.op in ("ReadVariableOp", "Identity")
            return is_copy and node not in self.by_name and loads.issuperset(node.successors())

        shapes = [use for use in accesses.inspections if use.node.op == "VariableShape"]
        return [use for use in (*accesses.reads, *shapes) if not is_idle(use.node)]

    def _obstacle(self, variable: Variable, reads: list[Use]) -> str:
        handles = self._use.of[variable].handles
        if obstacle := storage_obstacle(variable, self._model, self._use):
            return obstacle
        if any(not self._choices.get(node, (True,))[0] for node in variable.handles):
            return "--keep-float32 names it"
        if any(handle.node in self.by_name for handle in handles) or any(read.node in self._fed for read in reads):
            return "it is fed or fetched by name"
        if self._keys[variable.key] > 1 or variable.slice_spec:
            return "it is one part of a stored tensor"
        if any(self._frames(read.node.graph).of_value(read.value) for read in reads):
            return "a v1 loop or branch reads it"
        if not all(self._is_its_own(handle, variable) for handle in handles):
            return "a function takes it in turn with another variable, or returns it"
        if any(self._is_inspected(use) for use in self._use.of[variable].inspections):
            return "the model asks whether it is initialized"
        if any(not self._is_settled(slot) or self._reads(slot) for slot in self.slots.get(variable, ())):
            return "an optimizer keeps state for it"
        is_table = all(read.node.op in ops.LOOKUPS for read in reads)
        if is_table and not self._is_asked and self._size(variable, reads) > _LARGE_TABLE_BYTES:
            return "a large lookup table gains nothing as a constant; --freeze makes it one"
        return ""

    def _is_its_own(self, handle: Value, variable: Variable) -> bool:
        """Return whether the handle always stands for this variable, and leaves no function but a loop's body."""
        graph = handle.node.graph
        sources = (use.value for use in self._flow.crossed_from.get(handle, ()))
        if any(self._use.variables_at.get(value) != [variable] for value in (handle, *sources)):
            return False
        if any(use.node.op == "IdentityN" or use.node.op in graph.program.functions for use in handle.uses):
            return False
        sites = self._flow.sites.get(graph, [])
        is_body = bool(sites) and all(site.op in ops.LOOPS and callees(site)[-1] is graph for site in sites)
        return is_body or all(use.node.op != RESULT for use in handle.uses)

    def _is_inspected(self, use: Use) -> bool:
        node = use.node
        is_served = node.graph in self._flow.live_graphs and not node.graph.is_top_level
        return node.op.endswith("InitializedOp") and bool(node.output.uses) and is_served

    def _keep_largest(self) -> None:
        constants = (node.constant for node in self._model.nodes() if node.constant is not None)
        most = MOST_FROZEN_BYTES if self._is_asked else _MOST_BYTES_UNASKED
        room = most - sum(constant.ByteSize() for constant in constants)
        sizes = {variable: self._size(variable, reads) for variable, reads in self.frozen.items() if reads}
        for variable in sorted(sizes, key=sizes.__getitem__):
            room -= sizes[variable]
            if room < 0:
                del self.frozen[variable]
                self.kept[variable] = f"there is no room for it within {most // 2**20} MiB of constants"

    def _size(self, variable: Variable, reads: list[Use]) -> int:
        """Return the bytes that the variable would add to the file, where each meta graph needs its own copy."""
        assert self._model.checkpoint and variable.key
        copies = len({read.node.graph.program for read in reads})
        elements = math.prod(self._model.checkpoint.stored[variable.key][1])
        return copies * elements * int(tf.as_dtype(variable.dtype).size)
