"""Keeping a wrapped `train_step`, `test_step` or `predict_step` in line with its Keras model.

Keras keeps a traced function round each step method, and counts on the method itself keeping no trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def compilation_of(fn: Any) -> tuple[Any, ...]:
    """Return objects that Keras replaces when it wants this method traced anew. Other callables have none."""
    name = _keras_function_name(fn)
    return (getattr(fn.__self__, name, None), getattr(fn.__self__, "_compile_config", None)) if name else ()


def drop_keras_trace(fn: Any) -> None:
    """Make a model that has already run this method look it up again, as it is about to be replaced."""
    name = _keras_function_name(fn)
    if name and getattr(model := fn.__self__, name, None) is not None:

        @functools.cache
        def remade() -> Callable[..., Any]:
            getattr(model, f"make_{name}")(force=True)
            return getattr(model, name)  # type: ignore[no-any-return]

        setattr(model, name, lambda *args: remade()(*args))  # Not None, which a `fit` under way would call.


def _keras_function_name(fn: Any) -> str:
    """Return "train_function" for a Keras model's `train_step`, and so on, or else ""."""
    name = getattr(fn, "__name__", "").removesuffix("_step") + "_function"
    return name if hasattr(getattr(fn, "__self__", None), f"make_{name}") else ""
