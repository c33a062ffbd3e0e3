"""What the user can ask for, and the checks that it makes sense."""

from __future__ import annotations

import csv
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from msgspec import Meta, ValidationError, convert

from mprewrite.errors import UsageError
from mprewrite.loss_scale import Configurable, LossScale, parse_loss_scale
from mprewrite.metric import Check, parse_metric
from mprewrite.sample_paths import as_path

PathLike = str | os.PathLike[str]
Samples = PathLike | Sequence[PathLike] | Mapping[str, Any] | Iterable[Any]

# The passes that --skip takes. Their order is in passes/pipeline.py, which is too slow to import here.
PASS_NAMES = (
    "channels-last",
    "conditional-apply",
    "finite-check",
    "fuse-training",
    "insert-casts",
    "loss-scale",
    "master-weights",
    "plan-precision",
    "prune-variables",
    "repair-dtypes",
    "rescale",
    "simplify",
    "store-weights",
    "widen",
)
# The passes that those rely on, and that only --dump-after takes.
SUPPORTING_PASS_NAMES = (
    "dataset-loops",
    "downgrade-ops",
    "freeze",
    "guard-gradients",
    "inline-compiled",
    "keep-fusions",
    "restore-gelus",
    "retire-variables",
    "reveal-operands",
    "separate-pipelines",
    "settle-swaps",
    "specialize",
    "unfold-weights",
    "upgrade-ops",
    "xla",
)
DTYPES, TARGETS, WEIGHTS = ("float16", "bfloat16", "float32"), ("any", "gpu", "cpu"), ("auto", "half", "float32")
IRREGULAR_FLAGS = {"inputs": "--input", "outputs": "--output", "metrics": "--metric", "verify": "--no-verify"}
SCALE_TUNING = ("initial_scale", "growth_steps", "min_scale")  # The options that override a field of LossScale.
_NOT_FOR_LIVE_FUNCTIONS = {
    "makes no trial run": ("samples", "columns", "batch_size", "pixel_range", "tolerance", "metrics", "require"),
    "times nothing": ("tune", "min_speedup"),
    "runs on your own variables": ("freeze",),
    "writes no file": ("onnx", "opset", "dry_run"),
    "compiles if it is given jit_compile=True": ("xla",),
    "takes its inputs and outputs from the function": ("signature", "inputs", "outputs"),
}


def _one_of(*choices: str) -> Meta:
    return Meta(pattern=rf"\A({'|'.join(choices)})\Z", description=f"one of {', '.join(choices)}")


