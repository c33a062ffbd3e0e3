"""Counts in messages, with the right plural."""

from __future__ import annotations


def counted(count: int, singular: str, plural: str = "") -> str:
    """Return "1 op" or "2 ops". Give both forms where more than an s differs: `counted(n, "op is", "ops are")`."""
    return f"{count} {singular if count == 1 else plural or singular + 's'}"
