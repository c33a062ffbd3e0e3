"""The worker's side: loading a Keras file with the Keras that suits it, and saving it as a SavedModel."""

from __future__ import annotations

import gc
import hashlib
import importlib
import json
import re
import tempfile
import traceback
import uuid
from pathlib import Path
from typing import Any

import tensorflow as tf

from mprewrite.errors import ModelError
from mprewrite.formats.keras.causes import cause_of
from mprewrite.formats.keras.configs import Entry, entries, for_inference
from mprewrite.formats.keras.files import KerasFile, copy_with_config, read_keras_file
from mprewrite.formats.keras.interface import UnknownInputs
from mprewrite.formats.keras.tracing import save_keras_model
from mprewrite.formats.keras.vetting import foreign_code
from mprewrite.wording import first_few

_PASS_THE_OBJECT = "Load it yourself, and pass the loaded model to mprewrite.rewrite"
_MOST_NAMED = 5
_FOREIGN_TO_ANY_KERAS = ("the Lambda", "the custom activation", "the custom function")
_RANDOM_FAMILY = re.compile(rb"(?:(?<=lstm_)|(?<=gru_))[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def export_file(path: Path, folder: Path) -> None:
    """Write the model of a Keras file to an empty folder as a SavedModel. No code that the file holds or names runs."""
    file = read_keras_file(path)
    config = for_inference(file.config)
    _refuse_outdated(file)
    keras, is_stand_in = _keras_for(file)
    if found := foreign_code(config, keras, _is_of_keras_2(file)):
        if is_stand_in and not any(phrase.startswith(_FOREIGN_TO_ANY_KERAS) for phrase in found):
            raise _needs_keras_2(file, f"Keras 3 lacks {found[0]}")
        listing = first_few(found, _MOST_NAMED)
        raise ModelError(f"{path} holds {listing}, and mprewrite never runs a file's Python code. {_PASS_THE_OBJECT}.")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        copy = copy_with_config(file, config, Path(scratch))
        try:
            save_keras_model(keras.models.load_model(str(copy), compile=False), folder)
        except UnknownInputs:
            cure = "Load it, call it once and pass it to mprewrite.rewrite, or save it with a keras.Input first"
            raise ModelError(f"{path} does not say what inputs its model takes. {cure}.") from None
        except Exception as error:  # Keras raises all kinds for a file that does not suit it.
            traceback.print_exc()
            cause = cause_of(error).replace(str(copy), path.name).replace(str(folder), path.name)
            if is_stand_in:
                raise _needs_keras_2(file, f"Keras 3 cannot load it ({cause})") from None
            if file.is_hdf5 and file.version.startswith("3."):
                raise ModelError(
                    f"Keras {keras.__version__} cannot load {path}: {cause}. Keras 3 cannot read back every model "
                    'that it writes as HDF5, such as one that slices tensors. Save it with model.save("model.keras").'
                ) from None
            raise ModelError(
                f"Keras {keras.__version__} cannot load {path}: {cause}. Copy or save it again if it is damaged; "
                f"or else load it yourself, and pass the loaded model to mprewrite.rewrite."
            ) from None
        finally:
            keras.backend.clear_session()
            gc.collect()  # This process goes on to run the model, within a limit on its memory.
    _make_repeatable(folder, config)


def _refuse_outdated(file: KerasFile) -> None:
    cure = "Load it with Keras 2.2 on TensorFlow, and save it again"
    if file.version.startswith("1."):
        raise ModelError(f"{file.path} was saved by Keras {file.version}, and the oldest that loads is 2.0. {cure}.")
    if file.backend == "theano" and any("Conv" in str(entry.get("class_name")) for entry in entries(file.config)):
        raise ModelError(f"{file.path} was saved on Theano, which flips the kernels of convolutions. {cure}.")


def _is_of_keras_2(file: KerasFile) -> bool:
    return file.version.startswith("2.") or (file.is_hdf5 and not file.version)


def _keras_for(file: KerasFile) -> tuple[Any, bool]:
    """Return the Keras package to load the file with, and whether Keras 3 stands in for a missing Keras 2."""
    if not _is_of_keras_2(file):
        return importlib.import_module("keras"), False
    try:
        return importlib.import_module("tf_keras"), False
    except (ImportError, AttributeError):  # The latter if it was made for another TensorFlow.
        if any("hard_sigmoid" in entry.values() for entry in entries(file.config)):
            raise _needs_keras_2(file, "Keras 3 gives its hard_sigmoid another slope") from None
        return importlib.import_module("keras"), True


def _needs_keras_2(file: KerasFile, reason: str) -> ModelError:
    release = ".".join(tf.__version__.split(".")[:2])
    return ModelError(
        f"{file.path} was saved by Keras 2, and {reason}. Install Keras 2 with: pip install 'tf-keras=={release}.*'."
    )


def _make_repeatable(folder: Path, config: Entry) -> None:
    """Replace the random id that Keras 2 gives each trace of an LSTM or GRU by one that follows from the config."""
    seed, numbers = json.dumps(config), dict[bytes, int]()

    def replacement(match: re.Match[bytes]) -> bytes:
        digest = hashlib.sha256(f"{numbers.setdefault(match[0], len(numbers))} {seed}".encode()).digest()
        return str(uuid.UUID(bytes=digest[:16])).encode()  # As long as the old one, so the protobuf stays whole.

    graph = folder / "saved_model.pb"
    graph.write_bytes(_RANDOM_FAMILY.sub(replacement, graph.read_bytes()))
