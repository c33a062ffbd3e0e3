"""Spell options as the command-line flags that set them."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from dataclasses import fields

from mprewrite.loss_scale import is_scale_file
from mprewrite.options import IRREGULAR_FLAGS, Options, flag_for

# These name a file of this machine, or leave the result as it is.
_LEFT_OUT = ("samples", "tune", "require", "min_half_share", "min_speedup", "dump_after", "dry_run", "overwrite")


def as_flags(options: Options) -> list[str]:
    """Return the flags that give the same result. The samples, and what only Python or a file can say, are left out."""
    defaults = Options()
    names = (item.name for item in fields(Options) if item.name not in _LEFT_OUT)
    given = {name: getattr(options, name) for name in names if getattr(options, name) != getattr(defaults, name)}
    return [word for name, value in given.items() for word in _spelled(name, value)]


def _spelled(name: str, value: object) -> Iterator[str]:
    flag = IRREGULAR_FLAGS.get(name, flag_for(name))
    if isinstance(value, bool):
        yield flag if value or name in IRREGULAR_FLAGS else flag_for(f"no_{name}")
        return
    for each in _values(name, value):
        yield from [f"{flag}={each}"] if each.startswith("-") else [flag, each]


def _values(name: str, value: object) -> list[str]:
    if name == "metrics" and isinstance(value, dict):
        return [f"{output}={metric}" for output, metric in value.items() if isinstance(metric, str)]
    if isinstance(value, tuple) and name in ("columns", "pixel_range"):
        csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
        return [line.getvalue()]
    if isinstance(value, tuple):
        return list(value)
    is_file = name == "loss_scale" and is_scale_file(value)
    return [str(value)] if isinstance(value, str | int | float) and not is_file else []
