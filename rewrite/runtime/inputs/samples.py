"""The user's sample batches, matched forgivingly to a model's inputs."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mprewrite.analysis.endpoints import NAME_AN_ENDPOINT, Endpoint, Input
from mprewrite.errors import UsageError
from mprewrite.ir.dtypes import FLOATS, STRING, Array, dtype_name, numpy_dtype
from mprewrite.options import Samples
from mprewrite.runtime.jobs import Batch

_LONE = "arr_0"  # What numpy.savez calls an array that has no name.


def read_samples(samples: Samples) -> list[Batch]:
    """Return the batches in a file, a folder, a dict of arrays, or several such dicts."""
    if isinstance(samples, str | os.PathLike):
        path = Path(samples)
        files = sorted(file for file in path.iterdir() if file.suffix in (".npz", ".npy")) if path.is_dir() else [path]
        batches = [_read_file(file) for file in files]
    elif isinstance(samples, Iterable):
        batches = [_as_batch(item) for item in ([samples] if isinstance(samples, Mapping | np.ndarray) else samples)]
    else:
        batches = []
    if not batches:
        raise UsageError("--samples holds no batch. Give an .npz file, a folder of them, or dicts of arrays.")
    return batches


def _read_file(file: Path) -> Batch:
    try:
        content = np.load(file, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {_LONE: content}
        with content:
            return _as_batch(dict(content))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        cause = "it is no NumPy file, or holds pickled objects" if "pickle" in str(error) else error
        raise UsageError(f"Cannot read the samples in {file}: {cause}. Give numpy.savez plain arrays.") from error


def _as_batch(item: Any) -> Batch:
    try:
        named = item if isinstance(item, Mapping) else {_LONE: item}
        return {str(name): _as_array(array) for name, array in named.items()}
    except ValueError as error:
        raise UsageError(f"A sample is not an array ({error}). Give rectangular arrays.") from error


def _as_array(item: Any) -> Array:
    array = np.asarray(item)
    return np.asarray(item, object) if array.dtype.kind == "S" else array  # NumPy's bytes lose their trailing NULs.


def match_samples(batches: list[Batch], endpoints: list[Endpoint]) -> dict[Endpoint, list[Batch]]:
    """Return the batches that can feed each endpoint. Raise UsageError if a batch holds an array that feeds none."""
    matched: dict[Endpoint, list[Batch]] = {}
    for batch in batches:
        used: set[str] = set()
        faults = []
        for endpoint in endpoints:
            keys = {name: _key_for(name, given, batch, len(endpoint.inputs)) for name, given in endpoint.inputs.items()}
            if not keys or None in keys.values():
                continue
            try:
                fitted = {name: _fit(name, batch[key or ""], endpoint.inputs[name]) for name, key in keys.items()}
            except ValueError as error:
                faults.append(str(error))
                continue
            matched.setdefault(endpoint, []).append(fitted)
            used.update(filter(None, keys.values()))
        if not used or used != batch.keys():
            fault = faults[0] if faults else f"The samples hold {', '.join(batch) or 'nothing'}"
            expected = "; ".join(f"{e.name} takes {describe_inputs(e)}" for e in endpoints) or NAME_AN_ENDPOINT
            raise UsageError(f"{fault}, which does not fit the model: {expected}.")
    return matched


def describe_inputs(endpoint: Endpoint) -> str:
    return ", ".join(f"{name} {describe(given)}" for name, given in endpoint.inputs.items()) or "nothing"


def describe(given: Input) -> str:
    sizes = "..." if given.shape is None else ", ".join("?" if size < 0 else str(size) for size in given.shape)
    return f"{dtype_name(given.dtype)}[{sizes}]"


def _key_for(name: str, given: Input, batch: Batch, count: int) -> str | None:
    spellings = (name, f"{name}:0", given.tensor, given.tensor.removesuffix(":0"), *[_LONE] * (count == 1))
    return next((spelling for spelling in spellings if spelling in batch), None)


def _fit(name: str, array: Array, given: Input) -> Array:
    shape = given.shape
    if shape is not None and (
        len(shape) != array.ndim or any(0 <= a != b for a, b in zip(shape, array.shape, strict=True))
    ):
        raise ValueError(f"The sample {name} has shape {list(array.shape)}")
    if (given.dtype == STRING) != (array.dtype.kind in "SUO"):
        raise ValueError(f"The sample {name} is {array.dtype}")
    if given.dtype == STRING:
        return array.astype(object)
    with np.errstate(all="ignore"):
        fitted = array.astype(numpy_dtype(given.dtype))
    if given.dtype not in FLOATS and fitted.dtype.kind != "c" and not np.array_equal(fitted, array):
        raise ValueError(f"The sample {name} holds values that {dtype_name(given.dtype)} cannot")
    return fitted
