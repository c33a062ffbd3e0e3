"""Reading --config: a TOML file that holds the fields of Options."""

from __future__ import annotations

import difflib
import io
import json
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from mprewrite import Options, UsageError
from mprewrite.cli.config_values import READERS, is_scale_file
from mprewrite.cli.flag_values import samples_at

_FLAG_SPELLINGS = {"input": "inputs", "output": "outputs", "metric": "metrics", "noverify": "verify"}
_FIELDS = {item.name.replace("_", ""): item.name for item in fields(Options)} | _FLAG_SPELLINGS
_COMMAND_LINE_ONLY = ("model", "outdir", "config", "json", "quiet", "verbose", "runs")


def read_config(file: str) -> dict[str, Any]:
    """Return the fields of Options that the file sets, with its paths taken from its own folder."""
    settings: dict[str, Any] = {}
    keys: dict[str, str] = {}
    try:
        for key, given in _entries(_parse(file)):
            name = _field(key)
            if name in keys:
                raise UsageError(f"{name} is set twice, as {keys[name]} and as {key}. Keep one.")
            value = READERS[name](key, given)
            keys[name], settings[name] = key, not value if _bare(key) == "noverify" else value
    except UsageError as error:
        raise UsageError(f"--config {file}: {error}") from None
    if "samples" in settings:
        settings["samples"] = samples_at([_beside(file, path) for path in settings["samples"]])
    if is_scale_file(settings.get("loss_scale")):
        settings["loss_scale"] = _beside(file, settings["loss_scale"])
    return settings


def _beside(file: str, path: str) -> str:
    return os.path.join(os.path.dirname(file), os.path.expanduser(path))


def _parse(file: str) -> dict[str, Any]:
    try:
        data = Path(file).read_bytes()
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except FileNotFoundError:
        raise UsageError("it does not exist. Give the path of a TOML file.") from None
    except OSError as error:
        raise UsageError(f"it cannot be read ({error.strerror}). Give the path of a TOML file.") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_toml(text, str(error)) from None


def _not_toml(text: str, fault: str) -> UsageError:
    """Return an error that quotes the line, since the parser gives only its number."""
    number = re.search(r"at line (\d+)", fault)
    if not number and "end of document" not in fault:
        return UsageError(f"it is not valid TOML: {fault[:80]}. Shorten its longest value.")
    line = text.rstrip().split("\n")[: int(number[1]) if number else None][-1].strip(" \t")[:80]
    cure = "Write each key once, as key = value, with text in straight quotes, decimal points, and true or false"
    if hidden := [character for character in line if not character.isprintable() and character != "\t"]:
        cure = f"Remove its invisible {unicodedata.name(hidden[0], 'control character').lower()}"
    return UsageError(f"`{line}` is not valid TOML: {fault}. {cure}.")


def _bare(key: str) -> str:
    """Return a key without its letter case, hyphens, underscores and spaces."""
    return re.sub(r"[-_\s]", "", key).lower()


def _nearest(key: str) -> str | None:
    return next((_FIELDS[bare] for bare in difflib.get_close_matches(_bare(key), _FIELDS, 1, 0.75)), None)


def _entries(document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the keys and values that are meant for us. Beside [tool.mprewrite], other tables belong to other tools."""
    tools = [table for key, table in document.items() if _bare(key) == "tool" and isinstance(table, dict)]
    sections = [table for tool in tools for key, table in tool.items() if _bare(key) == "mprewrite"]
    if not all(isinstance(section, dict) for section in sections):
        raise UsageError("tool.mprewrite is not a table. Put the options under [tool.mprewrite].")
    if tools and not sections:
        raise UsageError("it has [tool] tables, but no [tool.mprewrite]. Put the options under that heading.")
    for key, value in document.items():
        tables = value if isinstance(value, list) and value else [value]
        is_foreign = (
            all(isinstance(table, dict) for table in tables) and _bare(key) != "mprewrite" and not _nearest(key)
        )
        if not is_foreign:
            yield key, value
        elif not sections:
            raise UsageError(f"[{key}] is not an option. Put the options under [tool.mprewrite], or at top level.")
    for section in sections:
        yield from section.items()


def _field(key: str) -> str:
    if name := _FIELDS.get(_bare(key)):
        return name
    if _bare(key) in _COMMAND_LINE_ONLY:
        raise UsageError(f"{key} cannot be set in a file. Give it on the command line.")
    if _bare(key) == "mprewrite":
        raise UsageError(f"{key} is not an option. Put the options under [tool.mprewrite], or at top level.")
    nearest, known = _nearest(key), ", ".join(item.name for item in fields(Options))
    raise UsageError(f"{key} is not an option. {f'Did you mean {nearest}?' if nearest else f'Give one of {known}.'}")
