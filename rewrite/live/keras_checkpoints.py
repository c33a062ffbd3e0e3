"""Keep a live function's state in the TensorFlow checkpoints of a tf-keras model, such as those of BackupAndRestore.

A registered saver writes it. As plain variables, it would get a warning where the model is restored without
mprewrite, and would fail `assert_consumed` on a checkpoint that lacks it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from mprewrite.ir.tensorflow_internals import Trackable, register_checkpoint_saver

_HOLDER, _CHILD = "_mprewrite_checkpoint", "values"  # Checkpoints hold these names.


def track_in_checkpoints(model: Any, state: Any) -> None:
    """Add `state`, which has `save_own_variables` and `load_own_variables`, to the model's checkpoints.

    If the model has already read one that holds it, this restores it.
    """
    if not isinstance(model._lookup_dependency(_HOLDER), _Holder):
        model._track_trackable(_Holder(_Values(state)), _HOLDER, overwrite=True)


class _Values(Trackable):  # type: ignore[misc]
    def __init__(self, state: Any) -> None:
        self.state = state


class _Holder(Trackable):  # type: ignore[misc]
    """Hides the values from a SavedModel, which could then be loaded only where the saver is registered."""

    def __init__(self, values: _Values) -> None:
        self._values = values

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        return {_CHILD: self._values} if save_type == "checkpoint" else {}

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._values if name == _CHILD else None


def _save(trackables: Mapping[str, _Values], file_prefix: Any) -> list[Any]:
    tensors: dict[str, Any] = {}
    for path, values in trackables.items():
        values.state.save_own_variables(store := dict[str, Any]())
        tensors |= {f"{path}/{key}": tf.convert_to_tensor(value) for key, value in store.items()}
    if not tensors:
        return []
    names, slices = list(tensors), [""] * len(tensors)
    tf.raw_ops.SaveV2(prefix=file_prefix, tensor_names=names, shape_and_slices=slices, tensors=list(tensors.values()))
    return [file_prefix]


def _restore(trackables: Mapping[str, _Values], merged_prefix: Any) -> None:
    def read(prefix: Any) -> None:
        reader = tf.train.load_checkpoint(prefix.numpy().decode())
        for path, values in trackables.items():
            keys = (key for key in reader.get_variable_to_shape_map() if key.startswith(f"{path}/"))
            values.state.load_own_variables({key.removeprefix(f"{path}/"): reader.get_tensor(key) for key in keys})

    tf.py_function(read, [merged_prefix], [])  # Only the file knows the keys, and its name may be symbolic.


register_checkpoint_saver("mprewrite", "LiveState", lambda each: isinstance(each, _Values), _save, _restore)
