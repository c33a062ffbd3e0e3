"""The options that --tune tries: what the user's flags leave open, as far as this machine's device could gain."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mprewrite.errors import UsageError
from mprewrite.options import Options, freezes, stores_half_weights
from mprewrite.runtime.machine import Machine


def forms_to_try(options: Options, machine: Machine) -> list[Options]:
    """Return the options of each conversion, the plainest first. Each is then tried with and without XLA."""
    forms = []
    for choices in _choices(options, machine):
        with suppress(UsageError):  # Such as float32 with --force-half.
            forms.append(replace(options, tune=False, **choices))
    return forms or [replace(options, tune=False)]


def _choices(options: Options, machine: Machine) -> Iterator[dict[str, Any]]:
    is_cpu = machine.device == "CPU"
    freezings = [False, True] if options.freeze is None and stores_half_weights(options) else [bool(options.freeze)]
    for dtype in [options.dtype] if options.dtype else ["float32", *machine.fast_halves]:
        target = options.target
        if target == "any" and dtype != "float32":
            target = "cpu" if is_cpu else "gpu"
        implied = freezes(replace(options, target=target, freeze=None))
        # Constants never slow a CPU down, and they gain too little on a GPU to be worth a second search.
        for freeze in freezings if dtype == "float32" else freezings[-1:] if is_cpu else freezings[:1]:
            is_said = options.freeze is not None or freeze != implied
            yield {"dtype": dtype, "target": target, "freeze": freeze if is_said else None}


def compilations_to_try(options: Options, is_compiled: bool, has_many_shapes: bool) -> list[bool | None]:
    """Return the settings of --xla. Each new shape would be compiled anew, which no timing of one shape shows."""
    if options.xla is not None:
        return [options.xla]
    return [None, False] if is_compiled else [None] if has_many_shapes else [None, True]
