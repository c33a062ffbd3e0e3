"""From a Model to files in the format of its source."""

from __future__ import annotations

import shutil
from pathlib import Path

from google.protobuf import text_format

from mprewrite.edit.methods import hide_methods
from mprewrite.formats import protobufs
from mprewrite.formats.checkpoints import write_checkpoint
from mprewrite.formats.locating import Kind, Source, checkpoint_files
from mprewrite.ir.model import Model
from mprewrite.ir.tensorflow_internals import CheckpointState, SavedModel
from mprewrite.ir.to_proto import to_meta_graph

_KERAS_METADATA = "keras_metadata.pb"
# These describe the input's graph, and no loader needs them.
_STALE_WHEN_CHANGED = (_KERAS_METADATA, "fingerprint.pb")


def write_model(model: Model, source: Source, folder: Path, is_changed: bool) -> None:
    """Write the model to `folder`. It first loses the signatures that only stood for its methods."""
    hide_methods(model)
    message = SavedModel(saved_model_schema_version=1)
    for program in model.programs:
        meta = to_meta_graph(program, message.meta_graphs.add())
        for item in meta.object_graph_def.nodes if is_changed else []:
            if item.user_object.identifier.startswith("_tf_keras"):
                item.user_object.ClearField("metadata")  # Where Keras 2.3 and older keep their layer configs.
    if source.kind is not Kind.SAVED_MODEL:
        message = meta if source.kind is Kind.META_GRAPH else meta.graph_def
    protobufs.write(folder / source.file.name, message, protobufs.is_text(source.file))
    if model.checkpoint:
        write_checkpoint(model.checkpoint, folder / model.checkpoint.prefix.relative_to(source.folder))
    if source.kind is Kind.SAVED_MODEL:
        _copy_other_files(source, folder, _STALE_WHEN_CHANGED if is_changed else ())
    elif model.checkpoint:
        _write_state(folder, model.checkpoint.prefix.name)


def _write_state(folder: Path, prefix: str) -> None:
    state = CheckpointState(model_checkpoint_path=prefix, all_model_checkpoint_paths=[prefix])
    (folder / "checkpoint").write_bytes(text_format.MessageToBytes(state))


def rename_checkpoint(meta: Path, name: str) -> None:
    """Give a written meta graph this name, and its checkpoint's files the same stem, which may be empty."""
    stem, files = name.removesuffix(".meta"), checkpoint_files(meta.with_suffix(""))
    for file in (meta, *files):
        file.rename(file.with_name(stem + file.name.removeprefix(meta.stem)))
    if files:
        _write_state(meta.parent, f"./{stem}")


def _copy_other_files(source: Source, folder: Path, left_out: tuple[str, ...]) -> None:
    written = {source.file, *source.checkpoint_files()}
    for name in ("variables", "assets"):
        if (source.folder / name).is_dir():
            (folder / name).mkdir(exist_ok=True)
    for file in source.model_files():
        relative = file.relative_to(source.folder)
        if file not in written and str(relative) not in (*left_out, "saved_model.pbtxt"):
            (folder / relative).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / relative)


def has_keras_layers(model: Model, source: Source) -> bool:
    """Return whether the model holds Keras 2 layer configs.

    Keras would rebuild the layers from those, and run them in float32 whatever the graph says.
    """
    objects = (item.user_object for program in model.programs for item in program.meta.object_graph_def.nodes)
    in_file = source.kind is Kind.SAVED_MODEL and (source.folder / _KERAS_METADATA).exists()
    return in_file or any(item.identifier.startswith("_tf_keras") and item.metadata for item in objects)
