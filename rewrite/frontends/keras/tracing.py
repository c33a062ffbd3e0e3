"""Save a Keras model's inference as a SavedModel.

Keras's own export names inputs differently from version to version, and may store each weight twice.
"""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import tensorflow as tf

from mprewrite.formats import protobufs
from mprewrite.frontends.keras.interface import arguments_of, layers_of, output_names
from mprewrite.frontends.keras.recurrent import portable_recurrent_layers
from mprewrite.ir.naming import distinct
from mprewrite.ir.tensorflow_internals import SavedModel

_SIGNATURE = "serving_default"
_NOT_IN_OP_NAME = re.compile(r"[^A-Za-z0-9_.-]")


class _Root(tf.Module):  # type: ignore[misc]
    """The saved object. It has `serve`, `variables` and `trainable_variables`, as one that Keras exports has."""

    variables: Any = None  # Overrides tf.Module's property, which would not be saved.
    trainable_variables: Any = None


def save_keras_model(model: Any, folder: Path) -> None:
    """Write a SavedModel with one trace of the model, and with only the variables and tables that this reads."""
    arguments = arguments_of(model)
    wanted = tf.nest.flatten(list(arguments.values()))
    names = distinct(_NOT_IN_OP_NAME.sub("_", spec.name).lstrip("_-") or "input" for spec in wanted)
    flat = [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in zip(wanted, names, strict=True)]
    specs = tf.nest.pack_sequence_as(list(arguments.values()), flat)

    def serve(*values: Any) -> Any:
        first, *others = values
        return model(first, **dict(zip(list(arguments)[1:], others, strict=True)), training=False)

    def serving_default(*tensors: Any) -> dict[str, Any]:
        return output_names(model, root.serve(*tf.nest.pack_sequence_as(specs, tensors)))

    root = _Root()
    with portable_recurrent_layers(model):
        root.serve = tf.function(serve, input_signature=specs)
        trace = root.serve.get_concrete_function()
        by_handle = {id(variable.handle): variable for variable in trace.variables}
        handles = [id(tensor) for tensor in trace.captured_inputs if tensor.dtype == tf.resource]
        root.variables = [by_handle[handle] for handle in handles if handle in by_handle]
        root.trainable_variables = [variable for variable in root.variables if variable.trainable]
        if len(handles) > len(root.variables):
            root.resources = _resources(model, handles)
        # Saving traces `serve` anew. A signature that was traced before would keep a second copy of the model.
        signature = tf.function(serving_default, input_signature=flat, autograph=False)
        tf.saved_model.save(root, str(folder), {_SIGNATURE: signature})
    (folder / "fingerprint.pb").unlink(missing_ok=True)  # It holds a random id.
    if renamed := {name: spec.name for name, spec in zip(names, wanted, strict=True) if name != spec.name}:
        _rename_inputs(folder / "saved_model.pb", renamed)


def _rename_inputs(file: Path, names: dict[str, str]) -> None:
    """Give the signature's inputs names that tracing refuses, such as a column's with a space in it."""
    saved = protobufs.read(file, SavedModel())
    inputs = saved.meta_graphs[0].signature_def[_SIGNATURE].inputs
    infos = {names.get(name, name): info.SerializeToString() for name, info in inputs.items()}
    inputs.clear()
    for name, info in infos.items():
        inputs[name].ParseFromString(info)
    protobufs.write(file, saved, as_text=False)


def _resources(model: Any, handles: list[int]) -> list[Any]:
    """Return the lookup tables behind these handles."""
    held = (item for layer in layers_of(model) for item in vars(layer).values())
    tables = (item for item in held if isinstance(item, tf.saved_model.experimental.TrackableResource))
    by_handle = {id(table.resource_handle): table for table in tables}
    used = [by_handle[handle] for handle in handles if handle in by_handle]
    if any(type(getattr(table, "_initializer", None)).__name__ == "NullInitializer" for table in used):
        raise ValueError("one of its lookup layers has no vocabulary, which an HDF5 file of Keras 3 does not keep")
    return used
