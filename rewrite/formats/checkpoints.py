"""Checkpoints, streamed through a private session so that memory stays near the largest tensor."""

from __future__ import annotations

import errno
import math
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from mprewrite.errors import ModelError, UsageError
from mprewrite.formats.locating import checkpoint_files, refuse_lfs_pointer
from mprewrite.ir.dtypes import HALVES, STRING, Array
from mprewrite.ir.model import OBJECT_GRAPH_KEY, Checkpoint
from mprewrite.ir.tensorflow_internals import TrackableObjectGraph

_SMALLEST_BATCH = 64 * 2**20


class _Piece(NamedTuple):
    """One stored tensor, or one slice of a partitioned one."""

    key: str
    slice_spec: str
    dtype: int


@contextmanager
def _reading(prefix: Path) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError, DecodeError, RuntimeError, IndexError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "message", error)).strip().splitlines() or ["unreadable"]
        cause = [line for line in cause if str(prefix.name) in line or "hecksum" in line] or cause[-1:]
        raise ModelError(
            f"The checkpoint {prefix} is incomplete or corrupt ({cause[0].strip()[:200]}). Copy or export it again."
        ) from error


@contextmanager
def private_session() -> Iterator[Any]:
    """A CPU session that neither reads nor starts the caller's eager context."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.use_per_session_threads = True
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        yield session


def has_wildcard(prefix: Path) -> bool:
    return not set("[*?").isdisjoint(str(prefix))


def open_checkpoint(prefix: Path) -> Checkpoint:
    """Read a checkpoint's index and object graph, but none of its numeric tensors."""
    if has_wildcard(prefix):
        raise UsageError(f"TensorFlow cannot read {prefix}, as it takes [, * and ? for wildcards. Rename the folder.")
    with _reading(prefix):
        for file in checkpoint_files(prefix):
            refuse_lfs_pointer(file)
        reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        checkpoint = Checkpoint(
            prefix, {key: (dtypes[key].as_datatype_enum, tuple(shapes[key])) for key in sorted(shapes)}
        )
        if OBJECT_GRAPH_KEY in shapes:
            checkpoint.object_graph = TrackableObjectGraph.FromString(reader.get_tensor(OBJECT_GRAPH_KEY))
    return checkpoint


def read_tensors(checkpoint: Checkpoint, keys: Iterable[str]) -> Iterator[tuple[str, Array]]:
    """Yield numeric tensors one at a time, with the values that passes gave them, and in the input's dtypes.

    A half tensor that a pass has retyped comes as float32.
    """
    with _reading(checkpoint.prefix):
        reader = tf.compat.v1.train.NewCheckpointReader(str(checkpoint.prefix))
    for key in keys:
        with _reading(checkpoint.prefix):
            array = checkpoint.added[key] if key in checkpoint.added else np.asarray(reader.get_tensor(key))
        if key in checkpoint.retyped and checkpoint.stored[key][0] in HALVES:
            array = array.astype(np.float32)
        yield key, array * checkpoint.factors[key] if key in checkpoint.factors else array


def unequal_copies(checkpoint: Checkpoint) -> set[str]:
    """Return the keys whose copy holds other values, as it does if a user overwrote only one of the two."""
    if not checkpoint.copies:
        return set()
    pairs = zip(
        read_tensors(checkpoint, checkpoint.copies.values()), read_tensors(checkpoint, checkpoint.copies), strict=True
    )
    return {key for (key, array), (_, copy) in pairs if not np.array_equal(array, copy)}


def check_integrity(checkpoint: Checkpoint, keys: Iterable[str] | None = None) -> None:
    """Raise ModelError if a tensor is damaged. It reads those of `keys`, or all, which checks their checksums."""
    in_file = (key for key in (checkpoint.stored if keys is None else keys) if key not in checkpoint.unsaved)
    with private_session() as session, _reading(checkpoint.prefix):
        for batch in _batches(checkpoint, in_file):
            session.run(_restore(checkpoint, batch)[0].op)


