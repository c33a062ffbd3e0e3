"""Follow each variable's handle through the model, and classify what is done with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from mprewrite import ops
from mprewrite.analysis.flow import Flow, executed
from mprewrite.analysis.implementations import is_swappable
from mprewrite.analysis.variables import savers
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import RESOURCE
from mprewrite.ir.graph import RESULT, Graph, Node, Use, Value, shape_of
from mprewrite.ir.model import Variable
from mprewrite.ir.reachability import closure
from mprewrite.ir.variable_collections import variable_definitions
from mprewrite.ops import ASSIGNMENTS, RESOURCE_READS
from mprewrite.ops.schema import Tag

_FORWARDERS = ops.tagged(Tag.ALIAS)
_INSPECTORS = ops.tagged(Tag.INSPECTION)
_WRITER_PREFIXES = ("Assign", "Apply", "SparseApply", "Scatter", "StridedSliceAssign", "CountUpTo")


def is_write(node: Node) -> bool:
    """Return whether the node changes a variable."""
    if not node.op.removeprefix("Resource").startswith(_WRITER_PREFIXES) or not node.input_ports:
        return False
    return node.input_ports[0].is_ref or node.input_ports[0].fixed == RESOURCE


def _callers_variable(name: str, handles: Iterable[Value], write: Node) -> Variable:
    """Return a Variable for a handle that the caller passes in, typed by the function's signature or by a write."""
    parameters = (handle.node.graph.parameters.get(handle.node) for handle in handles)
    stated = next((data for each in parameters if each for data in each.definition.handle_data), None)
    dtype = stated.dtype if stated else write.attr("dtype").type or write.attr("T").type
    return Variable(name, dtype, shape_of(stated.shape) if stated else None, fixed_because="it is the caller's own")


@dataclass
class Accesses:
    """The tensors that hold one variable's handle, and their uses by kind."""

    handles: list[Value] = field(default_factory=list)
    reads: list[Use] = field(default_factory=list)
    writes: list[Use] = field(default_factory=list)
    loads: list[Use] = field(default_factory=list)  # Initializers, and assignments straight from a placeholder.
    entries: list[savers.Entry] = field(default_factory=list)
    inspections: list[Use] = field(default_factory=list)
    escapes: list[Use] = field(default_factory=list)  # Into ops, or out to callers, that are not understood.
    has_setter: bool = False  # Whether an op other than the initializer assigns it a value that the user feeds.


