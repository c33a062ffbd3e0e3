"""Make Options from the flags and from --config, a TOML file that sets what the flags do not."""

from __future__ import annotations

import argparse
import difflib
import os
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Any

from mprewrite import Options, UsageError
from mprewrite.loose_names import normalized
from mprewrite.loss_scale import is_scale_file
from mprewrite.options import IRREGULAR_FLAGS, SCALE_TUNING, checked_option
from mprewrite.sample_paths import as_path
from mprewrite.text_files import read_text

_NAMES = [item.name for item in fields(Options)]
_OPTION_OF_KEY = {normalized(key): name for name in _NAMES for key in (name, IRREGULAR_FLAGS.get(name, name))}
_COMMAND_LINE_ONLY = ("model", "outdir", "config", "json", "quiet", "verbose", "runs")


def options_of(given: argparse.Namespace) -> Options:
    """Return the options that the flags set, and that the config file sets where they do not."""
    flags = {name: getattr(given, name) for name in _NAMES if hasattr(given, name)}
    if not hasattr(given, "config"):
        return _options(flags)
    # One file may serve every command, so each takes only what it has a flag for.
    applicable = given.settable - _overruled(flags)
    try:
        stored = _read_config(Path(given.config))
        return _options({name: value for name, value in stored.items() if name in applicable} | flags)
    except UsageError as error:
        _options(flags)  # Raises if the fault is not the file's.
        raise UsageError(f"--config {given.config}: {error}") from None


def _options(settings: dict[str, Any]) -> Options:
    if paths := settings.get("samples"):  # Options could take several strings for examples of text, but not Paths.
        settings = settings | {"samples": paths[0] if len(paths) == 1 else tuple(map(as_path, paths))}
    return Options(**settings)


def _overruled(flags: dict[str, Any]) -> set[str]:
    """Return the fields that would contradict these flags, which win."""
    names: set[str] = set()
    if not flags.keys().isdisjoint(("samples", "tune", "min_speedup")):
        names.add("verify")
    if "verify" in flags:
        names.update(("samples", "columns", "batch_size", "pixel_range", "tune"))
    if flags.get("loss_scale", "dynamic") != "dynamic":
        names.update(SCALE_TUNING)
    if flags.get("dtype") == "float32":
        names.update(("force_half", "weights", "min_half_share", "loss_scale", *SCALE_TUNING))
    return names


def _read_config(file: Path) -> dict[str, Any]:
    """Return the options that the file sets, in the form that flags give them. Its paths start from its folder."""
    settings: dict[str, Any] = {}
    for key, given in _entries(_parse(file)):
        if (name := _option_of(key)) in settings:
            raise UsageError(f"{name} is set twice, the second time as {key}. Keep one.")
        value = checked_option(name, given, key)
        if name == "samples":
            value = [_path(file, key, path) for path in (value if value and isinstance(value, list) else [value])]
        elif name == "loss_scale" and is_scale_file(value):
            value = _path(file, key, value)
        settings[name] = not value if normalized(key) == "noverify" else value
    return settings


def _parse(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except OSError as error:
        raise UsageError(f"it cannot be read ({error.strerror}). Give the path of a TOML file.") from None
    except (ValueError, RecursionError) as error:
        cure = "Write each key once, as key = value, with plain spaces, straight quotes, decimal points, true or false"
        raise UsageError(f"it is not valid TOML: {error!s:.120}. {cure}.") from None


def _path(file: Path, key: str, given: Any) -> str:
    if not isinstance(given, str) or not given.strip() or min(given) < " ":  # "data\new.npz" holds a line feed.
        raise UsageError(f"{key} is {given!r:.80}. Give a path, in 'single quotes' if it holds a backslash.")
    return os.path.join(os.path.dirname(file), os.path.expanduser(given))


def _entries(document: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return the keys and values that are meant for us. Beside [tool.mprewrite], other tables belong to other tools."""
    sections = [section for tool in _tables(document, "tool") for section in _tables(tool, "mprewrite")]
    top_level = [(key, value) for key, value in document.items() if not (sections and _is_for_other_tool(key, value))]
    return top_level + [entry for section in sections for entry in section.items()]


def _tables(parent: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [table for key, table in parent.items() if normalized(key) == name and isinstance(table, dict)]


def _is_for_other_tool(key: str, value: Any) -> bool:
    is_table = isinstance(value[0] if value and isinstance(value, list) else value, dict)
    return is_table and normalized(key) != "mprewrite" and not _nearest_option(key)


def _nearest_option(key: str) -> str | None:
    matches = difflib.get_close_matches(normalized(key), _OPTION_OF_KEY, 1, 0.75)
    return _OPTION_OF_KEY[matches[0]] if matches else None


def _option_of(key: str) -> str:
    if name := _OPTION_OF_KEY.get(normalized(key)):
        return name
    if normalized(key) in _COMMAND_LINE_ONLY:
        raise UsageError(f"{key} cannot be set in a file. Give it on the command line.")
    if nearest := _nearest_option(key):
        raise UsageError(f"{key} is not an option. Did you mean {nearest}?")
    raise UsageError(f"{key} is not an option. These go under [tool.mprewrite], or at top level: {', '.join(_NAMES)}.")
