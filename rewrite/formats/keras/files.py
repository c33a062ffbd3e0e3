"""Reading the config of a Keras file, and copying the file with another config, without Keras."""

from __future__ import annotations

import errno
import io
import json
import os
import shutil
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import h5py

from mprewrite.errors import ModelError
from mprewrite.formats.keras.causes import cause_of
from mprewrite.formats.locating import HDF5_START

_CONFIG, _METADATA = "config.json", "metadata.json"
_WEIGHTS = ("model.weights.h5", "model.weights.npz")
_WEIGHT_GROUPS = frozenset({"model_weights", "layers", "vars", "_layer_checkpoint_dependencies"})

_NOT_THE_FILES_FAULT = (errno.EACCES, errno.ENOSPC, errno.EDQUOT)

Members = dict[str, Callable[[], IO[bytes]]]


@dataclass(frozen=True)
class KerasFile:
    """A Keras model on disk: an HDF5 file, or an archive that may be unzipped."""

    path: Path
    is_hdf5: bool
    config: Any
    version: str  # Of the Keras that wrote it, or empty.
    backend: str = ""


def read_keras_file(path: Path) -> KerasFile:
    with _blaming(path):
        if path.is_file() and _is_hdf5(path):
            return _read_hdf5(path)
        with _members(path) as members:
            weights = [name for name in _WEIGHTS if name in members]
            if _CONFIG not in members or not weights:
                raise ValueError(f"it has no {_CONFIG if _CONFIG not in members else _WEIGHTS[0]}")
            metadata = _json_in(members, _METADATA) if _METADATA in members else {}
            return KerasFile(path, False, _model(_json_in(members, _CONFIG)), str(metadata.get("keras_version", "")))


def copy_with_config(file: KerasFile, config: Any, folder: Path) -> Path:
    """Copy the model into `folder` under the suffix that Keras expects, with this config, and return the copy."""
    with _blaming(file.path):
        if file.is_hdf5:
            copy = shutil.copyfile(file.path, folder / "model.h5")
            with h5py.File(copy, "r+", locking=False) as content:
                content.attrs["model_config"] = json.dumps(config)
            return copy
        copy = folder / "model.keras"
        with _members(file.path) as members, zipfile.ZipFile(copy, "w") as archive:
            archive.writestr(_CONFIG, json.dumps(config))
            archive.writestr(_METADATA, json.dumps({"keras_version": file.version}))
            for name in (name for name in members if name in _WEIGHTS or name.startswith("assets/")):
                with members[name]() as original, archive.open(name, "w", force_zip64=True) as written:
                    shutil.copyfileobj(original, written)
        return copy


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # h5py, zipfile and their decompressors each report damage in their own way.
        if isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT:
            cure = "Check its permissions, and that TMPDIR names a folder with enough space"
            raise ModelError(f"Cannot copy {path} for Keras: {os.strerror(error.errno)}. {cure}.") from None
        raise ModelError(
            f"{path} is not a whole Keras file ({cause_of(error)}). It may be truncated; copy or save it again."
        ) from None


def _is_hdf5(path: Path) -> bool:
    """Go by the first bytes. h5py also looks further in, where it may find the weights inside a .keras archive."""
    with path.open("rb") as stream:
        return stream.read(len(HDF5_START)) == HDF5_START


def _read_hdf5(path: Path) -> KerasFile:
    # Without a lock it also opens on a read-only or network drive.
    with h5py.File(path, "r", locking=False) as content:
        if "model_config" in content.attrs:
            config, version, backend = (_text(content, key) for key in ("model_config", "keras_version", "backend"))
            return KerasFile(path, True, _model(json.loads(config)), version, backend)
        if "layer_names" in content.attrs or "layer_names0" in content.attrs or _WEIGHT_GROUPS & content.keys():
            raise ModelError(
                f"{path} holds weights only, without the model. Build the model, call its load_weights, and then "
                'pass it to mprewrite.rewrite or save it whole with model.save("model.keras").'
            )
    raise ModelError(f"{path} is an HDF5 file that holds no Keras model. Give a file that model.save wrote.")


def _text(content: Any, key: str) -> str:
    value = content.attrs.get(key, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _model(config: Any) -> Any:
    if not (isinstance(config, dict) and "class_name" in config and "config" in config):
        raise ValueError("its config describes no model")
    return config


@contextmanager
def _members(path: Path) -> Iterator[Members]:
    """Yield a way to open each file of an archive, or of its unzipped form."""
    if path.is_dir():
        files = sorted(file for file in (*path.iterdir(), *path.glob("assets/**/*")) if file.is_file())
        yield {file.relative_to(path).as_posix(): partial(io.FileIO, file) for file in files}
    else:
        with zipfile.ZipFile(path) as archive:
            yield {item.filename: partial(archive.open, item) for item in archive.infolist() if not item.is_dir()}


def _json_in(members: Members, name: str) -> Any:
    with members[name]() as stream:
        return json.load(stream)