Switch = Annotated[bool, Meta(description="true or false")]
Text = Annotated[str, Meta(pattern=r"\S", description="text that is not empty")]
Count = Annotated[int, Meta(ge=1, description="a whole number, 1 or above")]
Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max, description="a finite number, 0 or above")]
Share = Annotated[float, Meta(ge=0, le=1, description="a number from 0 to 1")]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The settings of a rewrite. Each field stands for a command-line flag; docs/cli.md explains them.

    A field's annotation says what it takes, whether that comes from Python, a flag or a config file. It is an
    `Annotated` type such as those above, a `Sequence` of one, or one `| None`. A few have a syntax of their own.
    """

    dtype: Annotated[str, _one_of(*DTYPES)] | None = None
    target: Annotated[str, _one_of(*TARGETS)] = "any"
    freeze: Switch | None = None
    tune: Switch = False
    weights: Annotated[str, _one_of(*WEIGHTS)] = "auto"
    keep_float32: Sequence[Text] = ()
    force_half: Sequence[Text] = ()
    inputs: Sequence[Text] = ()
    outputs: Sequence[Text] = ()
    samples: Samples | None = None
    columns: Sequence[Text] = ()
    batch_size: Count | None = None
    pixel_range: Sequence[float] | None = None
    tolerance: Amount = 0.01
    metrics: Mapping[str, str | Check] = field(default_factory=dict, hash=False)
    require: Annotated[str, _one_of("probed", "verified")] | None = None
    min_half_share: Share | None = None
    min_speedup: Amount | None = None
    signature: Text | None = None
    verify: Switch = True
    loss_scale: LossScale | Configurable | PathLike | float | Mapping[str, Any] | None = None
    initial_scale: Amount | None = None
    growth_steps: Count | None = None
    min_scale: Amount | None = None
    xla: Switch | None = None
    onnx: Switch = False
    opset: Annotated[int, Meta(ge=13, le=23, description="a whole number from 13 to 23")] = 17
    skip: Sequence[Annotated[str, _one_of(*PASS_NAMES)]] = ()
    dump_after: Sequence[Annotated[str, _one_of(*PASS_NAMES, *SUPPORTING_PASS_NAMES)]] = ()
    dry_run: Switch = False
    overwrite: Switch = False

    def __post_init__(self) -> None:
        for name, given in vars(self).items():
            label = name if name in IRREGULAR_FLAGS else flag_for(name)
            object.__setattr__(self, name, checked_option(name, given, label))
        if isinstance(self.samples, str | os.PathLike):
            as_path(self.samples)
        if self.samples is not None and not self.verify:
            raise UsageError("--samples asks to run the model and --no-verify forbids it. Drop one of them.")
        if not self.verify and (self.tune or self.min_speedup is not None):
            timer = "--tune" if self.tune else "--min-speedup"
            raise UsageError(f"{timer} asks to run the model and --no-verify forbids it. Drop one of them.")
        if repeated := [title for title, count in Counter(map(str.strip, self.columns)).items() if count > 1]:
            raise UsageError(f"--columns names {repeated[0]} twice. Name each column once, as in --columns A,B,C.")
        for output, given in self.metrics.items():
            parse_metric(output, given, self.tolerance)
        needs_half = {
            "--force-half": self.force_half,
            "--weights half": self.weights == "half",
            "--min-half-share": self.min_half_share,
            "Loss scaling": chosen_loss_scale(self),
        }
        if self.dtype == "float32" and (flag := next(filter(needs_half.get, needs_half), None)):
            raise UsageError(f"{flag} needs half precision, and --dtype float32 leaves none. Drop one of them.")


_TYPES = get_type_hints(Options, include_extras=True)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def checked_option(name: str, given: Any, label: str) -> Any:
    """Return a value as the field `name` of Options holds it. Raise UsageError, naming `label`, if it does not fit."""
    if name == "pixel_range" and given is not None:
        return _pixel_range(given, label)
    if name == "metrics":
        return _metrics(given, label)
    if name == "loss_scale" and isinstance(given, Configurable):
        return parse_loss_scale(given)  # Options are copied and pickled, and TensorFlow's object may hold variables.
    if name == "columns" and isinstance(given, str):
        given = _split_columns(given)
    hint = _TYPES[name]
    if get_origin(hint) is Annotated:
        return _converted(given, hint, label)
    inner = get_args(hint)[0]  # The X of `Sequence[X]` or of `X | None`.
    if get_origin(hint) is Sequence:
        return tuple(_converted(item, inner, label) for item in _listed(given))
    return _converted(given, inner, label) if get_origin(inner) is Annotated and given is not None else given


def _converted(given: Any, annotated: Any, label: str) -> Any:
    value = given.tolist() if hasattr(given, "tolist") else given  # NumPy's scalars.
    try:
        return convert(int(value) if isinstance(value, float) and value.is_integer() else value, annotated)
    except ValidationError:
        kind, limits = get_args(annotated)
        quotes = ", without quotes" if isinstance(given, str) and kind is not str else ""
        raise UsageError(f"{label} is {given!r:.80}. Give {limits.description}{quotes}.") from None


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else [given]


def _pixel_range(given: Any, label: str) -> tuple[float, float]:
    """Parse LOW,HIGH, or check a pair of numbers."""
    ends = given.split(",") if isinstance(given, str) else _listed(given)
    with suppress(TypeError, ValueError, OverflowError):
        low, high = map(float, ends)
        if -math.inf < low < high < math.inf and bool not in map(type, ends):
            return low, high
    raise UsageError(f"{label} is {given!r:.80}. Give two numbers, for black and white, such as 0,1 or -1,1 or 0,255.")


def _metrics(given: Any, label: str) -> dict[str, Any]:
    """Return the metric for each output, from a mapping or from texts of the form OUTPUT=KIND[:LIMIT]."""
    if isinstance(given, Mapping | None):
        return dict(given or {})
    metrics: dict[str, str] = {}
    for text in _listed(given):
        output, _, metric = (part.strip() for part in str(text).rpartition("="))
        if not output:
            raise UsageError(f"{label} has {text!r:.80}. Give OUTPUT=KIND[:LIMIT], such as scores=top1:0.99.")
        if metrics.setdefault(output, metric) != metric:
            raise UsageError(f"A metric is given twice for {output}, as {metrics[output]} and {metric}. Keep one.")
    return metrics


def _split_columns(text: str) -> list[str]:
    """Split A,B,C as a table's header, so that a name in quotes may hold a comma."""
    try:
        return [title.strip() for title in next(csv.reader([text], skipinitialspace=True, strict=True))] or [""]
    except csv.Error:
        raise UsageError(f"--columns is {text[:80]!r}. Give names on one line, as in --columns A,B,C.") from None


def chosen_dtype(options: Options) -> str:
    """Return the dtype that the user or `with_own_dtype` gave, or else the one that the target runs fastest."""
    return options.dtype or ("bfloat16" if options.target == "cpu" else "float16")


def freezes(options: Options) -> bool:
    """Return whether weights become constants. A CPU wants that, unless they are to stay as they are."""
    return options.target == "cpu" and stores_half_weights(options) if options.freeze is None else options.freeze


def stores_half_weights(options: Options) -> bool:
    """Return whether weights may be rounded for storage. If they may not, every stored value stays as it is."""
    return options.weights != "float32" and "store-weights" not in options.skip


def chosen_loss_scale(options: Options) -> LossScale | None:
    """Return the loss scale that the options ask for, or None for no scaling."""
    tuning = {name: value for name in SCALE_TUNING if (value := getattr(options, name)) is not None}
    default = "dynamic" if chosen_dtype(options) == "float16" or tuning else "none"
    scale = parse_loss_scale(default if options.loss_scale is None else options.loss_scale)
    if tuning and not (scale and scale.dynamic):
        flag = flag_for(next(iter(tuning)))
        raise UsageError(f"{flag} applies to a dynamic scale only. Drop it, or pass --loss-scale dynamic.")
    return replace(scale, **tuning) if scale else None


def check_live_options(options: Options) -> None:
    """Raise UsageError if an option is set that `mprewrite.function` would have to ignore."""
    if not isinstance(options, Options):
        raise UsageError(f"options is {options!r}. Give a mprewrite.Options.")
    defaults, cure = Options(), "Drop it, or save the model and use mprewrite.rewrite."
    for reason, names in _NOT_FOR_LIVE_FUNCTIONS.items():
        for name in names:
            given, default = getattr(options, name), getattr(defaults, name)
            if given is not None if default is None else given != default:
                raise UsageError(f"The option {name} does not apply: mprewrite.function {reason}. {cure}")
    if options.dtype == "float32":
        cure = "Use tf.function, or save the model and use mprewrite.rewrite."
        raise UsageError(f"The option dtype='float32' does not apply: mprewrite.function makes a step mixed. {cure}")
    if options.weights == "half":
        raise UsageError(f"The option weights='half' does not apply: mprewrite.function retypes no variable. {cure}")
