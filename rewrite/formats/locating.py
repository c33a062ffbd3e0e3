"""From the path that a user gives to the files of one model."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass
from pathlib import Path

from mprewrite.errors import ModelError, UsageError

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
REPOSITORY_FOLDERS = frozenset({".git", ".hg", ".svn", ".bzr", ".jj"})
_GRAPH_SUFFIXES = (".meta", ".pb", ".pbtxt")
_CHECKPOINT_SUFFIX = re.compile(r"\.(index|data-\d+-of-\d+)$")
_EXPORT_KERAS = "Export a SavedModel first: keras.models.load_model(FILE).export(FOLDER)."
_EXPORT_SOURCE = "Give the SavedModel that it was made from, or export one with tf.saved_model.save."


class Kind(enum.Enum):
    """The file format of a model."""

    SAVED_MODEL = "SavedModel"
    META_GRAPH = "MetaGraph"
    GRAPH_DEF = "GraphDef"


@dataclass(frozen=True)
class Source:
    """Where a model lies: its graph file, and the prefix of its checkpoint if it has one."""

    kind: Kind
    file: Path
    checkpoint: Path | None = None

    @property
    def folder(self) -> Path:
        return self.file.parent

    def checkpoint_files(self) -> list[Path]:
        return [] if self.checkpoint is None else checkpoint_files(self.checkpoint)

    def files(self) -> list[Path]:
        """Every file of the model, without a repository's own. A link to a folder is followed once."""
        if self.kind is not Kind.SAVED_MODEL:
            return [self.file, *self.checkpoint_files()]
        found, pending, seen = [], [self.folder], set()
        for folder in pending:
            if (real := folder.resolve()) not in seen:
                seen.add(real)
                for path in sorted(path for path in folder.iterdir() if path.name not in REPOSITORY_FOLDERS):
                    if path.is_dir():
                        pending.append(path)
                    elif path.is_file():
                        found.append(path)
        return found


def checkpoint_files(prefix: Path) -> list[Path]:
    return sorted(
        path
        for path in prefix.parent.iterdir()
        if path.name == prefix.name or _CHECKPOINT_SUFFIX.sub("", path.name) == prefix.name
        if path.is_file()
    )


def locate(path: Path) -> Source:
    """Return the model that a file, a folder or a checkpoint prefix stands for."""
    try:
        file = _in_folder(path) if path.is_dir() else _beside(path)
        refuse_foreign(file)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if file.name in SAVED_MODEL_FILES:
        prefix = file.parent / "variables" / "variables"
        return Source(Kind.SAVED_MODEL, file, prefix if _has_checkpoint(prefix) else None)
    if file.suffix == ".meta":
        return Source(Kind.META_GRAPH, file, _checkpoint_of(file))
    return Source(Kind.GRAPH_DEF, file)


def _checkpoint_of(meta: Path) -> Path | None:
    """Return a meta graph's checkpoint: its namesake, or else the folder's latest if that has no graph of its own."""
    if _has_checkpoint(prefix := meta.with_suffix("")):
        return prefix
    latest = _latest_name(meta.parent)
    is_shared = latest and not (meta.parent / f"{latest}.meta").exists()
    return meta.parent / latest if is_shared and (meta.parent / f"{latest}.index").is_file() else None


def _has_checkpoint(prefix: Path) -> bool:
    return prefix.parent.is_dir() and bool(checkpoint_files(prefix))


def _beside(path: Path) -> Path:
    """Return the graph file for a path. A checkpoint's prefix, index or shard stands for its meta graph."""
    prefix = path.with_name(_CHECKPOINT_SUFFIX.sub("", path.name))
    meta = prefix.with_name(f"{prefix.name}.meta")
    if path.suffix not in _GRAPH_SUFFIXES and meta.is_file():
        return meta
    if prefix.with_name(f"{prefix.name}.index").is_file():
        raise ModelError(f"{path} is a checkpoint without a graph. Give a SavedModel, or put its .meta file beside it.")
    if not path.is_file():
        raise UsageError(f"{path} does not exist. Give a SavedModel folder, a .meta file or a GraphDef.")
    return path


def _in_folder(folder: Path) -> Path:
    for name in SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    children = sorted(folder.iterdir())
    versions = [child for child in children if child.name.isdecimal() and child.is_dir()]
    metas = [child for child in children if child.suffix == ".meta"]
    graphs = [child for child in children if child.suffix in _GRAPH_SUFFIXES and child.is_file()]
    candidates = versions or [meta for meta in metas if meta.stem == _latest_name(folder)] or metas or graphs
    if len(candidates) > 1:
        listing = ", ".join(candidate.name for candidate in candidates)
        raise UsageError(f"{folder} holds several {'versions' if versions else 'models'}: {listing}. Give one of them.")
    if candidates:
        return _in_folder(candidates[0]) if versions else candidates[0]
    for child in children:
        if child.is_file():
            refuse_foreign(child, allow_empty=True)
    raise UsageError(f"{folder} holds no saved_model.pb, .meta file or GraphDef. Give the folder or file of a model.")


def _latest_name(folder: Path) -> str:
    """Return the name that the `checkpoint` file gives, without folders so that it cannot lead elsewhere."""
    state = folder / "checkpoint"
    text = state.read_text(errors="replace") if state.is_file() else ""
    stated = re.search(r'^\ufeff?model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', text, re.MULTILINE)
    return stated[1] if stated and "\0" not in stated[1] else ""


def refuse_foreign(file: Path, allow_empty: bool = False) -> None:
    """Raise ModelError if the file is empty, a Git LFS pointer, or a Keras, TFLite or ONNX model."""
    with file.open("rb") as stream:
        head = stream.read(64)
    if not head and not allow_empty:
        raise ModelError(f"{file} is empty. Copy or export the model again.")
    if head.startswith(b"version ") and b"git-lfs" in head:
        raise ModelError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull` first.")
    if head.startswith(b"\x89HDF") or file.suffix in (".h5", ".hdf5"):
        raise ModelError(f"{file} is a Keras HDF5 file, which holds no graph. {_EXPORT_KERAS}")
    if file.suffix == ".keras" or (head.startswith(b"PK\x03\x04") and b"metadata.json" in head):
        raise ModelError(f"{file} is a Keras archive, which holds no graph. {_EXPORT_KERAS}")
    if head[4:8] == b"TFL3" or file.suffix == ".tflite":
        raise ModelError(f"{file} is a TFLite model. {_EXPORT_SOURCE}")
    # An ONNX model opens with a small IR version in field 1, where a GraphDef has its nodes.
    if file.suffix == ".onnx" or (file.name not in SAVED_MODEL_FILES and re.match(rb"\x08[\x03-\x1f][\x12:]", head)):
        raise ModelError(f"{file} is an ONNX model. {_EXPORT_SOURCE}")