def write_checkpoint(checkpoint: Checkpoint, prefix: Path) -> None:
    """Write the checkpoint with its edits applied, or copy its files if it has none."""
    prefix.parent.mkdir(exist_ok=True)
    if not checkpoint.is_edited:
        check_integrity(checkpoint)
        for file in checkpoint_files(checkpoint.prefix):
            shutil.copyfile(file, prefix.with_name(prefix.name + file.name[len(checkpoint.prefix.name) :]))
        return
    checkpoint = _with_copies_edited(checkpoint)
    fresh: dict[str, Any] = dict(checkpoint.added)
    if checkpoint.object_graph is not None:
        fresh[OBJECT_GRAPH_KEY] = checkpoint.object_graph.SerializeToString(deterministic=True)
    kept = [key for key in checkpoint.stored if key not in checkpoint.removed and key not in fresh]
    parts: list[str] = []

    def save(keys: list[str], specs: list[str], tensors: list[Any]) -> None:
        tensors = [_edited(checkpoint, key, tensor) for key, tensor in zip(keys, tensors, strict=True)]
        parts.append(str(prefix.with_name("parts") / f"part-{len(parts)}"))
        names = [checkpoint.renamed.get(key, key) for key in keys]
        session.run(tf.raw_ops.SaveV2(prefix=parts[-1], tensor_names=names, shape_and_slices=specs, tensors=tensors))

    with private_session() as session:
        try:
            for batch in _batches(checkpoint, kept):
                save([piece.key for piece in batch], [piece.slice_spec for piece in batch], _restore(checkpoint, batch))
            if fresh or not parts:
                fresh = fresh or {"mprewrite/empty": 0}  # A bundle cannot be written without a tensor.
                save(list(fresh), [""] * len(fresh), [tf.constant(value) for value in fresh.values()])
            session.run(tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=parts, destination_prefix=str(prefix)))
        except tf.errors.OpError as error:
            check_integrity(checkpoint)  # Blames the input if it is at fault.
            raise OSError(errno.ENOSPC, "the checkpoint could not be written; the disk may be full") from error
    if checkpoint.removed:
        check_integrity(checkpoint, sorted(checkpoint.removed))


def _with_copies_edited(checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint in which each edit of a tensor also applies to its copies."""

    def shared(edits: dict[str, Any]) -> dict[str, Any]:
        return edits | {copy: edits[key] for copy, key in checkpoint.copies.items() if key in edits}

    return replace(
        checkpoint,
        retyped=shared(checkpoint.retyped),
        added=shared(checkpoint.added),
        factors=shared(checkpoint.factors),
        removed=set(shared(dict.fromkeys(checkpoint.removed))),
    )


def _edited(checkpoint: Checkpoint, key: str, tensor: Any) -> Any:
    tensor = tf.cast(tensor, tf.float32) * checkpoint.factors[key] if key in checkpoint.factors else tensor
    return tf.cast(tensor, tf.as_dtype(checkpoint.retyped[key])) if key in checkpoint.retyped else tensor


def _restore(checkpoint: Checkpoint, batch: list[_Piece]) -> list[Any]:
    keys, specs, dtypes = zip(*batch, strict=True)
    return list(
        tf.raw_ops.RestoreV2(prefix=str(checkpoint.prefix), tensor_names=keys, shape_and_slices=specs, dtypes=dtypes)
    )


def _batches(checkpoint: Checkpoint, keys: Iterable[str]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    filled = 0
    for key in keys:
        dtype, shape = checkpoint.stored[key]
        size = math.prod(shape) * (64 if dtype == STRING else tf.as_dtype(dtype).size)
        if batch and filled + size > _SMALLEST_BATCH:
            yield batch
            batch, filled = [], 0
        batch += [_Piece(key, spec, dtype) for spec in checkpoint.slices.get(key, [""])]
        filled += size
    if batch:
        yield batch
