"""Reachability over any neighbour function, without building a graph first and without recursion."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def closure(starts: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> dict[Item, None]:
    """Return the starts and all that they reach, as an ordered set so that no result depends on memory addresses."""
    found = dict.fromkeys(starts)
    pending = list(found)
    for item in pending:
        for other in neighbours(item):
            if other not in found:
                found[other] = None
                pending.append(other)
    return found
