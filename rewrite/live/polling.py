"""Run a check in Python after some calls of a live function, also where another tf.function makes those calls.

Reading a variable waits for the device, so the check says how many calls may pass until the next one. No op calls back
into Python, as neither XLA nor a SavedModel allows one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from mprewrite.ir.tensorflow_internals import capture_on_each_call, function_being_traced, in_save_context


class Poller:
    """Calls `check`, which returns the number of calls until it is due again, or None if it never is."""

    def __init__(self, check: Callable[[], int | None]) -> None:
        self._check = check
        self._calls_to_check: int | None = 1
        self.checks_every_call = False  # Set once a single call may take any number of steps.
        self._token: Any = None

    def note_call(self) -> None:
        """Check if that is due. While a caller is being traced, schedule it after that caller's calls."""
        if not tf.executing_eagerly():
            self._follow_caller()
        elif self._is_due():
            self._run()

    def _is_due(self, is_in_loop: bool = False) -> bool:
        if self._calls_to_check is None:
            return False
        self._calls_to_check -= 1
        return self._calls_to_check <= 0 or self.checks_every_call or is_in_loop

    def _run(self) -> None:
        if self._calls_to_check is not None and tf.executing_eagerly():
            self._calls_to_check = None  # It stays so if the check's warning is raised as an error.
            self._calls_to_check = self._check()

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
            if not self._is_due(is_in_loop):
                return self._token
            token = tf.constant(True)
            weakref.finalize(token, self._run).atexit = False
            return token

        capture_on_each_call(graph, (id(self), is_in_loop), supply)


def _is_within_loop(function: Any) -> bool:
    """Return whether the ops being traced lie in a loop of this function."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not function and "While" not in type(graph).__name__:
        graph = graph.outer_graph
    return graph is not function
