"""Add and retype variables, in every place where a model records them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.use import VariableUse
from mprewrite.edit.builder import Builder
from mprewrite.edit.functions import add_argument, add_result, extend_call
from mprewrite.edit.retyping import hand_over_name, reconcile
from mprewrite.edit.variables.object_graph import add_objects, key_for
from mprewrite.edit.variables.savers import join_saver
from mprewrite.ir.calls import callees
from mprewrite.ir.dtypes import RESOURCE, numpy_dtype
from mprewrite.ir.graph import OWN_READ, SCOPE, Graph, Node, Program, Slot, Value, shape_proto
from mprewrite.ir.model import Model, Variable
from mprewrite.ir.tensorflow_internals import VariableDef
from mprewrite.ir.variable_collections import variable_definitions
from mprewrite.ops import LOOPS, RESOURCE_READS

INITIALIZER = f"{SCOPE}/init"


def add_variables(model: Model, program: Program, values: dict[str, tuple[Any, int]], device: str) -> list[Variable]:
    """Add resource variables that are initialized, saved and restored with the rest."""
    has_objects = program.meta.HasField("object_graph_def")
    groups = [] if has_objects else _grouped_initializers(model, program)
    known = {variable.name: variable for variable in model.variables}
    if all(name in known and any(n.graph is program.main for n in known[name].handles) for name in values):
        return [known[name] for name in values]
    added = []
    for name, (value, dtype) in values.items():
        shape = np.shape(value)
        variable = known.get(name) or Variable(name, dtype, shape, False, key=key_for(name) if has_objects else name)
        if name not in known:
            model.variables.append(variable)
        builder = Builder(program.main, name, device)
        handle = builder.node("VarHandleOp", name=name, dtype=dtype, shape=shape, shared_name=name)
        variable.handles.append(handle)
        if model.checkpoint and variable.key:
            model.checkpoint.added[variable.key] = np.asarray(value, numpy_dtype(dtype))
        if not has_objects:
            _declare(builder, handle, builder.constant(value, dtype, f"{name}/initial_value"), groups)
        added.append(variable)
    if has_objects:
        add_objects(model, program, added)
    flow = Flow(model)
    for variable in added:
        join_saver(program, variable, partial(handle_in, variable=variable, flow=flow))
    return added


def _declare(builder: Builder, handle: Node, start: Value, groups: list[Node]) -> None:
    graph, name = handle.graph, handle.name
    assign = builder.node("AssignVariableOp", handle.output, start, name=f"{name}/Assign")
    read = builder.value("ReadVariableOp", handle.output, name=name + OWN_READ, dtype=start.dtype)
    for group in (*groups, graph.nodes.get(INITIALIZER) or Builder(graph).node("NoOp", name=INITIALIZER)):
        group.add_control(assign)
    collections = graph.program.meta.collection_def
    if "variables" in collections and collections["variables"].HasField("bytes_list"):
        definition = VariableDef(
            variable_name=handle.output.name,
            initializer_name=assign.name,
            initial_value_name=start.name,
            snapshot_name=read.name,
            is_resource=True,
        )
        collections["variables"].bytes_list.value.append(definition.SerializeToString())


def _grouped_initializers(model: Model, program: Program) -> list[Node]:
    """Return the NoOps that group initializers, except those for local variables, which run after each restore."""
    use = VariableUse(Flow(model))
    local = {definition.variable_name for definition in variable_definitions(program, "local_variables")}
    loads = {
        load.node
        for accesses in use.of.values()
        for load in accesses.loads
        if load.node.graph is program.main and load.value.name not in local
        if not load.node.inputs[1].node.op.startswith(("Placeholder", "Restore"))
    }
    groups = [node for node in program.main if node.op == "NoOp" and not node.is_added and loads & set(node.controls)]
    # A group that covers only some variables is meant to reset just those, such as a new optimizer's.
    widest = max((len(group.controls) for group in groups), default=0)
    return [g for g in groups if len(g.controls) == widest or g.name.split("/")[0] == "init"]


def handle_in(graph: Graph, variable: Variable, flow: Flow) -> Value:
    """Return the variable's handle within any graph, passing it down through every caller if need be."""
    if graph.is_top_level:
        return next(node.output for node in variable.handles if node.graph is graph)
    label = variable.name.replace("/", "_").lower()
    if label in graph.nodes:
        return graph.nodes[label].output
    handle = add_argument(graph, label, RESOURCE)
    if variable.shape:  # Loaders infer the shapes of a function's reads from this.
        stated = graph.parameters[handle.node].definition.handle_data
        stated.add(dtype=variable.dtype, shape=shape_proto(variable.shape))
    sites = flow.sites.get(graph, [])
    if any(site.op in LOOPS and callees(site)[-1] is graph for site in sites):
        add_result(graph, handle)
    if flow.is_public(graph):
        concrete = graph.program.meta.object_graph_def.concrete_functions[graph.name]
        concrete.bound_inputs.append(variable.ids_in(graph.program)[0])
        flow.model.captures[handle.node] = variable
    for site in sites:
        outer = handle_in(site.graph, variable, flow)
        if outer not in site.inputs:
            extend_call(site, outer)
            for sibling in callees(site):
                handle_in(sibling, variable, flow)
    return handle


def retype_variables(model: Model, use: VariableUse, variables: Iterable[Variable], dtype: int) -> None:
    """Change the variables' dtype in the graphs, the object graph and the checkpoint.

    Reads and writes change dtype under their own names, unless a signature or the user names them.
    """
    named = model.named_nodes()
    edited: dict[Graph, None] = {}
    for variable in variables:
        for slot in list(_slots_of(variable, use)):
            node = slot.node
            if node in named and node.is_public and node not in variable.handles:
                hand_over_name(node, "retyped")
            node.set_type(slot.attr, dtype, slot.position)
            edited[node.graph] = None
        for handle in use.of[variable].handles:
            parameter = handle.node.graph.parameters.get(handle.node)
            for data in parameter.definition.handle_data if parameter else []:
                data.dtype = dtype
        for program, i in variable.objects:
            program.meta.object_graph_def.nodes[i].variable.dtype = dtype
        if model.checkpoint and variable.key:
            model.checkpoint.retyped[variable.key] = dtype
        variable.dtype = dtype
    for graph in edited:
        reconcile(graph)


def _slots_of(variable: Variable, use: VariableUse) -> Iterator[Slot]:
    accesses = use.of[variable]
    yield from (Slot(node, "dtype") for node in variable.handles)
    for entry in accesses.entries:
        yield from entry.slots
    for access in (*accesses.writes, *accesses.loads, *accesses.inspections, *(e.access for e in accesses.entries)):
        attrs = {slot.attr for slot in access.node.slots()}
        if access.node.op != "VariableShape":
            yield from (Slot(access.node, attr) for attr in ("dtype", "T") if attr in attrs)
    for read in accesses.reads:
        if read.node.op in RESOURCE_READS or read.node.op == "Identity":
            yield Slot(read.node, "T" if read.node.op == "Identity" else "dtype")
