"""Keep the state of a Keras model's live functions in that model's weight files and backups.

Keras walks a model's attributes, and gives each layer, optimizer, metric and loss a group in the weights file. It never
looks at a group that no attribute asks for. So the state gets an attribute, and plain Keras opens the file as ever.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mprewrite.ir.dtypes import Array
from mprewrite.live.keras_checkpoints import track_in_checkpoints

_ATTRIBUTE = "_mprewrite_state"  # Files hold this name.


class Resumable:
    """A function whose state is saved with the Keras model that has it as an attribute."""

    __name__: str

    def __get__(self, instance: Any, owner: type | None = None) -> Resumable:
        """Bind a method, and make it an attribute of the instance."""
        raise NotImplementedError

    def _saved_values(self) -> dict[str, Any]:
        raise NotImplementedError

    def _restore_values(self, values: Mapping[str, Array]) -> None:
        raise NotImplementedError


def join_models_of(fn: Any, function: Resumable) -> None:
    """Make each Keras model of which `fn` may be a step save its live functions. `function` is that of `fn`."""
    for model in _models_behind(fn):
        join_model(model)
        state = vars(model)[_ATTRIBUTE]
        # Keras 3 tracks a step by itself, as does a decorated method.
        if _package_of(type(model)) == "tf_keras":
            track_in_checkpoints(model, state)
        state.hand_over(function)


def join_model(instance: Any) -> None:
    """Give an object the attribute for the state, if it is a Keras model."""
    if _package_of(type(instance)) and _ATTRIBUTE not in vars(instance):
        vars(instance)[_ATTRIBUTE] = _state_of(instance)


def join_model_class(owner: type) -> None:
    """Do so for each instance of a class with a decorated method, which may load a file before it binds the method."""
    if _package_of(owner):
        attribute = functools.cached_property(_state_of)
        attribute.__set_name__(owner, _ATTRIBUTE)
        setattr(owner, _ATTRIBUTE, attribute)


class _ModelState:
    """Saves and loads the values of all live functions among a model's attributes."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._unclaimed: dict[str, dict[str, Array]] = {}  # Loaded for steps that are not wrapped yet.

    def save_own_variables(self, store: Any) -> None:
        for attribute, function in _functions_of(self._model).items():
            for name, value in function._saved_values().items():
                store[f"{attribute}.{name}"] = value

    def load_own_variables(self, store: Any) -> None:
        loaded: dict[str, dict[str, Array]] = {}
        for key in store.keys():  # noqa: SIM118  # Keras 3's store cannot be iterated.
            attribute, _, name = key.rpartition(".")
            loaded.setdefault(attribute, {})[name] = np.asarray(store[key])
        for attribute, function in _functions_of(self._model).items():
            function._restore_values(loaded.pop(attribute, {}))
        self._unclaimed = loaded

    def hand_over(self, function: Resumable) -> None:
        """Give a new function what was loaded for the attribute that it is named after."""
        if values := self._unclaimed.pop(function.__name__, None):
            function._restore_values(values)

    def __dir__(self) -> list[str]:
        return []  # Or Keras would walk into the attributes.


def _functions_of(model: Any) -> dict[str, Resumable]:
    for member in [each for kind in type(model).__mro__ for each in vars(kind).values()]:
        if isinstance(member, Resumable):
            member.__get__(model, type(model))
    return {name: each for name, each in vars(model).items() if isinstance(each, Resumable)}


def _state_of(model: Any) -> Any:
    return _state_class(_package_of(type(model)))(model)


@functools.cache
def _state_class(package: str) -> type:
    """Return a class that this Keras saves. It is a loss, the one kind that adds nothing to a model's lists."""
    return type("MprewriteState", (_ModelState, sys.modules[package].losses.Loss), {})


def _package_of(kind: type) -> str:
    """Return "keras" or "tf_keras" for a class of Keras models, or else ""."""
    packages = (name for name in ("keras", "tf_keras") if hasattr(sys.modules.get(name), "Model"))
    return next((name for name in packages if issubclass(kind, sys.modules[name].Model)), "")


def _models_behind(fn: Any) -> Iterator[Any]:
    """Yield the model of a method, or those whose methods a tf.function, a partial or a plain function calls."""
    fn = getattr(fn, "python_function", fn)
    parts = [fn, *([fn.func, *fn.args] if isinstance(fn, functools.partial) else [])]
    if inspect.isfunction(fn):
        with suppress(ValueError):  # A variable of the closure is not set yet.
            found = inspect.getclosurevars(fn)
            parts += [*found.nonlocals.values(), *found.globals.values(), *(fn.__defaults__ or ())]
    owners = (part.__self__ if inspect.ismethod(part) else part for part in parts)
    return (owner for owner in owners if _package_of(type(owner)))
