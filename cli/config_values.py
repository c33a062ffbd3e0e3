"""The TOML type that each option takes. Options alone would read the text "false" as true, and true as 1."""

from __future__ import annotations

import json
from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any

from mprewrite import UsageError
from mprewrite.cli.flag_values import number_pair, output_and_metric

Reader = Callable[[str, Any], Any]  # Takes a key as the file spells it and its value, and returns the field's value.


def _wrong(key: str, value: Any, wanted: str) -> UsageError:
    return UsageError(f"{key} is {json.dumps(value, default=str, ensure_ascii=False)[:80]}. Give {wanted}.")


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < 2**63)


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise _wrong(key, value, "true or false, without quotes")
    return value


def _number(key: str, value: Any) -> float:
    if not _is_number(value):
        raise _wrong(key, value, "a number, without quotes")
    return float(value)


def _whole_number(key: str, value: Any) -> int:
    if not _is_number(value) or value % 1:
        raise _wrong(key, value, "a whole number, without quotes")
    return int(value)


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _wrong(key, value, "text in quotes that is not empty")
    if min(value) < " ":  # As in "data\new.npz".
        raise _wrong(key, value, "it in 'single quotes', where a backslash starts no control character")
    return value


def _texts(key: str, value: Any) -> list[str]:
    return [_text(key, item) for item in (value if isinstance(value, list) else [value])]


def _paths(key: str, value: Any) -> list[str]:
    if value == []:
        raise _wrong(key, value, "a path, or a list of paths")
    return _texts(key, value)


def _columns(key: str, value: Any) -> str | list[str]:
    return _texts(key, value) if isinstance(value, list) else _text(key, value)


def _pixel_range(key: str, value: Any) -> tuple[float, ...]:
    try:
        if isinstance(value, str):
            return number_pair(value)
    except ArgumentTypeError:
        pass
    if not isinstance(value, list) or len(value) != 2 or not all(map(_is_number, value)):
        raise _wrong(key, value, "two numbers, such as [-1, 1]")
    return tuple(map(float, value))


def _metrics(key: str, value: Any) -> dict[str, str]:
    if isinstance(value, dict):
        return {output: _text(f"{key}.{output}", metric) for output, metric in value.items()}
    try:
        pairs = [output_and_metric(text) for text in _texts(key, value)]
    except ArgumentTypeError as error:
        raise UsageError(f"in {key}, {error}.") from None
    if len(dict(pairs)) < len(pairs):
        raise _wrong(key, value, "each output once")
    return dict(pairs)


def _loss_scale(key: str, value: Any) -> Any:
    if isinstance(value, str):
        return _text(key, value)
    if not isinstance(value, dict) and not _is_number(value):
        raise _wrong(key, value, '"dynamic", "none", a number or the path of a JSON file')
    return value


def is_scale_file(value: Any) -> bool:
    """Return whether a loss scale is given as a path, and not as a word, a number or a table."""
    if not isinstance(value, str) or value.lower() in ("dynamic", "none"):
        return False
    try:
        float(value)
    except ValueError:
        return True
    return False


READERS: dict[str, Reader] = {
    **dict.fromkeys(("dtype", "target", "weights", "require", "signature"), _text),
    **dict.fromkeys(("keep_float32", "force_half", "inputs", "outputs", "skip", "dump_after"), _texts),
    **dict.fromkeys(("tolerance", "min_half_share", "initial_scale", "min_scale"), _number),
    **dict.fromkeys(("batch_size", "growth_steps", "opset"), _whole_number),
    **dict.fromkeys(("verify", "onnx", "dry_run", "overwrite"), _switch),
    "samples": _paths,
    "columns": _columns,
    "pixel_range": _pixel_range,
    "metrics": _metrics,
    "loss_scale": _loss_scale,
}
