"""Keeping the result as private as its input."""

from __future__ import annotations

import operator
import stat
from collections.abc import Iterable
from functools import reduce
from pathlib import Path

_ALL = 0o777


def common_mode(paths: Iterable[Path]) -> int:
    """Return the permissions that all of these files have."""
    return reduce(operator.and_, (path.stat().st_mode for path in paths), _ALL)


def narrow_modes(folder: Path, original: Path, mode: int) -> None:
    """Take from everything in `folder` the permissions that its namesake in `original` lacks.

    Files also lose those that `mode` lacks. The owner keeps a folder's, without which it could not be replaced.
    """
    for path in folder.rglob("*"):
        namesake = original / path.relative_to(folder)
        allowed = common_mode([path, *filter(Path.exists, [namesake])])
        lost = _ALL & ~(allowed | stat.S_IRWXU if path.is_dir() else allowed & mode)
        if path.stat().st_mode & lost:  # Some file systems refuse any change of mode.
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~lost)
