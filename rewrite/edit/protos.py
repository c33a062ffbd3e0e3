"""Edits to protobuf messages that the IR does not model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def remove_where(items: Any, is_gone: Callable[[Any], bool]) -> None:
    """Delete from a repeated field in place, which copies none of the messages that stay."""
    for position in reversed(range(len(items))):
        if is_gone(items[position]):
            del items[position]
