"""Warn of a stall: a step that keeps being skipped although its loss scale can fall no further.

The graph counts such skips in `stalled_steps`. Reading the count waits for the device, so Python reads it only once it
may have reached the limit. No op calls back into Python, as neither XLA nor a SavedModel allows one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from mprewrite.ir.tensorflow_internals import capture_on_each_call, function_being_traced, in_save_context
from mprewrite.loss_scale import LossScale

_PATIENCE = 10
_CAUSES = "the data holds NaN or infinity, or the model overflows in half"
_CURE = "Check the data; then try dtype='bfloat16', or keep_float32 for the ops that overflow."
_STALLED = "the last {count} steps were skipped, so nothing is being learned."
_OWN_SCALE_FELL = f"its own loss scaler has skipped steps until its scale fell to 1 or less: {_CAUSES}. {_CURE}"


class StallWatch:
    """Counts the consecutive skips that no lower scale can cure, and warns once."""

    def __init__(self, scale: LossScale | None, warn: Callable[[str], None]) -> None:
        self._scale, self._warn = scale, warn
        self._counters: dict[int, tuple[Any, str]] = {}  # Each with the warning for its stall.
        self._calls_to_check = 1
        self.checks_every_call = False  # Set once a single call may take any number of steps.
        self._has_warned = False
        self._token: Any = None

    @contextmanager
    def counting(self, variables: Mapping[str, Any], is_scaled: bool) -> Iterator[None]:
        """Trace the ops that count stalled steps in one set of variables, around the ops that take those steps."""
        counter, skipped, scale = variables["stalled_steps"], variables["skipped_steps"], self._scale
        assert scale is not None
        before, scale_before = skipped.read_value(), variables["loss_scale"].read_value()
        yield
        added = skipped - before
        is_stalled = tf.equal(variables["good_steps"], 0) if is_scaled else added > 0
        if is_scaled and scale.dynamic:
            is_stalled &= variables["loss_scale"] <= (scale.min_scale or 1)
            if scale.min_scale is None:  # Below 1, it goes on falling for as long as that may help.
                is_stalled &= (variables["loss_scale"] == 1) | (variables["loss_scale"] >= scale_before)
        counter.assign((counter + added) * tf.cast(is_stalled, tf.int64), read_value=False)
        self._counters[id(counter)] = counter, f"{_STALLED} {_explanation(scale if is_scaled else None)}"

    @contextmanager
    def following_own_scale(self, handle: Any, dtype: Any, counter: Any) -> Iterator[None]:
        """Trace the ops that report a stall when the function's own scale falls to 1; its skips are not counted."""
        before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        yield
        after = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        has_fallen = tf.reduce_any((after < before) & (after <= 1))
        counter.assign_add(_PATIENCE * tf.cast(has_fallen, tf.int64), read_value=False)
        self._counters[id(counter)] = counter, _OWN_SCALE_FELL

    def note_call(self) -> None:
        """Check for a stall if that is due. While a caller is being traced, schedule it after that caller's calls."""
        if not self._counters:
            return
        if not tf.executing_eagerly():
            self._follow_caller()
        elif self._is_due():
            self._check()

    def _is_due(self) -> bool:
        self._calls_to_check -= 1
        return (self._calls_to_check <= 0 or self.checks_every_call) and not self._has_warned

    def _follow_caller(self, is_in_loop: bool = False) -> None:
        """Schedule a check after each call of the function that is being traced.

        The function gets an unused input, which Python supplies on each call. The check runs when that tensor is freed.
        """
        graph = function_being_traced()
        if graph is None or in_save_context():
            return
        is_in_loop = is_in_loop or _is_within_loop(graph)
        if self._token is None:
            with tf.init_scope():
                self._token = tf.constant(True)

        def supply() -> Any:
            if in_save_context():  # Saving needs the same tensor each time.
                return self._token
            if not tf.executing_eagerly():
                self._follow_caller(is_in_loop)
                return tf.constant(True)
            if self._has_warned or not (is_in_loop or self._is_due()):
                return self._token
            token = tf.constant(True)
            weakref.finalize(token, self._check).atexit = False
            return token

        capture_on_each_call(graph, (id(self), is_in_loop), supply)

    def _check(self) -> None:
        if self._has_warned or not tf.executing_eagerly():
            return
        count, warning = max((_read(counter), text) for counter, text in list(self._counters.values()))
        self._calls_to_check = _PATIENCE - count
        if count >= _PATIENCE:
            self._has_warned = True
            self._warn(warning.format(count=count))


def _read(counter: Any) -> int:
    return int(tf.raw_ops.ReadVariableOp(resource=counter.handle, dtype=counter.dtype))


def _is_within_loop(function: Any) -> bool:
    """Return whether the ops being traced lie in a loop of this function."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not function and "While" not in type(graph).__name__:
        graph = graph.outer_graph
    return graph is not function


def _explanation(scale: LossScale | None) -> str:
    if scale is None:
        return f"Their gradients are not finite: the function's own loss scale is too high, {_CAUSES}. {_CURE}"
    if scale.dynamic and scale.min_scale is None:
        return (
            "Their gradients are not finite even at the smallest loss scale, 1 unless the loss is finite. "
            f"Probably {_CAUSES}. {_CURE}"
        )
    if scale.dynamic:
        return (
            f"Their gradients are not finite even at the smallest loss scale, {scale.min_scale:g}. "
            f"If the loss is large, lower min_scale. Otherwise {_CAUSES}. {_CURE}"
        )
    return (
        f"Their gradients are not finite at the fixed loss scale {scale.initial_scale:g}. "
        f"Use loss_scale='dynamic', in case that is too high. Otherwise {_CAUSES}. {_CURE}"
    )
