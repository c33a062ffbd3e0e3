"""Counts and shares in words, for the summary and the page."""

from __future__ import annotations


def counted(count: int, noun: str) -> str:
    """Return "1 weight" or "8 weights"."""
    return f"{count} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Format a share as a percentage that never rounds up to 100%."""
    return f"{share if share >= 1 else min(share, 0.99):.0%}"
