"""The one form in which an export is refused."""

from __future__ import annotations

from mprewrite.errors import ModelError


def refusal(cause: str) -> ModelError:
    return ModelError(f"Cannot export to ONNX: {cause}. Drop --onnx to get the TensorFlow output alone.")
