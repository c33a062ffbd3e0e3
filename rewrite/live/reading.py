"""From a traced function to a Model, laid out as a SavedModel that holds only this function would be."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from mprewrite.formats.reading import model_of
from mprewrite.ir.model import Model
from mprewrite.ir.tensorflow_internals import MetaGraphDef, content_of

_ROOT_OBJECT = 0


def read_trace(trace: Any, captures: list[Any], variables: Iterable[Any]) -> Model:
    """Return the model of a concrete function whose only inputs are `captures`.

    `variables` give names to the handles among those, and say which are trainable.
    """
    holder = tf.Graph()
    trace.add_to_graph(holder)
    meta = MetaGraphDef(graph_def=holder.as_graph_def(add_shapes=True))
    objects = meta.object_graph_def
    objects.nodes.add()
    bound = objects.concrete_functions[trace.name.decode()].bound_inputs
    by_handle = {id(part.handle): part for variable in variables for part in _parts(variable)}
    for capture, argument in zip(captures, trace.inputs, strict=True):
        content = content_of(argument)
        bound.append(len(objects.nodes) if content else _ROOT_OBJECT)
        if content:
            saved, live = objects.nodes.add().variable, by_handle.get(id(capture))
            saved.dtype = content[0]
            saved.shape.CopyFrom(content[1])
            # TensorFlow lists every variable that is read. One that is only written is state, such as a slot.
            saved.name = argument.op.name if live is None else live.name.partition(":")[0]
            saved.trainable = live is not None and live.trainable
    model = model_of([meta])
    for node in model.nodes():
        # These name Python functions that refer to the trace's own tensors. The result is never differentiated.
        node.drop_attr("_gradient_op_type")
    return model


def _parts(variable: Any) -> Iterable[Any]:
    """Return a distributed variable's copies, or else the variable itself."""
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]
