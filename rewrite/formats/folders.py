"""Temporary folders that are removed whole, even if Ctrl-C comes while they are being removed."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def remove_folder(folder: Path | str) -> None:
    """Remove a folder and its content, if it exists. An interrupt is passed on only once that is done."""
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except KeyboardInterrupt:
        remove_folder(folder)
        raise


@contextmanager
def temporary_folder(prefix: str, parent: Path | None = None) -> Iterator[str]:
    """Yield a new private folder in `parent`, or in TMPDIR, and remove it afterwards."""
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)
    try:
        yield folder
    finally:
        remove_folder(folder)
