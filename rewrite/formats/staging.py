"""OUT_DIR is always either what it was or the complete result."""

from __future__ import annotations

import ctypes
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mprewrite.errors import UsageError
from mprewrite.formats.locating import Kind, Source

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2


def check_destination(out_dir: Path, source: Source, overwrite: bool, other_inputs: Iterable[Path]) -> None:
    out = out_dir.resolve()
    inputs = [source.folder.resolve(), *(file.resolve() for file in source.files())]
    inside = source.kind is Kind.SAVED_MODEL and out.is_relative_to(inputs[0])
    if inside or any(path.is_relative_to(out) for path in inputs):
        raise UsageError(f"{out_dir} is, holds or lies inside the input, which is never modified. Give another folder.")
    for path in other_inputs:
        if path.exists() and path.resolve().is_relative_to(out):
            raise UsageError(f"{out_dir} holds {path}, which replacing it would delete. Give another folder.")
    if os.path.ismount(out):
        raise UsageError(f"{out_dir} is a mount point, which cannot be swapped into place. Give a folder inside it.")
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out_dir} is a file. Give a folder for the result.")
    if out.is_dir() and any(out.iterdir()) and not overwrite:
        raise UsageError(f"{out_dir} is not empty. Give another folder, or pass --overwrite to replace it.")


@contextmanager
def staged(out_dir: Path) -> Iterator[Path]:
    """A sibling folder that takes the place of `out_dir` if the block succeeds."""
    out = out_dir.resolve()
    created = [parent for parent in out.parents if not parent.exists()]
    stage = out.with_name(f".{out.name[:100]}.mprewrite-{secrets.token_hex(4)}")
    try:
        stage.mkdir(parents=True)
        yield stage
        _flush(stage)
        _replace(out, stage)
    except OSError as error:
        raise UsageError(
            f"Cannot write {out_dir}: {error.strerror}. Free some space, or give another folder."
        ) from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for parent in created:
            if parent.is_dir() and not any(parent.iterdir()):
                parent.rmdir()


def _flush(folder: Path) -> None:
    """Some file systems report a full disk only now."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as stream:
                os.fsync(stream.fileno())


def _replace(out: Path, stage: Path) -> None:
    """Leaves the old content, if any, at `stage`."""
    if not out.exists() or not any(out.iterdir()):
        stage.replace(out)
    elif not _exchange(out, stage):
        aside = stage.with_name(f"{stage.name}-old")
        try:
            out.rename(aside)
            stage.rename(out)
        finally:
            if aside.exists():
                aside.rename(stage if out.exists() else out)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    library = ctypes.CDLL(None) if sys.platform != "win32" else None
    paths = bytes(first), bytes(second)
    if swap := getattr(library, "renameat2", None):
        return bool(swap(_CURRENT_DIRECTORY, paths[0], _CURRENT_DIRECTORY, paths[1], _EXCHANGE) == 0)
    if swap := getattr(library, "renamex_np", None):
        return bool(swap(*paths, _EXCHANGE) == 0)
    return False
