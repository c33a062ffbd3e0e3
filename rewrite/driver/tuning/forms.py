"""The options that --tune tries: what the user's flags leave open, as far as this machine's device could gain."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mprewrite.errors import UsageError
from mprewrite.ir.model import Model
from mprewrite.options import Options, freezes, stores_half_weights
from mprewrite.report import TunedForm
from mprewrite.runtime.machine import Machine

_FEW_WEIGHTS, _MANY_WEIGHTS, _MOSTLY = 2**22, 2**26, 0.6


def forms_to_try(options: Options, machine: Machine) -> list[Options]:
    """Return the options of each conversion, plain float32 first."""
    forms = []
    for choices in _choices(options, machine):
        with suppress(UsageError):  # Such as float32 with --force-half.
            forms.append(replace(options, tune=False, **choices))
    return forms or [replace(options, tune=False)]


def _choices(options: Options, machine: Machine) -> Iterator[dict[str, Any]]:
    is_cpu = machine.device == "CPU"
    may_freeze = options.freeze is None and stores_half_weights(options)
    forms = [(dtype, may_freeze and is_cpu and dtype != "float32") for dtype in _dtypes(options, machine)]
    # Constants never slow a CPU down, and they gain too little on a GPU to be worth a second search.
    forms += [("float32", True)] if may_freeze and forms[0][0] == "float32" else []
    for dtype, is_frozen in forms:
        target = options.target
        if target == "any" and dtype != "float32":
            target = "cpu" if is_cpu else "gpu"
        freeze = options.freeze
        if freeze is None and is_frozen != freezes(replace(options, target=target)):
            freeze = is_frozen
        yield {"dtype": dtype, "target": target, "freeze": freeze}


def _dtypes(options: Options, machine: Machine) -> list[str]:
    return [options.dtype] if options.dtype else ["float32", *machine.fast_halves]


def is_outdone(options: Options, source: Model, held: list[TunedForm]) -> bool:
    """Return whether a form is frozen float32, and too large to load or no match for one that holds mostly in half."""
    if options.dtype != "float32" or not freezes(options) or not source.checkpoint:
        return False
    weights = sum(math.prod(shape) for _, shape in source.checkpoint.stored.values())
    return weights > _MANY_WEIGHTS or (weights > _FEW_WEIGHTS and any(form.half_work_share > _MOSTLY for form in held))


def compilations_to_try(
    options: Options, given: Options, is_compiled: bool, has_many_shapes: bool
) -> list[bool | None]:
    """Return the settings of --xla for a form. Timing one shape would hide that each is compiled anew."""
    if options.xla is not None:
        return [options.xla]
    if options.dtype == "float32" and freezes(options) and not given.freeze:
        return [None]  # XLA gains nothing from constants, and the plain form is tried with it.
    return [None, False] if is_compiled else [None] if has_many_shapes else [None, True]
