"""The one form in which an export is refused."""

from __future__ import annotations

from mprewrite.errors import ModelError


def refusal(cause: str) -> ModelError:
    return ModelError(f"Cannot export to ONNX: {cause}. Drop --onnx to get the TensorFlow output alone.")


def unknown_rank(name: str) -> ModelError:
    return refusal(f"ONNX needs the rank of {name}, which the model does not state; --samples shows it")
