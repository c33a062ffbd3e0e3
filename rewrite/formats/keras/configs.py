"""Walking a Keras config, and bringing it into the form that is loaded."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

Entry = dict[str, Any]

_SAME_IN_KERAS = ("relu", "elu", "selu", "gelu", "swish", "silu", "tanh", "sigmoid", "softplus", "softsign", "softmax")


def entries(config: Any) -> Iterator[Entry]:
    """Yield every dict in a config, each before those within it, so that the caller may edit it."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield item
        if isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)


def settings_of(entry: Entry) -> Entry:
    """Return the arguments with which an entry's class is built."""
    settings = entry.get("config")
    return settings if isinstance(settings, dict) else {}


def for_inference(config: Entry) -> Entry:
    """Return a copy without losses, metrics and optimizers, and with what early Keras 2 left unsaid."""
    config = copy.deepcopy(config)
    for entry in entries(config):
        entry.pop("compile_config", None)  # Keras compiles a nested model even when asked not to.
        kind, settings = entry.get("class_name"), settings_of(entry)
        if kind in ("GRU", "GRUCell"):
            settings.setdefault("reset_after", False)
        if kind == "Embedding" and settings.get("dtype") == "int32":  # It meant the dtype of the input then.
            settings["dtype"] = "float32"
        entry.update({key: _activation(value) for key, value in entry.items() if key.endswith("activation")})
    return config


def _activation(given: Any) -> Any:
    """Return Keras's name for an activation such as tf.nn.relu, which Keras 3 saves but cannot load."""
    if isinstance(given, dict) and str(given.get("module")).startswith("tensorflow.python.ops."):
        name = str(given.get("config")).removesuffix("_v2")
        return name if name in _SAME_IN_KERAS else given
    return given
