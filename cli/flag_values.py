"""The values that have a syntax of their own, in a flag or in a config file."""

from __future__ import annotations

from argparse import ArgumentTypeError
from pathlib import Path

from mprewrite.sample_paths import as_path


def samples_at(paths: list[str]) -> str | tuple[Path, ...]:
    """Return `Options.samples` for these paths. Several become Paths, which cannot be taken for examples of text."""
    return paths[0] if len(paths) == 1 else tuple(map(as_path, paths))


def output_and_metric(text: str) -> tuple[str, str]:
    """Split OUTPUT=KIND[:LIMIT] at the equals sign."""
    output, _, metric = text.rpartition("=")
    if not output:
        raise ArgumentTypeError(f"{text} is not OUTPUT=KIND[:LIMIT], such as scores=top1:0.99")
    return output.strip(), metric


def number_pair(text: str) -> tuple[float, float]:
    """Parse LOW,HIGH."""
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text} is not LOW,HIGH, such as 0,1 or -1,1 or 0,255") from None
    return low, high
