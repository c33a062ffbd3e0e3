"""Deciding, before any work is done, whether the result may go to OUT_DIR."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from mprewrite.errors import UsageError
from mprewrite.formats.folders import temporary_folder
from mprewrite.formats.locating import REPOSITORY_FOLDERS, SAVED_MODEL_FILES, Source
from mprewrite.options import Options, PathLike
from mprewrite.sample_paths import sample_paths

STAGE_PREFIX = ".mprewrite-"
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # One slash, because pathlib has merged the two of a Path.
_BARE_REPOSITORY = frozenset({"HEAD", "objects", "refs"})


@contextmanager
def writing_to(out_dir: PathLike) -> Iterator[None]:
    """Turn the system's refusal into an error that names its cause."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space, or give another folder" if is_full else "Give another folder"
        raise UsageError(f"Cannot write {out_dir}: {error.strerror}. {cure}.") from error


def check_destination(out_dir: PathLike | None, source: Source | None, options: Options) -> None:
    """Raise UsageError if writing to `out_dir` would fail, or would destroy something of the user's.

    `source` is None for a model that lives in memory.
    """
    if out_dir is None and options.dry_run:
        return
    if not isinstance(out_dir, str | os.PathLike):
        fault = "missing" if out_dir is None else f"of type {type(out_dir).__name__}"
        raise UsageError(f"OUT_DIR is {fault}. Give a folder for the result, or leave it out and ask for --dry-run.")
    text = os.fspath(out_dir)
    if not text.strip():
        raise UsageError("OUT_DIR is empty, as an unset variable would leave it. Give a folder for the result.")
    if _URL.match(text):
        raise UsageError(f"{text} is a URL. Give a local folder, and copy the result from there.")
    with writing_to(text):
        out = Path(os.path.realpath(text))
        _refuse_inputs(text, out, source, options)
        exists = _exists(out)
        if exists and not stat.S_ISDIR(out.stat().st_mode):
            raise UsageError(f"{text} is a file. Give a folder for the result.")
        if options.dry_run:
            return
        is_replaced = exists and bool(contents(out))
        if is_replaced and not options.overwrite:
            cure = "" if _irreplaceable(out) else ", or pass --overwrite to replace it"
            raise UsageError(f"{text} is not empty. Give another folder{cure}.")
        if is_replaced:
            refuse_irreplaceable(text, out)
        _try_making(out.parent if is_replaced else out)


def contents(folder: Path) -> list[str]:
    """The names in a folder, without a run's unfinished files and the lost+found of a new volume."""
    return sorted(name for name in os.listdir(folder) if name != "lost+found" and not name.startswith(STAGE_PREFIX))


def refuse_irreplaceable(out_dir: PathLike, out: Path) -> None:
    """Raise UsageError if the folder holds something that even --overwrite must not delete."""
    if held := _irreplaceable(out):
        raise UsageError(f"--overwrite will not replace {out_dir}, as that would delete {held}. Give a new folder.")


def _exists(path: Path) -> bool:
    """Return whether the path exists. Unlike Path.exists, raise if it cannot be examined, as with a link loop."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    return True


def _refuse_inputs(out_dir: str, out: Path, source: Source | None, options: Options) -> None:
    inputs = [path.resolve() for path in (source.folder, *source.files())] if source else []
    inside = source and source.own_folder and out.is_relative_to(source.own_folder.resolve())
    if inside or any(path.is_relative_to(out) for path in inputs):
        raise UsageError(f"{out_dir} is, holds or lies inside the input, which is never modified. Give another folder.")
    for given in (*sample_paths(options.samples), options.loss_scale):
        if isinstance(given, str | os.PathLike) and os.path.exists(given) and Path(given).resolve().is_relative_to(out):
            raise UsageError(f"{out_dir} holds {given}, which replacing it would delete. Give another folder.")


def _irreplaceable(out: Path) -> str:
    if Path(os.path.realpath(os.curdir)).is_relative_to(out):
        return "the working directory"
    # A bind mount from the same disk shows only in the system's list.
    mounts = {partition.mountpoint for partition in psutil.disk_partitions(all=True)}
    for path, folders, files in os.walk(out):
        folder, names = Path(path), {*folders, *files}
        if os.path.ismount(folder) or mounts & {path, *(str(folder / name) for name in files)}:
            return f"the mounted volume at {folder}"
        if names & REPOSITORY_FOLDERS or names >= _BARE_REPOSITORY:
            return f"the repository at {folder}"
        for version in sorted(name for name in folders if name.isdecimal()):
            if any((folder / version / name).exists() for name in SAVED_MODEL_FILES):
                return f"the Serving version {folder / version}"
    return ""


def _try_making(folder: Path) -> None:
    """Make the missing part of the path in a scratch folder, as only trying shows what a file system allows."""
    existing = next(path for path in (folder, *folder.parents) if _exists(path))
    with temporary_folder(STAGE_PREFIX, existing) as scratch:
        (scratch / folder.relative_to(existing)).mkdir(parents=True, exist_ok=True)
