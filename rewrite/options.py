"""What the user can ask for."""

from __future__ import annotations

import csv
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from mprewrite.errors import UsageError
from mprewrite.loss_scale import LossScale, parse_loss_scale
from mprewrite.metric import Check, parse_metric
from mprewrite.sample_paths import as_path

PathLike = str | os.PathLike[str]
Samples = PathLike | Sequence[PathLike] | Mapping[str, Any] | Iterable[Any]

PASS_NAMES = (
    "repair-dtypes",
    "prune-variables",
    "master-weights",
    "widen",
    "channels-last",
    "simplify",
    "rescale",
    "plan-precision",
    "loss-scale",
    "finite-check",
    "conditional-apply",
    "insert-casts",
    "store-weights",
)
_LISTS = ("keep_float32", "force_half", "inputs", "outputs", "columns", "skip", "dump_after")
_OPSETS = range(13, 24)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a rewrite. Each field stands for a command-line flag; docs/cli.md explains them."""

    dtype: str = "float16"
    target: str = "any"
    weights: str = "auto"
    keep_float32: Sequence[str] = ()
    force_half: Sequence[str] = ()
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    samples: Samples | None = None
    columns: Sequence[str] = ()
    batch_size: int | None = None
    pixel_range: Sequence[float] | None = None
    tolerance: float = 0.01
    metrics: Mapping[str, str | Check] = field(default_factory=dict, hash=False)
    require: str | None = None
    min_half_share: float | None = None
    signature: str | None = None
    verify: bool = True
    loss_scale: LossScale | PathLike | float | Mapping[str, Any] | None = None
    initial_scale: float | None = None
    growth_steps: int | None = None
    min_scale: float | None = None
    onnx: bool = False
    opset: int = 17
    skip: Sequence[str] = ()
    dump_after: Sequence[str] = ()
    dry_run: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.columns, str):
            object.__setattr__(self, "columns", _split_columns(self.columns))
        for name in _LISTS:
            given = getattr(self, name)
            items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
            if not all(isinstance(item, str) for item in items):
                raise UsageError(f"{name} is {given!r}. Give a list of strings.")
            object.__setattr__(self, name, items)
        _choose("--dtype", self.dtype, ("float16", "bfloat16", "float32"))
        _choose("--weights", self.weights, ("auto", "half", "float32"))
        _choose("--target", self.target, ("any", "gpu"))
        _choose("--opset", self.opset, _OPSETS)
        for flag, names in (("--skip", self.skip), ("--dump-after", self.dump_after)):
            for name in names:
                _choose(flag, name, PASS_NAMES)
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise UsageError(f"--tolerance is {self.tolerance!r}. Give a finite number, 0 or above.")
        if self.samples is not None and not self.verify:
            raise UsageError("--samples asks to run the model and --no-verify forbids it. Drop one of them.")
        self._check_sample_settings()
        self._check_criteria()
        has_scale = chosen_loss_scale(self) is not None
        if self.dtype == "float32":
            self._refuse_half(has_scale)

    def _refuse_half(self, has_scale: bool) -> None:
        wishes = {
            "--force-half": self.force_half,
            "--weights half": self.weights == "half",
            "--min-half-share": self.min_half_share,
            "Loss scaling": has_scale,
        }
        for flag in (flag for flag, is_given in wishes.items() if is_given):
            raise UsageError(f"{flag} needs half precision, and --dtype float32 leaves none. Drop one of them.")

    def _check_sample_settings(self) -> None:
        if isinstance(self.samples, str | os.PathLike):
            as_path(self.samples)
        for title, count in Counter(map(str.strip, self.columns)).items():
            if count > 1 or not title:
                fault = f"names {title} twice" if title else "has an empty name"
                raise UsageError(f"--columns {fault}. Name each column once, as in --columns A,B,C.")
        size = self.batch_size
        if size is not None and (isinstance(size, bool) or not isinstance(size, Integral) or size < 1):
            raise UsageError(f"--batch-size is {size!r}. Give a whole number, 1 or above.")
        if self.pixel_range is not None:
            ends = tuple(self.pixel_range) if isinstance(self.pixel_range, Iterable) else ()
            are_numbers = all(isinstance(end, Real) and math.isfinite(end) for end in ends)
            if not (len(ends) == 2 and are_numbers and ends[0] < ends[1]):
                cure = "Give the values of black and of white, such as 0,1 or -1,1 or 0,255"
                raise UsageError(f"--pixel-range is {self.pixel_range!r}. {cure}.")
            object.__setattr__(self, "pixel_range", ends)

    def _check_criteria(self) -> None:
        if not isinstance(self.metrics or {}, Mapping):
            raise UsageError(f"metrics is {self.metrics!r}. Give a dict such as {{'scores': 'top1:0.99'}}.")
        object.__setattr__(self, "metrics", dict(self.metrics or {}))
        for output, given in self.metrics.items():
            parse_metric(output, given, self.tolerance)
        if self.require is not None:
            _choose("--require", self.require, ("probed", "verified"))
        share = self.min_half_share
        if share is not None and not (isinstance(share, int | float) and 0 <= share <= 1):
            raise UsageError(f"--min-half-share is {share!r}. Give a number from 0 to 1.")


def _split_columns(text: str) -> list[str]:
    """Split A,B,C as a table's header, so that a name in quotes may hold a comma."""
    try:
        return [title.strip() for title in next(csv.reader([text], skipinitialspace=True, strict=True))] or [""]
    except csv.Error:
        raise UsageError(f"--columns is {text[:80]!r}. Give names on one line, as in --columns A,B,C.") from None


def _choose(flag: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UsageError(f"{flag} is {value!r}. Give one of {', '.join(map(str, choices))}.")


def chosen_loss_scale(options: Options) -> LossScale | None:
    """Return the loss scale that the options ask for, or None for no scaling."""
    tuning: dict[str, Any] = {
        name: value
        for name in ("initial_scale", "growth_steps", "min_scale")
        if (value := getattr(options, name)) is not None
    }
    default = "dynamic" if options.dtype == "float16" or tuning else "none"
    scale = parse_loss_scale(default if options.loss_scale is None else options.loss_scale)
    if tuning and not (scale and scale.dynamic):
        flag = next(iter(tuning)).replace("_", "-")
        raise UsageError(f"--{flag} applies to a dynamic scale only. Drop it, or pass --loss-scale dynamic.")
    return replace(scale, **tuning) if scale else None
