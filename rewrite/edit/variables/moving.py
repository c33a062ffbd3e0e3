"""Rename variables to `mprewrite/folded/...`, and remove them from every attribute and list where old code looks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from mprewrite.analysis.variables.savers import listed_strings
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.edit.builder import Builder, become_no_op
from mprewrite.edit.variables.object_graph import listed_beside, move_objects
from mprewrite.edit.variables.savers import set_strings
from mprewrite.ir.graph import OWN_READ, SCOPE, SHORTENED_LIST_ATTR, Node, Program
from mprewrite.ir.model import Model, Variable
from mprewrite.ir.naming import distinct
from mprewrite.ir.tensorflow_internals import CondContextDef, WhileContextDef
from mprewrite.ir.variable_collections import parse_definition, variable_collections

FOLDED_SCOPE = f"{SCOPE}/folded/"
_CONTEXTS = {"cond_context": CondContextDef, "while_context": WhileContextDef}


def move_variables(model: Model, use: VariableUse, variables: list[Variable]) -> None:
    """Give the variables new names and checkpoint keys. The model's own savers follow."""
    checkpoint = model.checkpoint
    assert checkpoint is not None
    wanted = (FOLDED_SCOPE + variable.name.removeprefix(FOLDED_SCOPE) for variable in variables)
    names = distinct(wanted, besides=[variable.name for variable in model.variables])
    for variable, name in zip(variables, names, strict=True):
        variable.name = name
        if variable.key and not variable.objects:
            checkpoint.renamed[variable.key] = name
    for program in model.programs:
        if program.meta.HasField("object_graph_def"):
            checkpoint.renamed.update(move_objects(model, program, variables))
        renamed: dict[str, str] = {}
        needed = needed_by_name(program)
        for variable in variables:
            renamed |= _rename_nodes(program, variable, use, needed)
        _rename_in_collections(program, renamed)
    for saver in use.savers:
        keys = listed_strings(saver, 1)
        if not checkpoint.renamed.keys().isdisjoint(keys):
            set_strings(saver, 1, [checkpoint.renamed.get(key, key) for key in keys])


def mark_rest_of_lists(model: Model, use: VariableUse, leaving: list[Variable]) -> None:
    """Mark what is left of a list such as `trainable_variables`. A live function refuses to train just that."""
    trainable = [variable for variable in leaving if variable.trainable]
    rest = (variable for variable in listed_beside(model, trainable) if variable.trainable)
    for variable in set(rest).difference(leaving):
        for read in use.of[variable].reads:
            read.node.proto.attr[SHORTENED_LIST_ATTR].s = trainable[0].name.encode()


def _rename_nodes(program: Program, variable: Variable, use: VariableUse, needed: set[Node]) -> dict[str, str]:
    """Rename the variable's top-level handles and loads, and return the new name for each old one."""
    main, renamed = program.main, {}

    def rename(node: Node, name: str) -> None:
        old = node.name
        main.rename(node, name)
        main.removed_names.add(old)
        renamed[old] = node.name

    for handle in (node for node in variable.handles if node.graph is main):
        own_read = main.nodes.get(handle.name + OWN_READ)
        rename(handle, variable.name)
        if handle.attr("shared_name").s:
            handle.proto.attr["shared_name"].s = handle.name.encode()
        if own_read and own_read.inputs == [handle.output] and own_read not in needed:
            rename(own_read, handle.name + OWN_READ)
        elif own_read:
            read = Builder(main).node(
                "ReadVariableOp", handle.output, name=handle.name + OWN_READ, dtype=variable.dtype
            )
            renamed[own_read.name] = read.name
    for load in (load.node for load in use.of[variable].loads if load.node.graph is main):
        rename(load, f"{variable.name}/Assign")
        if not variable.objects and not any(value.uses for value in load.outputs):
            become_no_op(load)  # The initial value is not folded, so a model that was not restored must raise.
    return renamed


def needed_by_name(program: Program) -> set[Node]:
    """Return the top-level nodes that are fed, fetched, or read by a fetch-only node."""
    main = program.main
    inputs = {name.lstrip("^").partition(":")[0] for proto in main.fetch_only.values() for name in proto.input}
    named = {value.node for value in (*program.fed_values(), *program.fetched_values())}
    return named | {node for node in main if node.name in inputs}


def _rename_in_collections(program: Program, renamed: Mapping[str, str]) -> None:
    """Drop the variables from each collection but that of all variables, from which a new saver is built."""

    def follow(tensor: str) -> str:
        node, colon, index = tensor.partition(":")
        return renamed.get(node, node) + colon + index

    collections = program.meta.collection_def
    for name, items in variable_collections(program):
        kept = []
        for item in items:
            definition = parse_definition(item)
            if follow(definition.variable_name) == definition.variable_name:
                kept.append(item)
            elif name == "variables":
                for field in ("variable_name", "initializer_name", "snapshot_name"):
                    setattr(definition, field, follow(getattr(definition, field)))
                kept.append(definition.SerializeToString())
        items[:] = kept
    for name, collection in list(collections.items()):
        if collection.HasField("node_list"):
            collection.node_list.value[:] = [item for item in collection.node_list.value if follow(item) == item]
        elif name in _CONTEXTS and collection.HasField("bytes_list"):
            contexts = [_CONTEXTS[name].FromString(item) for item in collection.bytes_list.value]
            for context in contexts:
                _rename_in_context(context, follow)
            collection.bytes_list.value[:] = [context.SerializeToString(deterministic=True) for context in contexts]


def _rename_in_context(context: Any, follow: Callable[[str], str]) -> None:
    """Rename tensors in the record of a v1 loop or branch, which an import looks up one by one."""
    values = context.values_def
    values.values[:] = list(map(follow, values.values))
    external = {follow(outer): follow(inner) for outer, inner in values.external_values.items()}
    values.external_values.clear()
    values.external_values.update(external)
    for nested in context.nested_contexts:
        _rename_in_context(getattr(nested, nested.WhichOneof("ctxt")), follow)
