"""From the path that a user gives to the files of one model."""

from __future__ import annotations

import enum
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path

from mprewrite.errors import ModelError, UsageError

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
REPOSITORY_FOLDERS = frozenset({".git", ".hg", ".svn", ".bzr", ".jj"})
JSON_REPORT, HTML_REPORT, DUMP_FILE = "mprewrite-report.json", "mprewrite-report.html", "mprewrite-after-{}.txt"
ONNX_FILE = "model.onnx"
OUR_FILES = (JSON_REPORT, HTML_REPORT, DUMP_FILE.format("*"), ONNX_FILE, f"{ONNX_FILE}.data")
_STATE_FILE = "checkpoint"
_BESIDE_SAVED_MODEL = ("fingerprint.pb", "keras_metadata.pb")
_KERAS_MEMBERS = frozenset({"config.json", "metadata.json", "model.weights.h5", "model.weights.npz"})
_CONFIG_START = re.compile(rb'(\xef\xbb\xbf)?\{\s*"|(backend|class_name): ')  # JSON, or the YAML of early Keras.
GRAPH_SUFFIXES = (".meta", ".pb", ".pbtxt")
_CHECKPOINT_SUFFIX = re.compile(r"\.(index|data-\d+-of-\d+)$")
_UNNAMED_METAS = (".meta", "..meta")  # What a saver writes when it is given `folder/` or `folder/.` as its prefix.
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
HDF5_START = b"\x89HDF"
_ZIP_START = b"PK\x03\x04"
_ARCHIVES = {
    "zip": re.compile(rb"PK(\x03\x04|\x05\x06)"),
    "gzip": re.compile(rb"\x1f\x8b"),
    "bzip2": re.compile(rb"BZh[1-9]"),
    "xz": re.compile(rb"\xfd7zXZ"),
    "Zstandard": re.compile(rb"\x28\xb5\x2f\xfd"),
    "7z": re.compile(rb"7z\xbc\xaf"),
    "RAR": re.compile(rb"Rar!"),
    "tar": re.compile(rb"(?s).{257}ustar(\0|  \0)"),
}
GIVE_A_MODEL = "Give a SavedModel folder, a Keras file, a .meta file or a GraphDef."
LFS_POINTER = "is a Git LFS pointer, not the file itself. Run `git lfs pull` first."
_EXPORT_SOURCE = "Give the SavedModel that it was made from, or export one with tf.saved_model.save."


class Kind(enum.Enum):
    """The file format of a model."""

    SAVED_MODEL = "SavedModel"
    META_GRAPH = "MetaGraph"
    GRAPH_DEF = "GraphDef"
    KERAS = "Keras"


@dataclass(frozen=True)
class Source:
    """Where a model lies: its graph or Keras file, and the prefix of its checkpoint if it has one."""

    kind: Kind
    file: Path  # For an unzipped Keras model, its folder.
    checkpoint: Path | None = None

    @property
    def folder(self) -> Path:
        return self.file.parent

    @property
    def own_folder(self) -> Path | None:
        """The folder that belongs to the model as a whole, if its format has one."""
        return self.folder if self.kind is Kind.SAVED_MODEL else self.file if self.file.is_dir() else None

    @property
    def is_unnamed(self) -> bool:
        """Whether it is a checkpoint whose files have no stem, so that no Path can stand for its prefix."""
        return self.file.name in _UNNAMED_METAS

    def checkpoint_files(self) -> list[Path]:
        if self.is_unnamed:
            return _files_of_stem(self.folder, self.file.name.removesuffix(".meta"))
        return [] if self.checkpoint is None else checkpoint_files(self.checkpoint)

    def files(self) -> list[Path]:
        """The files that hold the model's graph and weights."""
        return files_in(self.file) if self.file.is_dir() else [self.file, *self.checkpoint_files()]


def files_in(top: Path) -> list[Path]:
    """Return every file below a folder, without a repository's own. A link to a folder is followed once."""
    found, pending, seen = [], [top], set()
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
    return _files_of_stem(prefix.parent, prefix.name)


def _files_of_stem(folder: Path, stem: str) -> list[Path]:
    return sorted(
        path
        for path in folder.iterdir()
        if stem in (path.name, _CHECKPOINT_SUFFIX.sub("", path.name)) and path.is_file()
    )


def locate(path: Path) -> Source:
    """Return the model that a file, a folder or a checkpoint prefix stands for."""
    try:
        file = _in_folder(path) if path.is_dir() else _beside(path)
        if file.is_dir():
            return Source(Kind.KERAS, file)
        refuse_foreign(file)
        if _is_keras_file(file):
            return Source(Kind.KERAS, file)
        _refuse_config(file)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if file.name in SAVED_MODEL_FILES:
        prefix = file.parent / "variables" / "variables"
        return Source(Kind.SAVED_MODEL, file, prefix if _has_checkpoint(prefix) else None)
    if file.name in _UNNAMED_METAS:
        return Source(Kind.META_GRAPH, file)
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
    """Return the graph file for a path. A checkpoint's prefix, index or shard stands for its meta graph.

    A file that only accompanies a model stands for the model in its folder.
    """
    stem = _CHECKPOINT_SUFFIX.sub("", path.name)
    meta = path.with_name(f"{stem}.meta")
    if path.suffix not in GRAPH_SUFFIXES and meta.is_file():
        return meta
    if path.with_name(f"{stem}.index").is_file():
        raise _without_graph(path)
    if not path.is_file():
        raise UsageError(f"{path} does not exist. {GIVE_A_MODEL}")
    is_state = path.name == _STATE_FILE and b"model_checkpoint_path" in _head(path)
    if path.name in _BESIDE_SAVED_MODEL and not any(path.with_name(name).is_file() for name in SAVED_MODEL_FILES):
        raise ModelError(f"{path} only accompanies a SavedModel. Give the folder that holds its saved_model.pb.")
    return _in_folder(path.parent) if is_state or path.name in _BESIDE_SAVED_MODEL else path


