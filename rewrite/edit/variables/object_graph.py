"""Edits to the three copies of a TF2 object graph: in the meta graph, the checkpoint and the traced save."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from mprewrite.analysis.flow import Flow
from mprewrite.analysis.variables.discovery import VALUE_ATTRIBUTE
from mprewrite.analysis.variables.savers import FIRST_SAVED_INPUT, SAVE, listed_strings
from mprewrite.edit.builder import set_constant
from mprewrite.edit.protos import remove_where
from mprewrite.ir.dtypes import STRING
from mprewrite.ir.model import OBJECT_GRAPH_KEY, Model, Program, Variable
from mprewrite.ir.tensorflow_internals import TrackableObjectGraph
from mprewrite.ir.tensors import constant_array

_PLAIN_OBJECT = "_generic_user_object"
# Users hand these whole to a tape or an optimizer, where a gap would load as None.
_LISTINGS = ("variables", "trainable_variables", "weights", "trainable_weights")


def key_for(name: str) -> str:
    """Return the checkpoint key of a variable that `add_objects` adds."""
    return f"{name}/.ATTRIBUTES/{VALUE_ATTRIBUTE}"


@contextmanager
def _checkpoint_copies(model: Model, program: Program) -> Iterator[list[TrackableObjectGraph]]:
    flow = Flow(model)
    saved = [
        node.inputs[FIRST_SAVED_INPUT + position]
        for graph in program.graphs()
        for node in graph
        if node.op == SAVE
        for position, key in enumerate(listed_strings(node, 1))
        if key == OBJECT_GRAPH_KEY
    ]
    constants = [value.node for value in flow.upstream(saved, lambda use: True) if value.node.op == "Const"]
    copies = {node: TrackableObjectGraph.FromString(constant_array(node).item()) for node in constants}
    stored = model.checkpoint.object_graph if model.checkpoint else None
    yield [*copies.values(), *([] if stored is None else [stored])]
    for node, copy in copies.items():
        set_constant(node, copy.SerializeToString(deterministic=True), STRING)


def _make_plain(item: Any) -> None:
    item.Clear()
    item.user_object.identifier = _PLAIN_OBJECT
    item.user_object.version.producer = item.user_object.version.min_consumer = 1


def add_objects(model: Model, program: Program, variables: list[Variable]) -> None:
    """Add the variables to every copy of the object graph. One named "a/b" becomes the attribute root.a.b."""
    objects = program.meta.object_graph_def.nodes
    with _checkpoint_copies(model, program) as copies:

        def child(parent: int, name: str, fill: Callable[[Any], None]) -> int:
            for link in objects[parent].children:
                if link.local_name == name:
                    return int(link.node_id)
            fill(objects.add())
            for nodes in (objects, *(copy.nodes for copy in copies)):
                while len(nodes) < len(objects):
                    nodes.add()
                nodes[parent].children.add(node_id=len(objects) - 1, local_name=name)
            return len(objects) - 1

        for variable in variables:
            scope, name = variable.name.split("/")
            parent = child(0, scope, _make_plain)
            i = child(parent, name, lambda item: None)
            if (program, i) not in variable.objects:
                variable.objects.append((program, i))
            saved = objects[i].variable
            saved.name, saved.dtype = variable.name, variable.dtype
            saved.shape.CopyFrom(tf.TensorShape(variable.shape).as_proto())
            for copy in copies:
                copy.nodes[i].attributes.add(name=VALUE_ATTRIBUTE, full_name=variable.name, checkpoint_key=variable.key)
                copy.nodes[i].has_checkpoint_values.value = copy.nodes[parent].has_checkpoint_values.value = True


def remove_objects(model: Model, program: Program, ids: set[int]) -> None:
    """Unlink the objects but keep their places, because ids are stored all over the model."""
    objects = program.meta.object_graph_def.nodes
    tuples = {i for i, item in enumerate(objects) if item.user_object.identifier == "trackable_tuple_wrapper"}
    listings = {link.node_id for item in objects for link in item.children if link.local_name in _LISTINGS}
    with _checkpoint_copies(model, program) as copies:
        for nodes in (objects, *(copy.nodes for copy in copies)):
            for i, item in enumerate(nodes):
                if i in ids:
                    _make_plain(item) if nodes is objects else item.Clear()
                if i in listings or i not in tuples:  # A tuple cannot have gaps, and its items are known by position.
                    remove_where(item.children, lambda link: link.node_id in ids)
                remove_where(getattr(item, "dependencies", []), lambda link: link.node_id in ids)
                remove_where(
                    item.slot_variables,
                    lambda slot: slot.slot_variable_node_id in ids or slot.original_variable_node_id in ids,
                )
                if i in listings and all(link.local_name.isdecimal() for link in item.children):
                    for position, link in enumerate(item.children):
                        link.local_name = str(position)
