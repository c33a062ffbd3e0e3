"""Spell options as the command-line flags that set them, and flags as options."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import fields

from mprewrite.loss_scale import is_scale_file
from mprewrite.options import (
    DTYPES,
    IRREGULAR_FLAGS,
    PASS_NAMES,
    SUPPORTING_PASS_NAMES,
    TARGETS,
    WEIGHTS,
    Options,
    flag_for,
)

# These name a file of this machine, or leave the result as it is.
_LEFT_OUT = ("samples", "tune", "require", "min_half_share", "min_speedup", "dump_after", "dry_run", "overwrite")
_FIELD_OF_FLAG = {
    flag: item.name
    for item in fields(Options)
    for flag in (IRREGULAR_FLAGS.get(item.name, flag_for(item.name)), flag_for(f"no_{item.name}"))
}
# What a message may give as a flag's value, apart from the user's own patterns.
_WORDS = (*DTYPES, *TARGETS, *WEIGHTS, *PASS_NAMES, *SUPPORTING_PASS_NAMES, "dynamic", "none")
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"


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


def naming_options(text: str, options: Options) -> str:
    """Return a message with its flags spelled as keywords of Options: `--dtype bfloat16` as `dtype='bfloat16'`."""
    patterns = sorted((*options.keep_float32, *options.force_half), key=len, reverse=True)
    values = "|".join([*map(re.escape, (*patterns, *_WORDS)), _NUMBER])

    def keyword(match: re.Match[str]) -> str:
        flag, value = match["flag"], match["value"]
        if flag not in _FIELD_OF_FLAG:
            return match[0]
        name = _FIELD_OF_FLAG[flag]
        if flag.startswith("--no-"):
            return f"{name}=False{match[0].removeprefix(flag)}"
        if value is None:
            return name
        if isinstance(getattr(options, name), tuple):
            return f"{name}={[value]!r}"
        return f"{name}={value if re.fullmatch(_NUMBER, value) else repr(value)}"

    return re.sub(rf"(?<![\w-])(?P<flag>--[a-z][a-z0-9-]*)(?: (?P<value>{values})(?![\w-]))?", keyword, text)
