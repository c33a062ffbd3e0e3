"""Deciding whether one model's results may stand for another's. Verification, compare and ONNX export share it."""