class VariableUse:
    """Finds each variable's accesses (`of`), and the variables that each handle may stand for (`variables_at`)."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        model = flow.model
        self.of: dict[Variable, Accesses] = {}
        self.variables_at: dict[Value, list[Variable]] = defaultdict(list)
        self._initializers = {
            program.main.nodes.get(definition.initializer_name.partition(":")[0])
            for program in model.programs
            for definition in variable_definitions(program)
        }
        self._fed = model.fed_values()
        self._entries: dict[Use, list[savers.Entry]] = defaultdict(list)
        saver_ops = [node for node in model.nodes() if node.op in (savers.SAVE, savers.RESTORE)]
        # Savers that a signature or method runs work on the user's files, and count as ordinary reads and writes.
        self.savers = [node for node in saver_ops if not self._is_served(node)]
        for entry in (entry for node in self.savers for entry in savers.entries(node, flow)):
            if entry.access.node not in self._initializers:
                self._entries[entry.access].append(entry)
        captures: dict[Variable, list[Value]] = defaultdict(list)
        passed_handles = []
        for graph in model.graphs():
            for argument in graph.arguments:
                if captured := model.captures.get(argument):
                    captures[captured].append(argument.output)
                elif argument.output.dtype == RESOURCE and flow.is_public(graph):
                    passed_handles.append(argument.output)
        # Handles that may be a caller's own variable, so the dtype that is read from them must not change.
        self.foreign = closure(passed_handles, self._aliases)
        for variable in model.variables:
            self._follow(variable, [*(node.output for node in variable.handles), *captures[variable]])
        inputs = (node.output for program in model.programs for node in program.main if node.op in ops.PLACEHOLDERS)
        # The callers' variables that the model writes. They are in `of`, but not among the model's own.
        self.fed_variables = self._written_through(value for value in inputs if value.dtype == RESOURCE)
        self.passed_variables = self._written_through(passed_handles)
        traced = {(entry.op, entry.position) for accesses in self.of.values() for entry in accesses.entries}
        self.untraced_saved_keys = {
            key
            for node in saver_ops
            for position, key in enumerate(savers.listed_strings(node, 1))
            if node.op == savers.SAVE and (node, position) not in traced
        }

    @cached_property
    def _served(self) -> tuple[Container[Graph], Container[Node]]:
        flow = self._flow
        methods = flow.with_callees(graph for graph in flow.model.graphs() if graph.function and flow.is_public(graph))
        return methods, executed(value.node for program in flow.model.programs for value in program.fetched_values())

    def _is_served(self, node: Node) -> bool:
        """Return whether a signature or a saved method runs the node."""
        graphs, nodes = self._served
        return node.graph in graphs or node in nodes

    def _follow(self, variable: Variable, starts: list[Value]) -> None:
        self.of[variable] = accesses = Accesses(list(closure(starts, self._aliases)))
        for handle in accesses.handles:
            self.variables_at[handle].append(variable)
            for use in handle.uses:
                self._classify(use, variable, accesses)

    def _written_through(self, inputs: Iterable[Value]) -> list[Variable]:
        """Create and follow a Variable for each input handle that is written, unless it is a known variable's."""
        found = []
        for start in (value for value in inputs if value not in self.variables_at):
            handles = closure([start], self._aliases)
            if writes := [use.node for handle in handles for use in handle.uses if is_write(use.node)]:
                found.append(_callers_variable(start.node.name, handles, writes[0]))
                self._follow(found[-1], [start])
        return found

    def may_be_passed(self, variable: Variable) -> bool:
        """Return whether a caller could hand this variable to a saved function that writes its argument."""
        return bool(variable.objects) and any(
            other.dtype == variable.dtype and other.shape in (None, variable.shape) for other in self.passed_variables
        )

    def _aliases(self, handle: Value) -> Iterator[Value]:
        for use in handle.uses:
            node = use.node
            if handle.port.is_ref:
                if (use.port.is_ref and use.position == 0) or node.op == "RefMerge":
                    yield from (value for value in node.outputs if value.port.is_ref)
            elif node.op in _FORWARDERS or self._flow.crosses(use):
                yield from (value for value in self._flow.targets(use) if value.dtype == RESOURCE)

    def _classify(self, use: Use, variable: Variable, accesses: Accesses) -> None:
        node, is_ref = use.node, use.value.port.is_ref
        entries = self._entries.get(use, [])
        accesses.entries += entries
        if entries and not any(entry.is_shared for entry in entries):
            return
        if node.op in ASSIGNMENTS and use.position == 0 and self._is_load(node, variable):
            accesses.loads.append(use)
            accesses.has_setter |= self._is_setter(node) and not self._is_initializer(node, variable)
        elif is_write(node) and (use.port.is_ref or not is_ref):
            accesses.writes.append(use)
        elif node.op in _INSPECTORS or (is_ref and use.port.is_ref and node.op in _FORWARDERS):
            accesses.inspections.append(use)
        elif node.op in RESOURCE_READS or (is_ref and not use.port.is_ref and node.signature):
            accesses.reads.append(use)
        elif node.op == RESULT:
            if self._flow.is_public(node.graph):
                accesses.escapes.append(use)
        elif node.op not in _FORWARDERS and (not callees(node) or any(map(is_swappable, callees(node)))):
            accesses.escapes.append(use)

    def _is_load(self, assign: Node, variable: Variable) -> bool:
        if not assign.graph.is_top_level or self._is_served(assign):
            return False
        is_restore = assign.inputs[1].node.op in ("Restore", "RestoreSlice")
        return is_restore or self._is_initializer(assign, variable) or self._is_setter(assign)

    def _is_initializer(self, assign: Node, variable: Variable) -> bool:
        return (
            assign in self._initializers
            or assign.graph.program.meta.HasField("object_graph_def")
            or any(assign.origin == f"{handle.name}/Assign" for handle in variable.handles)
        )

    def _is_setter(self, assign: Node) -> bool:
        """Return whether the op assigns a placeholder that no signature feeds, perhaps through a rewrite's cast."""
        value = assign.inputs[1]
        if value.node.op == "Cast":
            value = value.node.inputs[0]
        return value.node.op == "Placeholder" and value not in self._fed

    def live_writes(self) -> dict[Node, list[Variable]]:
        """Return the writes in the graphs that users can run."""
        return {node: written for node, written in self.writes().items() if node.graph in self._flow.live_graphs}

    def writes(self) -> dict[Node, list[Variable]]:
        """Return each op that updates variables while the model runs, with the variables that it updates."""
        found: dict[Node, list[Variable]] = defaultdict(list)
        for variable, accesses in self.of.items():
            for use in accesses.writes:
                found[use.node].append(variable)
        return dict(found)

    def values_read(self, variable: Variable) -> list[Value]:
        """Return the tensors that hold the variable's content. A ref variable is such a tensor itself."""
        reads = self.of[variable].reads
        return list(dict.fromkeys(use.value if use.value.port.is_ref else use.node.output for use in reads))
