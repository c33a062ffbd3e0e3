"""How the loss is scaled, and the serialized forms that say so."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeGuard, runtime_checkable

from mprewrite.errors import UsageError
from mprewrite.text_files import read_text

_FLOAT32_RANGE = (1.2e-38, 3.4e38)
_WRAPPERS = ("LossScaleOptimizer", "LossScaleOptimizerV1", "LossScaleOptimizerV3", "BaseLossScaleOptimizer")
_OWN_CLASS = "mprewrite.LossScale"


@runtime_checkable
class Configurable(Protocol):
    """A loss scale of TensorFlow's, such as `tf.compat.v1.mixed_precision.DynamicLossScale`."""

    def get_config(self) -> Mapping[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class LossScale:
    """The settings for loss scaling.

    A dynamic scale doubles after `growth_steps` finite steps and halves on overflow; a fixed one stays. Without a
    `min_scale`, it falls below 1 only while the loss is finite, and comes back once the gradients have become small.
    """

    dynamic: bool = True
    initial_scale: float = 2.0**15
    growth_steps: int = 2000
    min_scale: float | None = None

    def __post_init__(self) -> None:
        for name in ("initial_scale",) if self.min_scale is None else ("initial_scale", "min_scale"):
            value = getattr(self, name)
            if not _is_number(value) or not _FLOAT32_RANGE[0] <= value <= _FLOAT32_RANGE[1]:
                raise UsageError(f"The loss scale's {name} is {value!r}. Give a positive number, finite in float32.")
        if not _is_number(self.growth_steps) or not 1 <= self.growth_steps < 2**62 or self.growth_steps % 1:
            raise UsageError(f"The loss scale's growth_steps is {self.growth_steps!r}. Give a positive whole number.")
        if not isinstance(self.dynamic, bool):
            raise UsageError(f"The loss scale's dynamic is {self.dynamic!r}. Give true or false.")
        if self.dynamic and self.min_scale is not None and self.min_scale > self.initial_scale:
            raise UsageError(f"The initial scale {self.initial_scale:g} is below the minimum. Lower --min-scale.")

    def to_config(self) -> dict[str, Any]:
        """Return a JSON-ready form that `from_config` reads back."""
        return {"class_name": _OWN_CLASS, "config": dict(vars(self))}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> LossScale:
        """Read `to_config()`, a Keras LossScaleOptimizer of any version, or a Fixed or DynamicLossScale."""
        if not isinstance(config, Mapping) or not isinstance(fields := config.get("config", config), Mapping):
            raise UsageError(f"The loss scale config is {config!r}. Give an object with class_name and config.")
        if "optimizer_config" in config:
            return cls.from_config(config["optimizer_config"])
        kind = str(config.get("class_name", _guess_class(fields))).rpartition(">")[2]
        if kind == _OWN_CLASS:
            if unknown := sorted(set(fields) - set(vars(cls()))):
                raise UsageError(f"The loss scale config has the unknown key {unknown[0]}. Remove it.")
            return cls(**fields)
        if kind in _WRAPPERS and "loss_scale" in fields:
            inner = fields["loss_scale"]
            if inner == "dynamic":
                return cls()
            return cls(dynamic=False, initial_scale=inner) if _is_number(inner) else cls.from_config(inner)
        if kind in _WRAPPERS:
            return cls._of(fields.get("dynamic", True), fields.get("initial_scale"), fields.get("dynamic_growth_steps"))
        if kind == "FixedLossScale":
            return cls._of(False, fields.get("loss_scale_value"), None)
        if kind == "DynamicLossScale":
            if (multiplier := fields.get("multiplier", 2)) != 2:
                raise UsageError(f"The loss scale's multiplier is {multiplier!r}. Only 2 is supported.")
            return cls._of(True, fields.get("initial_loss_scale"), fields.get("increment_period"))
        raise UsageError(
            f"The loss scale config has the unknown class {kind}. "
            "Give a LossScaleOptimizer, FixedLossScale or DynamicLossScale."
        )

    @classmethod
    def _of(cls, dynamic: bool, initial: Any, steps: Any) -> LossScale:
        initial = cls.initial_scale if initial is None and dynamic else initial
        steps = cls.growth_steps if steps is None else steps
        return cls(dynamic=dynamic, initial_scale=initial, growth_steps=steps)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _guess_class(fields: Mapping[str, Any]) -> str:
    """Guess a config's class from its fields, since Keras's `get_config()` does not name it."""
    telltales = {
        "inner_optimizer": _WRAPPERS[0],
        "loss_scale": _WRAPPERS[0],
        "loss_scale_value": "FixedLossScale",
        "initial_loss_scale": "DynamicLossScale",
    }
    return next((kind for key, kind in telltales.items() if key in fields), "(none given)")


def is_scale_file(given: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether a loss scale is given as a path, and not as a word, a number or a config."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    try:
        float(given)
    except ValueError:
        return given.lower() not in ("dynamic", "none")
    return False


def parse_loss_scale(given: object) -> LossScale | None:
    """Return the scale that a word, a number, a config, a JSON file or an object stands for, or None for "none"."""
    if isinstance(given, LossScale):
        return given
    if isinstance(given, Mapping):
        return LossScale.from_config(given)
    if isinstance(given, Configurable) and not isinstance(given, type):
        return LossScale.from_config({"class_name": type(given).__name__, "config": given.get_config()})
    try:
        if is_scale_file(given):
            return LossScale.from_config(json.loads(read_text(Path(given))))
        if isinstance(given, str) and given.lower() in ("dynamic", "none"):
            return LossScale() if given.lower() == "dynamic" else None
        if isinstance(given, str) or _is_number(given):
            return LossScale(dynamic=False, initial_scale=float(given))
        cause = ""
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        cause = f" ({getattr(error, 'strerror', error)})"
    raise UsageError(f"The loss scale is {given!r:.200}{cause}. Give dynamic, none, a number or a JSON file.")
