"""The Options that the flags and the config file stand for together."""

from __future__ import annotations

import argparse
from dataclasses import fields
from typing import Any

from mprewrite import Options, UsageError
from mprewrite.cli.config import read_config
from mprewrite.cli.flag_values import samples_at

_SCALE_TUNING = ("initial_scale", "growth_steps", "min_scale")


def options_of(given: argparse.Namespace) -> Options:
    """Return the options that the flags set, and that the config file sets where they do not."""
    flags = {item.name: getattr(given, item.name) for item in fields(Options) if hasattr(given, item.name)}
    if "metrics" in flags:
        flags["metrics"] = _metrics(flags["metrics"])
    if "samples" in flags:
        flags["samples"] = samples_at(flags["samples"])
    if not hasattr(given, "config"):
        return Options(**flags)
    # One file may serve every command, so each takes only what it has a flag for.
    applicable = given.settable - _overruled(flags)
    stored = {name: value for name, value in read_config(given.config).items() if name in applicable}
    try:
        return Options(**stored | flags)
    except UsageError as error:
        Options(**flags)  # Raises if the fault is not the file's.
        raise UsageError(f"--config {given.config}: {error}") from None


def _metrics(pairs: list[tuple[str, str]]) -> dict[str, str]:
    metrics: dict[str, str] = {}
    for output, metric in pairs:
        if metrics.setdefault(output, metric) != metric:
            raise UsageError(f"--metric is given twice for {output}, as {metrics[output]} and {metric}. Keep one.")
    return metrics


def _overruled(flags: dict[str, Any]) -> set[str]:
    """Return the fields that would contradict these flags, which win."""
    names: set[str] = set()
    if "samples" in flags:
        names.add("verify")
    if "verify" in flags:
        names.update(("samples", "columns", "batch_size", "pixel_range"))
    if flags.get("loss_scale", "dynamic") != "dynamic":
        names.update(_SCALE_TUNING)
    if flags.get("dtype") == "float32":
        names.update(("force_half", "weights", "min_half_share", "loss_scale", *_SCALE_TUNING))
    return names
