"""Train the caller's half variables through float32 master copies, because small updates vanish in half."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite.errors import ModelError
from mprewrite.ir.dtypes import FLOAT32, HALVES, Array
from mprewrite.ir.graph import SCOPE, Graph
from mprewrite.ir.model import Model, Variable
from mprewrite.ir.tensorflow_internals import ResourceVariable, content_of

# Functions that train one variable share its copy, or each would miss what the others' steps left there.
_SHARED: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
_PREFIX = "master_copy_"
_LOST_STATE = (
    "resumes from optimizer state that was stored in half, where small values vanish, so its steps may be far too "
    "large. Put the function in the checkpoint too, or wrap a Keras model's step before load_weights, or fine-tune a "
    "model that was rewritten with weights='float32'."
)


class MasterCopies:
    """Holds a float32 copy of each half variable that a function trains. Calls `on_new(name, copy)` for each."""

    def __init__(self, on_new: Callable[[str, Any], None], warn: Callable[[str], None]) -> None:
        self._on_new, self._warn = on_new, warn
        self._copies: dict[Any, Any] = {}
        self._dtypes: dict[Any, Any] = {}  # Those of the half variables.
        self._slots: set[Any] = set()
        self._old_slots: set[Any] = set()  # Those that no trace has used since the optimizer was replaced.
        self._waiting: dict[str, Array] = {}  # Restored values of copies that no trace has made yet.

    def by_name(self) -> dict[str, Any]:
        return {_name(i): copy for i, copy in enumerate(self._copies.values())}

    def saved_values(self) -> dict[str, Any]:
        used = {_name(i): copy for i, (key, copy) in enumerate(self._copies.items()) if key not in self._old_slots}
        return self._waiting | used

    def expect_new_optimizer(self) -> None:
        """Save no slot's copy until a trace uses it again, as `restore` could take it for that of a new slot."""
        self._old_slots = set(self._slots)

    def restore(self, values: Mapping[str, Array]) -> None:
        """Give the copies their saved values, now or once they are made. One that has none follows its variable."""
        self._waiting = {name: value for name, value in values.items() if name.startswith(_PREFIX)}
        for name, (key, copy) in zip(self.by_name(), self._copies.items(), strict=True):
            if not self._take_waiting(name, key):
                copy.assign(tf.zeros_like(copy))

    def _take_waiting(self, name: str, key: Any) -> bool:
        """Assign a copy the restored value that rounds to its variable, and return whether there is one.

        That may have had another name, if the saved function had trained other variables before.
        """
        copy, dtype = self._copies[key], self._dtypes[key]
        names = sorted((each for each, value in self._waiting.items() if value.shape == copy.shape), key=name.__ne__)
        if not names:
            return False
        stored = tf.raw_ops.ReadVariableOp(resource=key.deref(), dtype=dtype)
        fitting = (each for each in names if tf.reduce_all(tf.cast(self._waiting[each], dtype) == stored))
        # If none fits, the variable may be restored later.
        if (chosen := next(fitting, name)) in names:
            copy.assign(self._waiting.pop(chosen))
        return chosen in names

    @contextmanager
    def substituted(self, handle: Any, argument: Any, variable: Variable) -> Iterator[Any]:
        """Yield the handle of a variable's copy, and trace the ops that sync the two before and after its use.

        `argument` is the variable's handle within the trace, which knows its dtype and shape.
        """
        content = content_of(argument)
        if tf.is_symbolic_tensor(handle) or content is None or not tf.TensorShape(content[1]).is_fully_defined():
            raise ModelError(
                f"The function trains {variable.name}, which is half and would lose its updates. It can have no "
                "float32 copy, as it is an argument or has no fixed shape. Create it in float32, or let the function "
                "capture it."
            )
        dtype = tf.as_dtype(content[0])
        copy = self._copy_of(handle, dtype, tf.TensorShape(content[1]), variable)
        stored, kept = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype), copy.read_value()
        # Where they differ by more than rounding, someone else has written the variable.
        copy.assign(tf.where(tf.cast(kept, dtype) == stored, kept, tf.cast(stored, tf.float32)), read_value=False)
        yield copy.handle
        rounded = tf.cast(copy.read_value(), dtype)
        tf.raw_ops.AssignVariableOp(resource=handle, value=rounded)

    def _copy_of(self, handle: Any, dtype: Any, shape: Any, variable: Variable) -> Any:
        self._old_slots.discard(key := handle.ref())
        if not variable.trainable:
            self._slots.add(key)
        if key not in self._copies:
            name = _name(len(self._copies))
            with tf.init_scope(), tf.name_scope(f"{SCOPE}/"), tf.device(handle.device):
                if (copy := _SHARED.get(key)) is None:
                    copy = _SHARED[key] = ResourceVariable(tf.zeros(shape), trainable=False, name=name)
                self._copies[key], self._dtypes[key] = copy, dtype
                self._take_waiting(name, key)
                self._on_new(name, copy)
                if not variable.trainable and dtype == tf.float16 and _has_lost_state(handle, copy):
                    self._warn(_LOST_STATE)
        return self._copies[key]


def _has_lost_state(handle: Any, copy: Any) -> bool:
    """Return whether a float16 slot was trained before (it is not uniform) but its copy is still all zeros."""
    if not tf.executing_eagerly() or np.any(copy):
        return False
    stored = np.ravel(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float16))
    return bool(np.any(stored != stored[:1]))


def widened_inputs(model: Model, root: Graph, trace: Any) -> dict[int, Variable]:
    """Return, by position, each half variable of the trace that its rewrite, `root`, takes in float32."""
    contents = enumerate(map(content_of, trace.inputs))
    half = {i: model.captures.get(root.arguments[i]) for i, each in contents if each and each[0] in HALVES}
    return {i: variable for i, variable in half.items() if variable and variable.dtype == FLOAT32}


def _name(number: int) -> str:
    return f"{_PREFIX}{number}"
