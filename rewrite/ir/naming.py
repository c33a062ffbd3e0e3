"""Names for the inputs and outputs of a signature that is made here."""

from __future__ import annotations

from collections.abc import Iterable, Sequence


def distinct(names: Iterable[str], besides: Sequence[str] = ()) -> list[str]:
    """Return the names, with a number after each that repeats an earlier one, or one of `besides`."""
    taken: dict[str, None] = {}
    for wanted in (*besides, *names):
        name, number = wanted, 0
        while name in taken:
            number += 1
            name = f"{wanted}_{number}"
        taken[name] = None
    return list(taken)[len(besides) :]
