"""Warn of a step that is skipped too often: time after time at the smallest scale, or a share of the time for good.

The graph counts the skips. Python reads the counts only every few calls.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import tensorflow as tf

from mprewrite.live.polling import Poller
from mprewrite.live.skip_rate import Counts, SkipRate
from mprewrite.loss_scale import LossScale

_PATIENCE = 10
_CAUSES = "the data holds NaN or infinity, or the model overflows in half"
_CURE = "Check the data; then try dtype='bfloat16', or keep_float32 for the ops that overflow."
_OWN_SCALE_FELL = f"its own loss scaler has skipped steps until its scale fell to 1 or less: {_CAUSES}. {_CURE}"

_Verdict = tuple[int, str]  # The number of stalled steps, and the warning that is due, or "".


class SkipWatch:
    """Counts the skips of each set of variables, and warns once."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._judges: dict[tuple[int, LossScale | None], Callable[[], _Verdict]] = {}
        self._poller = Poller(self._check)

    def expect_loops(self) -> None:
        """Check after every call, as one may take any number of steps."""
        self._poller.checks_every_call = True

    def note_call(self) -> None:
        if self._judges:
            self._poller.note_call()

    @contextmanager
    def counting(self, variables: Mapping[str, Any], scale: LossScale | None) -> Iterator[None]:
        """Trace the ops that count one set's skips, around the ops that take its steps.

        `scale` is None for a step that multiplies its loss itself.
        """
        skipped, stalled = variables["skipped_steps"], variables["stalled_steps"]
        skipped_before = skipped.read_value()
        scale_before = variables["loss_scale"].read_value() if scale and scale.dynamic else None
        yield
        futile = added = skipped - skipped_before
        is_stalled = tf.equal(variables["good_steps"], 0) if scale else added > 0
        if scale and scale.dynamic:
            now = variables["loss_scale"].read_value()
            halvings = tf.round(tf.math.log(scale_before / now) / math.log(2))
            futile -= tf.clip_by_value(tf.cast(halvings, tf.int64), 0, added)
            is_stalled &= now <= max(scale.min_scale or 1.0, 1.0)
        stalled.assign((stalled + futile) * tf.cast(is_stalled, tf.int64), read_value=False)
        # Not `skipped_steps` itself, which a checkpoint or the user may set.
        variables["watched_skips"].assign_add(added, read_value=False)
        variables["futile_skips"].assign_add(futile, read_value=False)
        self._judges.setdefault((id(skipped), scale), partial(_judge, variables, scale, SkipRate(scale)))

    @contextmanager
    def following_own_scale(self, handle: Any, dtype: Any, counter: Any) -> Iterator[None]:
        """Trace the ops that report a stall when the function's own scale falls to 1; its skips are not counted."""
        before = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        yield
        after = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        has_fallen = tf.reduce_any((after < before) & (after <= 1))
        counter.assign_add(_PATIENCE * tf.cast(has_fallen, tf.int64), read_value=False)
        self._judges[id(counter), None] = lambda: (0, _OWN_SCALE_FELL if _read(counter) >= _PATIENCE else "")

    def _check(self) -> int | None:
        """Warn if that is due, or else return the number of calls in which no stall can be complete."""
        verdicts = [judge() for judge in list(self._judges.values())]
        if warning := next((text for _, text in verdicts if text), ""):
            self._warn(warning)
            return None
        return _PATIENCE - max(stalled for stalled, _ in verdicts)


def _judge(variables: Mapping[str, Any], scale: LossScale | None, rate: SkipRate) -> _Verdict:
    stalled, present = _read(variables["stalled_steps"]), _read(variables["loss_scale"])
    if stalled >= _PATIENCE:
        causes = _explanation(scale, f"even at the smallest loss scale, {present:g}")
        return stalled, f"{_loss(stalled, stalled)} {causes}"
    counts = Counts(*(_read(variables[name]) for name in ("taken_steps", "watched_skips", "futile_skips")))
    if lost := rate.lost(counts, present):
        causes = _explanation(scale, f"with a loss scale that is now {present:g}")
        return stalled, f"{_loss(lost.skips, lost.steps)} {causes}"
    return stalled, ""


def _loss(skips: int, steps: int) -> str:
    if skips == steps:
        return f"the last {steps} steps were skipped, so nothing is being learned."
    return f"{skips} of the last {steps} steps were skipped, so their batches are lost."


def _read(variable: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype).numpy().item()


def _explanation(scale: LossScale | None, despite: str) -> str:
    if scale is None:
        return f"Their gradients are not finite: the function's own loss scale is too high, {_CAUSES}. {_CURE}"
    if scale.dynamic:
        return (
            f"Their gradients are not finite {despite}. "
            f"If you set min_scale and the loss is large, lower that. Otherwise {_CAUSES}. {_CURE}"
        )
    return (
        f"Their gradients are not finite at the fixed loss scale {scale.initial_scale:g}. "
        f"Use loss_scale='dynamic', in case that is too high. Otherwise {_CAUSES}. {_CURE}"
    )
