"""Remove variables from the graphs, collections, object graph and checkpoint."""

from __future__ import annotations

from collections.abc import Iterable

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.savers import SAVE
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import remove_arguments, stop_passing
from mprewrite.edit.variables.object_graph import remove_objects
from mprewrite.edit.variables.savers import drop_entries
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import BOOL, STRING
from mprewrite.ir.graph import ARGUMENT, RESULT, Graph, Node, Program, Value
from mprewrite.ir.model import Model, Variable
from mprewrite.ir.reachability import closure
from mprewrite.ir.tensorflow_internals import CondContextDef
from mprewrite.ir.variable_collections import parse_definition, variable_collections
from mprewrite.ops import CALLERS, CALLS, LOOPS, VARIABLES

_STATUS_CHECKS = ("VarIsInitializedOp", "IsVariableInitialized")


def is_unread(variable: Variable, use: VariableUse) -> bool:
    """Return whether a saved object's variable is only saved, initialized and passed to calls that ignore it."""
    accesses = use.of[variable]
    loads = {load.node for load in accesses.loads}
    is_in_no_loop_or_branch = all(
        user.node.op in CALLS or not callees(user.node) for handle in accesses.handles for user in handle.uses
    )
    return (
        bool(variable.objects)
        and is_in_no_loop_or_branch
        and not any(read.node.graph.fetch_only for read in accesses.reads)
        and all(read.node.graph.is_top_level and loads.issuperset(read.node.successors()) for read in accesses.reads)
    )


def remove_variables(model: Model, variables: list[Variable]) -> None:
    """Remove the variables and all that is computed from them, which the caller knows to be only bookkeeping."""
    flow = Flow(model)
    use = VariableUse(flow)
    entries = [entry for variable in variables for entry in use.of[variable].entries]
    handles = [handle for variable in variables for handle in use.of[variable].handles]
    drop_entries(entry for entry in entries if entry.op.op == SAVE)
    for check in [user.node for handle in handles for user in handle.uses if user.node.op in _STATUS_CHECKS]:
        # Code that lists uninitialized variables packs these by position.
        if any(user.node.op == "Pack" for user in check.output.uses):
            check.output.replace_uses(Builder.beside(check).constant(True, BOOL))
    users = [user for handle in handles for user in _users(handle)]
    removed = closure([*(handle.node for handle in handles if handle.node.op not in LOOPS), *users], _dependents)
    for entry in entries:
        removed.update(dict.fromkeys(entry.copies))
    for merge in [user.node for node in removed for value in node.outputs for user in value.uses]:
        if merge.op == "MergeSummary":
            _drop_summaries(merge, removed)
    removed.update(_with_initial_values(removed, model))
    arguments = [node for node in removed if node.op == ARGUMENT]
    stop_passing(arguments, flow.sites)
    for graph in model.graphs():
        graph.remove(node for node in removed if node.graph is graph and node.op != ARGUMENT)
    remove_arguments(arguments, flow.sites)
    drop_entries(entry for entry in entries if entry.op.op != SAVE)
    for program in model.programs:
        _clean_collections(program)
        if ids := {i for variable in variables for i in variable.ids_in(program)}:
            remove_objects(model, program, ids)
    if model.checkpoint:
        for key in filter(None, (variable.key for variable in variables)):
            model.checkpoint.removed.add(key)
            model.checkpoint.added.pop(key, None)
    gone = set(variables)
    model.variables = [variable for variable in model.variables if variable not in gone]


def _users(value: Value) -> list[Node]:
    """Return the nodes that cannot do without the tensor. A call only stops passing it."""
    users = (use.node for use in value.uses)
    return [user for user in users if user.op not in CALLERS and user.op not in (RESULT, "MergeSummary")]


def _dependents(node: Node) -> Iterable[Node]:
    return [user for value in node.outputs for user in _users(value)]


def _drop_summaries(merge: Node, removed: dict[Node, None]) -> None:
    kept = [value for value in merge.inputs if value.node not in removed]
    merge.set_inputs(kept or [Builder.beside(merge).constant("", STRING)])
    merge.proto.attr["N"].i = len(merge.inputs)
    merge.refresh()


def _with_initial_values(removed: dict[Node, None], model: Model) -> dict[Node, None]:
    """Return the removed nodes plus the variables' initial values, which may be as large as the variables.

    An initial value is a node in the variable's name scope that nothing else reads.
    """
    scopes = tuple(f"{node.name}/" for node in removed if node.op in VARIABLES)
    named = model.named_nodes()
    found = dict(removed)
    pending = list(removed)
    for node in pending:
        for before in node.predecessors():
            is_private = before.graph.is_top_level and before.name.startswith(scopes) and before not in named
            is_spare = is_private and before not in found and before.op not in VARIABLES
            if is_spare and all(after in found for after in before.successors()):
                found[before] = None
                pending.append(before)
    return found


def _is_gone(graph: Graph, name: str) -> bool:
    name = name.partition(":")[0]
    return name in graph.removed_names and name not in graph.nodes


def _clean_collections(program: Program) -> None:
    main, collections = program.main, program.meta.collection_def
    remaining = {}
    for name, items in variable_collections(program):
        items[:] = remaining[name] = [i for i in items if not _is_gone(main, parse_definition(i).variable_name)]
    for name, collection in collections.items():
        if names := collection.node_list.value:
            names[:] = remaining[name] = [item for item in names if not _is_gone(main, item)]
    if (name := "cond_context") in collections:
        items = collections[name].bytes_list.value
        items[:] = remaining[name] = [i for i in items if not _is_gone(main, CondContextDef.FromString(i).pivot_name)]
    for name, kept in remaining.items():
        if not kept:
            del collections[name]
