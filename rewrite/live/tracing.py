"""Trace one call of the user's function in float32, and tell in what context a call is being traced."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mprewrite.ir.tensorflow_internals import could_possibly_record, function_being_traced

_CALLING_GRAPHS: weakref.WeakSet[Any] = weakref.WeakSet()
_DTYPE_HINT = (
    "mprewrite.function traces your code with the variables' own dtypes. If a rewritten model's half variables meet "
    "float32 here, cast them, or rewrite the original with weights='float32'."
)


def trace_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return a concrete function that makes this call. It has no parameters, so every tensor arrives as a capture."""

    def call() -> Any:
        _CALLING_GRAPHS.add(tf.compat.v1.get_default_graph())
        return function(*args, **kwargs)

    try:
        return tf.function(call, autograph=False).get_concrete_function()
    except TypeError as error:
        if "float16" in str(error) and _DTYPE_HINT not in getattr(error, "__notes__", ()):
            error.add_note(_DTYPE_HINT)
        raise


def is_traced_for_rewriting(at_any_depth: bool = False) -> bool:
    """Return whether the function being traced was given to `trace_call`.

    With `at_any_depth`, a tf.function that such a function calls counts too, although other callers share its trace.
    """
    caller = getattr(function_being_traced(), "outer_graph", None)
    while at_any_depth and caller is not None and caller not in _CALLING_GRAPHS:
        caller = getattr(caller, "outer_graph", None)
    return caller is not None and caller in _CALLING_GRAPHS


def is_in_replica() -> bool:
    return bool(tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context())


def can_leave_replica() -> bool:
    """Return whether `merge_call` is possible here, and no replica's tape would lose track of the call."""
    graph = tf.compat.v1.get_default_graph()
    # A strategy that runs replicas in threads allows `merge_call` only in the graph where they started.
    return getattr(threading.current_thread(), "graph", graph) is graph and not could_possibly_record()