def _without_graph(prefix: Path) -> ModelError:
    return ModelError(f"{prefix} is a checkpoint without a graph. Give a SavedModel, or put its .meta file beside it.")


def _in_folder(folder: Path) -> Path:
    for name in SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    children = sorted(child for child in folder.iterdir() if not child.name.startswith("._"))  # macOS adds those.
    versions = [child for child in children if child.name.isdecimal() and child.is_dir()]
    metas = [child for child in children if child.name.endswith(".meta")]
    graphs = [child for child in children if child.suffix in GRAPH_SUFFIXES and child.is_file()]
    latest = [meta for meta in metas if meta.name == f"{_latest_name(folder)}.meta"]
    candidates = versions or latest or metas or graphs or _keras_models(folder, children)
    if len(candidates) > 1:
        listing = ", ".join(candidate.name for candidate in candidates)
        raise UsageError(f"{folder} holds several {'versions' if versions else 'models'}: {listing}. Give one of them.")
    if candidates:
        return _in_folder(candidates[0]) if versions else candidates[0]
    if (name := _latest_name(folder)) and folder / f"{name}.index" in children:
        raise _without_graph(folder / name)
    for child in children:
        if child.is_file() and child.suffix != ".npz":
            refuse_foreign(child, allow_empty=True)
    raise UsageError(
        f"{folder} holds no saved_model.pb, Keras file, .meta file or GraphDef. Give the folder or file of a model."
    )


def _keras_models(folder: Path, children: list[Path]) -> list[Path]:
    """Return the folder if it is an unzipped Keras model, or else those in it, weights files last of all."""
    if _is_keras_layout([child.name for child in children]):
        return [folder]
    named = [child for child in children if child.suffix.lower() in _KERAS_SUFFIXES]
    named = [child for child in named if child.is_file() or (child / "config.json").is_file()]
    return [child for child in named if not child.stem.lower().endswith("weights")] or named


def _is_keras_layout(names: list[str]) -> bool:
    return "config.json" in names and ("metadata.json" in names or "model.weights.h5" in names)


def _is_keras_file(file: Path) -> bool:
    """Return whether its content is that of a Keras file, or its name is and its content may be a damaged one's."""
    head, is_named = _head(file), file.suffix.lower() in _KERAS_SUFFIXES
    if not head.startswith(_ZIP_START):
        return head.startswith(HDF5_START) or (is_named and not _CONFIG_START.match(head))
    try:
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return is_named
    is_partial = not _KERAS_MEMBERS.isdisjoint(names) and not any(name.endswith(GRAPH_SUFFIXES) for name in names)
    return _is_keras_layout(names) or (is_named and is_partial)


def _refuse_config(file: Path) -> None:
    head = _head(file)
    if not _CONFIG_START.match(head):
        return
    if b"class_name" in head and not re.search(rb"modelTopology|weightsManifest", head):
        raise ModelError(
            f"{file} holds only the config of a Keras model, without weights. Build the model from it, call its "
            'load_weights, and then pass it to mprewrite.rewrite or save it whole with model.save("model.keras").'
        )
    raise ModelError(f"{file} holds JSON or YAML. {GIVE_A_MODEL}")


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(512)


def _latest_name(folder: Path) -> str:
    """Return the name that the `checkpoint` file gives, without folders so that it cannot lead elsewhere."""
    state = folder / _STATE_FILE
    text = state.read_text(errors="replace") if state.is_file() else ""
    stated = re.search(r'^\ufeff?model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', text, re.MULTILINE)
    return stated[1] if stated and "\0" not in stated[1] else ""


def is_lfs_pointer(head: bytes) -> bool:
    """Return whether a file that starts with these bytes only stands for one that Git LFS has not fetched."""
    return head.startswith(b"version ") and b"git-lfs" in head


def refuse_foreign(file: Path, allow_empty: bool = False) -> None:
    """Raise ModelError if the file is empty, a Git LFS pointer, an archive, or another framework's model."""
    head = _head(file)
    if not head and not allow_empty:
        raise ModelError(f"{file} is empty. Copy or export the model again.")
    if is_lfs_pointer(head):
        raise ModelError(f"{file} {LFS_POINTER}")
    if file.suffix in (".npz", ".npy"):
        raise ModelError(f"{file} holds NumPy arrays, not a model. Give it to --samples.")
    if file.suffix in (".pt", ".pth"):
        raise ModelError(f"{file} is a PyTorch file. Give a TensorFlow or Keras model.")
    packing = next((name for name, start in _ARCHIVES.items() if start.match(head)), None)
    if packing and not (packing == "zip" and _is_keras_file(file)):
        raise ModelError(f"{file} is an archive ({packing}). Unpack it, and give the model's folder or file.")
    if head[4:8] == b"TFL3" or file.suffix == ".tflite":
        raise ModelError(f"{file} is a TFLite model. {_EXPORT_SOURCE}")
    # An ONNX model opens with a small IR version in field 1, where a GraphDef has its nodes.
    if file.suffix == ".onnx" or (file.name not in SAVED_MODEL_FILES and re.match(rb"\x08[\x03-\x1f][\x12:]", head)):
        raise ModelError(f"{file} is an ONNX model. {_EXPORT_SOURCE}")
