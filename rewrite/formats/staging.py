"""Writing the result to a hidden folder, and moving it to OUT_DIR only once it is complete."""

from __future__ import annotations

import ctypes
import errno
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mprewrite.errors import UsageError
from mprewrite.formats.destination import STAGE_PREFIX, contents, refuse_irreplaceable, writing_to
from mprewrite.formats.folders import remove_folder
from mprewrite.formats.locating import JSON_REPORT

_CURRENT_DIRECTORY, _EXCHANGE = -100, 2


@contextmanager
def staged(out_dir: Path, model_file: str, overwrite: bool, mode: int) -> Iterator[Path]:
    """Yield a folder whose content goes to `out_dir` if the block succeeds. It must then hold the JSON report.

    An empty `out_dir` is filled where it stands, because it may be a mount point or someone's working directory.
    A new one gets no permission that `mode` lacks.
    """
    with writing_to(out_dir), ExitStack() as cleanup:
        out = Path(os.path.realpath(out_dir))
        for parent in reversed([parent for parent in out.parents if not parent.exists()]):
            cleanup.callback(_remove_if_empty, parent)
        name = f"{STAGE_PREFIX}{secrets.token_hex(4)}"
        inside, beside = out / name, out.parent / name
        for folder in (inside, beside):
            cleanup.callback(remove_folder, folder)
        stage = inside if out.is_dir() and not contents(out) else beside
        stage.mkdir(stat.S_IRWXU | (0 if out.is_dir() else mode), parents=True)
        with _private(stage):
            yield stage
        _flush(stage)
        if _fill(out, stage, model_file) if out.is_dir() else _create(out, stage):
            return
        if not overwrite:
            raise UsageError(f"{out_dir} was filled by something else during the run. Give another folder.")
        refuse_irreplaceable(out_dir, out)
        _replace(out, stage.rename(beside))


@contextmanager
def _private(folder: Path) -> Iterator[None]:
    """Keep others out of a folder whose files do not have their modes yet. A file system may have no modes."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    with suppress(PermissionError):
        folder.chmod(mode & ~(stat.S_IRWXG | stat.S_IRWXO))
    yield
    with suppress(PermissionError):
        folder.chmod(mode)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _create(out: Path, stage: Path) -> bool:
    """Rename `stage` to `out`. Return False if another run got there first."""
    try:
        stage.rename(out)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
            return False
        raise
    return True


def _fill(out: Path, stage: Path, model_file: str) -> bool:
    """Move the staged files into `out`, the model file last. Return False, having changed nothing, if it is in use."""
    if contents(out):
        return False
    try:
        (out / JSON_REPORT).touch(exist_ok=False)  # Of two runs, only one can create it.
    except FileExistsError:
        return False
    with ExitStack() as undo:
        undo.callback((out / JSON_REPORT).unlink, missing_ok=True)
        for name in sorted(os.listdir(stage), key=lambda name: name == model_file):
            if name != JSON_REPORT and os.path.lexists(out / name):
                return False
            (stage / name).replace(out / name)
            undo.callback((out / name).rename, stage / name)
        undo.pop_all()
    return True


def _flush(folder: Path) -> None:
    """Sync every file to disk, because some file systems report a full disk only then."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as stream:
                os.fsync(stream.fileno())


def _replace(out: Path, stage: Path) -> None:
    """Put `stage` in the place of `out`, and the old content at `stage`."""
    shutil.copymode(out, stage)
    if not _exchange(out, stage):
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
