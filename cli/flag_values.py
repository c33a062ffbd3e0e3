"""The values that have a syntax of their own, in a flag or in a config file."""

from __future__ import annotations

from argparse import ArgumentTypeError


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
