"""The variables that a live function owns: its loss scales and their counters."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from mprewrite.ir.dtypes import Array
from mprewrite.ir.graph import SCOPE
from mprewrite.ir.tensorflow_internals import ResourceVariable
from mprewrite.loss_scale import LossScale

_TRAINING_NAMES = ("loss_scale", "good_steps", "skipped_steps", "stalled_steps")
_ALL_NAMES = (*_TRAINING_NAMES, "taken_steps", "watched_skips", "futile_skips")  # These serve one run's warnings.
_NAME = re.compile(rf"({'|'.join(_ALL_NAMES)})(_\d+)?")
_FIXED_AT = "fixed_scale"  # Among the saved values. It is 0 for a dynamic scale.


class State:
    """Makes each set of variables when it is first needed, so that decorating a function starts no runtime.

    Steps that train different variables get a set each, with the suffixes "", "_1" and so on.
    """

    def __init__(self, scale: LossScale | None) -> None:
        self._scale, self._is_traced = scale, False
        self._sets: dict[str, dict[str, Any]] = {}

    def settle(self, scale: LossScale | None) -> None:
        """Take a trace's scale. Until the first, it is not known whether the step is bfloat16 and needs none."""
        if scale != self._scale and (scale or not self._is_traced):
            self._scale = scale
            with tf.init_scope():
                for variables in self._sets.values():
                    variables["loss_scale"].assign(self._initial_scale)
        self._is_traced = True

    @property
    def _initial_scale(self) -> float:
        return self._scale.initial_scale if self._scale else 1.0

    def set_of(self, suffix: str) -> dict[str, Any]:
        """Return one set's variables, by their names without the suffix."""
        if suffix not in self._sets:
            self._sets[suffix] = {stem: self._create(stem, suffix) for stem in _ALL_NAMES}
        return self._sets[suffix]

    def find(self, name: str) -> Any:
        """Return the variable of a name such as "loss_scale_1", or None if no set could have that name."""
        match = _NAME.fullmatch(name)
        return self.set_of(match[2] or "")[match[1]] if match else None

    def by_name(self, with_watch: bool = False) -> dict[str, Any]:
        """Return what training resumes from, of the first set and each other. `with_watch` adds all that graphs use."""
        self.set_of("")
        stems = _ALL_NAMES if with_watch else _TRAINING_NAMES
        return {stem + suffix: each[stem] for suffix, each in self._sets.items() for stem in stems}

    def saved_values(self) -> dict[str, Any]:
        """Return what `restore` takes. That is nothing if the loss is not scaled."""
        return {**self.by_name(), _FIXED_AT: np.float32(_fixed_at(self._scale))} if self._scale else {}

    def restore(self, values: Mapping[str, Array]) -> None:
        """Assign saved values. A scale is left out if it was of another kind, such as dynamic where ours is fixed."""
        is_same_kind = self._scale is not None and values.get(_FIXED_AT) == np.float32(_fixed_at(self._scale))
        for name, value in values.items():
            if (is_same_kind or not name.startswith("loss_scale")) and (variable := self.find(name)) is not None:
                variable.assign(value)

    def _create(self, stem: str, suffix: str) -> Any:
        value, dtype = (self._initial_scale, tf.float32) if stem == "loss_scale" else (0, tf.int64)
        # Not tf.Variable, which a strategy's scope would mirror: one flag and one scale serve all local replicas.
        with tf.init_scope(), tf.name_scope(f"{SCOPE}/"):
            return ResourceVariable(value, trainable=False, name=stem + suffix, dtype=dtype)


def _fixed_at(scale: LossScale) -> float:
    return 0.0 if scale.dynamic else scale.initial_scale
